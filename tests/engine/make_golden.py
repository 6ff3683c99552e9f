"""Writes golden.json: what transformers generates, greedily and in float32.

The project does not depend on transformers, so run this in a venv of its own:

    python -m venv /tmp/golden && /tmp/golden/bin/pip install transformers torch
    /tmp/golden/bin/python -m tests.engine.make_golden
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.engine.models import GOLDEN_PATH, NUM_GOLDEN_TOKENS, SMOL, TINY, tiny_prompts, write_tiny

SYSTEM = "You answer questions for the visitors of a lighthouse, in one or two plain sentences."
QUESTIONS = ["What is a lighthouse for?", "What is the capital of France?", "Écris « bonjour » 🌊"]


def continue_greedily(name, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    outputs = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(NUM_GOLDEN_TOKENS):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        outputs.append(tokens[len(prompt) :])
    return outputs


def main():
    golden = {"transformers": transformers.__version__}
    with tempfile.TemporaryDirectory() as folder:
        for name in TINY:
            golden[name] = continue_greedily(write_tiny(name, Path(folder, name)), tiny_prompts())
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    golden["chats"] = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    prompts = tokenizer.apply_chat_template(golden["chats"], add_generation_prompt=True)[
        "input_ids"
    ]
    golden["smol"] = continue_greedily(SMOL, prompts)
    golden["smol_texts"] = tokenizer.batch_decode(golden["smol"], skip_special_tokens=True)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in golden.items())
    GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
