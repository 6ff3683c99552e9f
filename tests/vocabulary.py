"""A tokenizer small enough to write on the spot: one token a byte, and two special ones."""

import json

TEMPLATE = (
    "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    "{% if enable_thinking is false %}(no thinking){% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE):
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [chr(code) for code in [*shown, *range(256, 512 - len(shown))]]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + offset, "content": token, "special": True, **flags}
            for offset, token in enumerate(["<s>", "</s>"])
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {s: i for i, s in enumerate(symbols)}, "merges": []},
    }
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
