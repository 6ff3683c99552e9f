"""The Llama family's layers. Qwen2 adds biases, and Qwen3 norms its queries and keys."""

import math

import torch
import torch.nn.functional as F

from kvevents.engine.checkpoint import Checkpoint
from kvevents.engine.runner.attention import PagedAttention
from kvevents.engine.runner.parallel import Peers
from kvevents.engine.runner.weights import Weights


class Norm:
    def __init__(self, weights: Weights, name: str, size: int, model: Checkpoint) -> None:
        self._weight = weights.whole(f"{name}.weight", size)
        self._eps = model.rms_norm_eps

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, self._weight.shape, self._weight, self._eps)


class Rotation:
    """The rotary embedding of one step's positions."""

    def __init__(
        self, frequencies: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype
    ) -> None:
        angles = (positions[:, None] * frequencies)[:, None]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self._cos, self._sin = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)

    def apply_(self, heads: torch.Tensor) -> None:
        swapped = heads.roll(heads.shape[-1] // 2, -1)
        heads.mul_(self._cos).addcmul_(swapped, self._sin)


def rope_frequencies(model: Checkpoint) -> torch.Tensor:
    rope = model.rope
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, model.head_dim, 2) / model.head_dim)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type == "llama3":  # slows the long waves, keeps the short, and blends between
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))
    return frequencies


class Layer:
    """This worker's heads and its part of the MLP."""

    def __init__(self, weights: Weights, index: int, model: Checkpoint, peers: Peers) -> None:
        name = f"model.layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        width, inner, head_dim = model.hidden_size, model.intermediate_size, model.head_dim
        q_size, kv_size = model.num_attention_heads * head_dim, model.num_key_value_heads * head_dim
        self._peers = peers
        self._head_dim = head_dim
        self._num_heads = model.num_attention_heads // peers.tp_size
        self._num_kv_heads = model.num_key_value_heads // peers.tp_size
        self._attention_norm = Norm(weights, f"{name}.input_layernorm", width, model)
        self._qkv = weights.split_by_output(
            width, {f"{attn}.q_proj": q_size, f"{attn}.k_proj": kv_size, f"{attn}.v_proj": kv_size}
        )
        self._head_norms = [
            Norm(weights, norm, head_dim, model)
            for norm in (f"{attn}.q_norm", f"{attn}.k_norm")
            if f"{norm}.weight" in weights
        ]
        self._out = weights.split_by_input(f"{attn}.o_proj", q_size, width)
        self._mlp_norm = Norm(weights, f"{name}.post_attention_layernorm", width, model)
        self._gate_up = weights.split_by_output(
            width, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        )
        self._down = weights.split_by_input(f"{mlp}.down_proj", inner, width)

    def apply_(
        self, hidden: torch.Tensor, rotation: Rotation, attend: PagedAttention, cache: torch.Tensor
    ) -> None:
        num_tokens, num_q, num_kv = len(hidden), self._num_heads, self._num_kv_heads
        heads = self._qkv(self._attention_norm(hidden)).view(num_tokens, -1, self._head_dim)
        queries, keys_values = heads.split_with_sizes((num_q, 2 * num_kv), 1)
        keys_values = keys_values.view(num_tokens, 2, num_kv, -1)
        if self._head_norms:
            for norm, part in zip(self._head_norms, (queries, keys_values[:, 0]), strict=True):
                part.copy_(norm(part))
        rotation.apply_(heads[:, : num_q + num_kv])
        attended = attend(queries, keys_values, cache).view(num_tokens, -1)
        hidden += self._peers.sum_shares(self._out(attended))
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, -1)
        hidden += self._peers.sum_shares(self._down(F.silu(gate).mul_(up)))
