"""Tiny models with seeded random weights, and the prompts that have golden answers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOLDEN_PATH = Path(__file__).with_name("golden.json")
NUM_GOLDEN_TOKENS = 20

_SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 97,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "torch_dtype": "float32",
    "eos_token_id": None,
    "bos_token_id": None,
}
TINY = {
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "attention_bias": True,
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": 48,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}


def tiny_prompts():
    """They share a prefix, and range from one token to more than an attention tile."""
    rng = np.random.RandomState(0)
    shared = rng.randint(256, size=40).tolist()
    return [[7]] + [shared + rng.randint(256, size=n).tolist() for n in (1, 8, 23, 260)]


def write_tiny(name, folder, seed=0):
    config = _SHAPE | TINY[name] | {"model_type": name}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.RandomState(seed)
    tensors = {}
    for key, shape in _shapes(name, config).items():
        spread = 2 / shape[1] ** 0.5 if len(shape) == 2 else 0.2
        tensors[key] = rng.normal("norm" in key, spread, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    words = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(256)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def _shapes(name, config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (64, width),
        "self_attn.k_proj.weight": (32, width),
        "self_attn.v_proj.weight": (32, width),
        "self_attn.o_proj.weight": (width, 64),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    for part in {"llama": "qkvo", "qwen2": "qkv", "qwen3": ""}[name]:
        layer[f"self_attn.{part}_proj.bias"] = layer[f"self_attn.{part}_proj.weight"][:1]
    if name == "qwen3":
        layer |= {"self_attn.q_norm.weight": (16,), "self_attn.k_norm.weight": (16,)}
    shapes = {"model.embed_tokens.weight": (256, width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (256, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{key}": shape for key, shape in layer.items()}
    return shapes
