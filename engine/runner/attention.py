"""Attention over the paged cache, for all the tokens of a step laid end to end.

A layer's cache is indexed by key or value, head, block, place in the block and dimension.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from kvevents.engine.runner.decode_kernel import DecodeBatch
from kvevents.engine.step import Chunk

_TILE_TOKENS = 128  # a long chunk attends in tiles, which skips most of the masked half


class _Tile(NamedTuple):
    row: int  # of its first token in the step
    start: int  # that token's position
    block_ids: list[int]


class _Group:
    """Tiles of equal length and similar context, padded into one call."""

    def __init__(self, tiles: list[_Tile], length: int, cache: torch.Tensor) -> None:
        device, block_size = cache.device, cache.shape[3]
        offsets = torch.arange(length, device=device)
        self.rows = torch.tensor([tile.row for tile in tiles], device=device)[:, None] + offsets
        positions = torch.tensor([tile.start for tile in tiles], device=device)[:, None] + offsets
        width = max(len(tile.block_ids) for tile in tiles)
        table = [tile.block_ids + [0] * (width - len(tile.block_ids)) for tile in tiles]
        self._block_ids = torch.tensor(table, device=device).flatten()
        is_ahead = torch.arange(width * block_size, device=device) > positions[:, None, :, None]
        self._mask = cache.new_zeros(is_ahead.shape).masked_fill_(is_ahead, -torch.inf)

    def attend(self, queries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        context = cache.index_select(2, self._block_ids).unflatten(2, (len(self.rows), -1))
        keys, values = context.flatten(3, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(
            queries[self.rows].transpose(1, 2), keys, values, self._mask, enable_gqa=True
        ).transpose(1, 2)


class PagedAttention:
    """Worked out once for a step, and then called by every layer."""

    def __init__(self, chunks: list[Chunk], cache: torch.Tensor) -> None:
        block_size = cache.shape[3]
        positions, slots = [], []
        tiles: dict[tuple[int, int], list[_Tile]] = defaultdict(list)
        decodes: list[_Tile] = []
        row = 0
        for chunk in chunks:
            end = chunk.start + len(chunk.token_ids)
            places = np.arange(chunk.start, end)
            positions.append(places)
            blocks = np.array(chunk.block_ids)[places // block_size]
            slots.append(blocks * block_size + places % block_size)
            for start in range(chunk.start, end, _TILE_TOKENS):
                length = min(end - start, _TILE_TOKENS)
                tile = _Tile(row, start, chunk.block_ids[: -(-(start + length) // block_size)])
                if length == 1 and DecodeBatch.supports(cache):
                    decodes.append(tile)
                else:
                    # Padding to a power of two wastes little on decodes, but too much on prefills.
                    reach = start.bit_length() if length == 1 else start
                    tiles[length, reach].append(tile)
                row += length
        self.positions = torch.from_numpy(np.concatenate(positions)).to(cache.device)
        self._slots = torch.from_numpy(np.concatenate(slots)).to(cache.device)
        self._groups = [_Group(group, length, cache) for (length, _), group in tiles.items()]
        self._decodes = DecodeBatch(decodes) if decodes else None

    def __call__(
        self, queries: torch.Tensor, keys_values: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        # All are written before any is read: a chunk may build on another of the same step.
        cache.flatten(2, 3).index_copy_(2, self._slots, keys_values.permute(1, 2, 0, 3))
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            attended[group.rows] = group.attend(queries, cache)
        if self._decodes:
            self._decodes.attend(queries, cache, attended)
        return attended
