"""A model's files and shape. Reading them needs no torch, so a bad choice is refused at once."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from kvevents.errors import KVEventsError, first_line

ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

_Count = Annotated[int, msgspec.Meta(ge=1)]


class ModelError(KVEventsError, ValueError):
    """The model cannot be loaded, or not split as asked."""


class Rope(msgspec.Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Fields have the names they have in config.json."""

    name: str
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count
    head_dim: _Count
    max_position_embeddings: _Count = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str
    rope: Rope
    eos_token_ids: frozenset[int]

    @classmethod
    def load(cls, name: str) -> Self:
        """`name` is a folder or a Hugging Face model. Raises ModelError."""
        folder = locate(name, "*config.json")
        try:
            config = _read_json(folder / "config.json")
            _refuse_unsupported(name, config)
            generation = folder / "generation_config.json"
            ends = [config, _read_json(generation)] if generation.exists() else [config]
            heads = config["num_attention_heads"]
            rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
            config |= {
                "name": str(folder.resolve()) if Path(name).is_dir() else name,
                "num_key_value_heads": config.get("num_key_value_heads") or heads,
                "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
                "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
                "rope": {
                    "rope_type": rope.get("type", "default"),
                    "rope_theta": config.get("rope_theta", 10_000),
                    **rope,
                },
                "eos_token_ids": [token for end in ends for token in _eos_token_ids(end)],
            }
            checkpoint = msgspec.convert(config, cls)
        except ModelError:
            raise
        except (OSError, ValueError, TypeError, KeyError, ArithmeticError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ModelError(f"cannot read the config.json of {name}: {cause}") from error
        if checkpoint.rope.rope_type not in ("default", "linear", "llama3"):
            raise ModelError(f"{name} uses {checkpoint.rope.rope_type} RoPE, which is unsupported")
        return checkpoint

    def check_split(self, tp_size: int, pp_size: int) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        sizes = [n for n in range(1, kv_heads + 1) if kv_heads % n == heads % n == 0]
        if tp_size not in sizes:
            raise ModelError(
                f"--tp-size {tp_size} does not divide the model's {heads} attention heads and "
                f"{kv_heads} KV heads; choose from {', '.join(map(str, sizes))}"
            )
        if pp_size > self.num_hidden_layers:
            raise ModelError(
                f"--pp-size {pp_size} is more than the model's {self.num_hidden_layers} layers"
            )

    def kv_bytes_per_token(self, dtype: str) -> int:
        values = 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim
        return values * DTYPE_BYTES[dtype]

    def weight_files(self) -> list[Path]:
        """Downloads them if need be. Only safetensors: other formats are pickles."""
        folder = locate(self.name, "model*.safetensors")
        if not (files := sorted(folder.glob("model*.safetensors"))):
            raise ModelError(f"{self.name} has no model*.safetensors; convert its weights first")
        return files


def fingerprint(files: list[Path]) -> bytes:
    """Tells models of one shape apart, from samples of their weights."""
    digest = sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, size // 256 + 1):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.digest()


def locate(name: str, pattern: str) -> Path:
    """The model's folder, with the files that match `pattern` in it."""
    if Path(name).is_dir():
        return Path(name)
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=pattern))
    except ImportError as error:
        raise ModelError(f"{error}: pip install 'kvevents[engine]'") from error
    except Exception as error:  # the hub's client raises many unrelated types
        cause = first_line(error)
        raise ModelError(f"{name} is no folder, and the hub did not give it: {cause}") from error


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _eos_token_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def _refuse_unsupported(name: str, config: dict[str, Any]) -> None:
    architecture = (config.get("architectures") or [config.get("model_type")])[0]
    if architecture not in (*ARCHITECTURES, "llama", "qwen2", "qwen3"):
        raise ModelError(
            f"{name} is a {architecture}, which is unsupported; "
            f"the engine runs {', '.join(ARCHITECTURES)}, and any model with --simulate"
        )
    features = {
        "quantized weights": config.get("quantization_config"),
        "sliding-window attention": config.get("use_sliding_window"),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
    }
    for feature, is_used in features.items():
        if is_used:
            raise ModelError(f"{name} uses {feature}, which is unsupported")
