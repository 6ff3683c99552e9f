import json
from pathlib import Path

import pytest

from kvevents.chat import ChatTokenizer, PromptError, TokenizerError
from tests.support import SHARED, needs_shared
from tests.vocabulary import TEMPLATE, write_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.fixture
def load(tmp_path):
    return lambda template=TEMPLATE: ChatTokenizer.load(write_tokenizer(tmp_path, template))


@needs_shared
def test_tokens_equal_vllms_for_every_recorded_text_request():
    tokenizer = ChatTokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    requests = [
        json.loads(line)
        for path in (SHARED / "captures").glob("*.requests.jsonl")
        for line in path.read_text().splitlines()
    ]
    chats = [request for request in requests if "messages" in (request.get("body") or {})]
    assert len(chats) >= 16
    for chat in chats:
        assert tokenizer.encode_chat(chat["body"]).tolist() == chat["prompt_token_ids"]


def test_text_survives_encoding_and_decoding_a_token_at_a_time(load):
    tokenizer = load()
    token_ids = tokenizer.encode("né 🙂</s>").tolist()
    assert token_ids[-1] == tokenizer.eos_token_id
    assert tokenizer.decode(token_ids) == "né 🙂"
    assert list(filter(None, map(tokenizer.decode_stream(), token_ids))) == list("né 🙂")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}", "a\nb"),
        ("{% for p in messages[0].content %}{% endfor %}{{ messages[0].content }}", "a\nb"),
        (
            "{% for m in messages %}{% for p in m['content'] %}{{p.text}}{% endfor %}{% endfor %}",
            "ab",
        ),
        (
            "{% macro show(c) %}{% for p in c %}{{ p.text }}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ show(m.content) }}{% endfor %}",
            "ab",
        ),
    ],
)
def test_content_parts_are_joined_unless_the_template_loops_over_them(load, template, expected):
    assert (
        load(template).render_chat({"messages": [{"role": "user", "content": PARTS}]}) == expected
    )


def test_tools_and_calls_are_shaped_as_vllm_shapes_them(load):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": "<é>"}'}}
    body = {
        "messages": [{"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"function": {"parameters": {}, "name": "f", "extra": 1}, "type": "function"}],
        "add_generation_prompt": False,
    }
    assert load().render_chat(body) == (
        '<s>[{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {}}}]</s>'
        '<s>assistant: {"name": "f", "arguments": {"x": "<é>"}}</s>'
    )


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_template_variables_come_from_the_request(load, fields):
    assert load().render_chat({"messages": HELLO, **fields}).endswith("(no thinking)")


def test_a_final_message_can_be_continued(load):
    body = {"messages": HELLO, "continue_final_message": True, "add_generation_prompt": False}
    assert load().render_chat(body) == "<s>user: hello"


def test_developer_messages_join_the_system_message_where_the_template_lacks_the_role(load):
    system = {"role": "system", "content": "x-anthropic-billing-header: 1\none"}
    messages = [system, *HELLO, {"role": "developer", "content": "two"}]
    assert load().render_chat({"messages": messages}).startswith("<s>system: one\n\ntwo</s><s>user")


def test_a_template_file_wins_and_may_have_a_bom_and_crlf(tmp_path):
    folder = Path(write_tokenizer(tmp_path))
    source = "\ufeff{% generation %}\r\n{{ bos_token }}{% endgeneration %}\r\n!"
    (folder / "chat_template.jinja").write_bytes(source.encode())
    assert ChatTokenizer.load(folder).render_chat({"messages": HELLO}) == "<s>!"


@pytest.mark.parametrize(
    ("template", "body", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", {"messages": HELLO}, "invalid"),
        ("{{ raise_exception('no') }}", {"messages": HELLO}, "invalid"),
        (None, {"messages": HELLO}, "no_template"),
        (TEMPLATE, {"messages": HELLO, "chat_template": "x"}, "own_template"),
        (TEMPLATE, {"messages": []}, "invalid"),
        (TEMPLATE, {"messages": [7]}, "invalid"),
        (TEMPLATE, {"messages": [{"role": "user", "content": "\ud800"}]}, "invalid"),
        (
            TEMPLATE,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "multimodal",
        ),
    ],
)
def test_what_cannot_be_rendered_has_a_reason(load, template, body, reason):
    with pytest.raises(PromptError) as raised:
        load(template).encode_chat(body)
    assert raised.value.reason == reason


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(TokenizerError, match=r"tokenizer\.json"):
        ChatTokenizer.load(tmp_path)
    with pytest.raises(TokenizerError, match="no such folder"):
        ChatTokenizer.load(tmp_path / "absent")
