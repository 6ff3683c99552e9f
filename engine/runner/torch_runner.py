"""The runner with a real model: one pipeline stage's layers, and one share of their heads."""

import math

import numpy as np
import torch

from kvevents.engine.checkpoint import Checkpoint, ModelError, fingerprint
from kvevents.engine.config import EngineConfig
from kvevents.engine.runner.attention import PagedAttention
from kvevents.engine.runner.base import ModelRunner
from kvevents.engine.runner.llama import Layer, Norm, Rotation, rope_frequencies
from kvevents.engine.runner.parallel import Peers
from kvevents.engine.runner.sampler import sample
from kvevents.engine.runner.weights import Weights, linear
from kvevents.engine.step import Chunk, Sampling, Shard, StepPlan

_EMBEDDING = "model.embed_tokens.weight"


class TorchRunner(ModelRunner):
    def __init__(
        self, config: EngineConfig, model: Checkpoint, peers: Peers, device: torch.device
    ) -> None:
        self._peers = peers
        self._width = model.hidden_size
        self.shard = Shard(
            layers=_nth_part(model.num_hidden_layers, peers.stage, peers.num_stages),
            heads=_nth_part(model.num_key_value_heads, peers.tp_rank, peers.tp_size),
        )
        files = model.weight_files()
        weights = Weights(files, getattr(torch, config.dtype), device, peers.tp_rank, peers.tp_size)
        self._load(weights, model)
        cache = config.scheduler
        num_heads = len(range(*self.shard.heads))
        shape = len(self._layers), 2, num_heads, cache.num_blocks, cache.block_size, model.head_dim
        self._cache = _zeros(shape, weights.dtype, device)
        self.cell_bytes = cache.block_size * 2 * model.head_dim * weights.dtype.itemsize
        self.fingerprint = fingerprint(files) + f"{config.dtype} {model.rope}".encode()
        # Compiles the kernels before the first request. Block 0 belongs to no request.
        self.compute(StepPlan([Chunk("", 0, [0], [0], Sampling(), 0)]))

    @torch.inference_mode()
    def compute(self, plan: StepPlan) -> dict[str, list[int]]:
        token_ids = np.concatenate([chunk.token_ids for chunk in plan.chunks])
        if self._peers.stage == 0:
            hidden = self._embedding[torch.from_numpy(token_ids)]
        else:
            hidden = self._peers.take_over(self._cache.new_empty(len(token_ids), self._width))
        attention = PagedAttention(plan.chunks, self._cache[0])
        rotation = Rotation(self._frequencies, attention.positions, hidden.dtype)
        for layer, cache in zip(self._layers, self._cache, strict=True):
            layer.apply_(hidden, rotation, attention, cache)
        if not self._peers.is_last_stage:
            self._peers.pass_on(hidden)
        return self._sample(hidden, plan.chunks) if self._samples else {}

    def read_blocks(self, block_ids: list[int], part: Shard) -> memoryview:
        blocks = self._part(part)[:, :, :, block_ids].flatten().cpu()
        return blocks.view(torch.uint8).numpy().data

    def write_blocks(self, block_ids: list[int], part: Shard, data: memoryview) -> None:
        target = self._part(part)
        blocks = torch.frombuffer(bytearray(data), dtype=target.dtype).to(target.device)
        target[:, :, :, block_ids] = blocks.view(*target.shape[:3], -1, *target.shape[4:])

    def _load(self, weights: Weights, model: Checkpoint) -> None:
        peers, table = self._peers, (model.vocab_size, model.hidden_size)
        self._frequencies = rope_frequencies(model).to(weights.device)
        self._layers = [Layer(weights, index, model, peers) for index in range(*self.shard.layers)]
        if peers.stage == 0:
            self._embedding = weights.whole(_EMBEDDING, *table)
        self._samples = peers.is_last_stage and peers.tp_rank == peers.tp_size - 1
        if self._samples:
            self._norm = Norm(weights, "model.norm", model.hidden_size, model)
            head = _EMBEDDING if model.tie_word_embeddings else "lm_head.weight"
            self._head = linear(weights.whole(head, *table))

    def _sample(self, hidden: torch.Tensor, chunks: list[Chunk]) -> dict[str, list[int]]:
        ends = np.cumsum([len(chunk.token_ids) for chunk in chunks])
        rows = [int(end) - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampling]
        if not (ready := [chunk for chunk in chunks if chunk.sampling]):
            return {}
        token_ids = sample(self._head(self._norm(hidden[rows])), ready)
        return {chunk.request_id: [token] for chunk, token in zip(ready, token_ids, strict=True)}

    def _part(self, part: Shard) -> torch.Tensor:
        layers = slice(*(layer - self.shard.layers[0] for layer in part.layers))
        heads = slice(*(head - self.shard.heads[0] for head in part.heads))
        return self._cache[layers, :, heads]


def _nth_part(total: int, index: int, num_parts: int) -> tuple[int, int]:
    return total * index // num_parts, total * (index + 1) // num_parts


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros, because padding is read, and a masked NaN would still spread."""
    num_bytes = math.prod(shape) * dtype.itemsize
    try:
        if device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=device)
        # Numpy's zeros take memory only when they are written to.
        return torch.from_numpy(np.zeros(num_bytes, np.uint8)).view(dtype).view(shape)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ModelError(
            f"a cache of {num_bytes / 2**30:.1f} GiB does not fit in memory; lower --num-blocks"
        ) from error
