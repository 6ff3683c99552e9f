"""Prompts, and the event streams with which a fleet of vLLM ranks would announce them."""

import hashlib
import json
import random
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvevents.events import BlockRemoved, BlockStored, KVEventBatch, as_array

SPAN = 512  # tokens that one id of a Mooncake trace stands for
VOCABULARY = 128_000

Tokens = NDArray[np.int64]


def prompts(trace: Path | None) -> Iterator[Tokens]:
    """Those of a Mooncake trace, or else of built-in conversations of similar lengths."""
    rng = np.random.default_rng(0)
    text = rng.integers(0, VOCABULARY, 2**22)
    for ids, length in _traced(trace) if trace else _conversations():
        spans = [text[(start := span * 7919 % (len(text) - SPAN)) : start + SPAN] for span in ids]
        yield np.concatenate(spans)[:length]


def _traced(trace: Path) -> Iterator[tuple[list[int], int]]:
    for line in trace.read_text().splitlines():
        request = json.loads(line)
        yield request["hash_ids"], request["input_length"]


def _conversations() -> Iterator[tuple[list[int], int]]:
    rng, fresh, recent = random.Random(0), iter(range(1, 2**31)), [[0]]
    while True:
        earlier = rng.choice(recent[-400:]) if rng.random() < 0.4 else [0]
        ids = [*earlier, *islice(fresh, 1 + int(rng.expovariate(1 / 14)))][:250]
        recent.append(ids)
        yield ids, len(ids) * SPAN - rng.randrange(SPAN)


@dataclass(frozen=True)
class Fleet:
    num_ranks: int = 16
    num_blocks: int = 32_768
    block_size: int = 16
    blocks_per_batch: int = 512  # a prefill step of 8,192 tokens; 1 is a decode step
    byte_hashes: bool = False
    arrays: bool = False
    hybrid: bool = False  # with a Mamba group that keeps the end of each step


class Announcer:
    """Spreads conversations over ranks with LRU caches, which evict each chain from its tail."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.num_announced = 0  # blocks stored or removed
        self._caches: list[OrderedDict[bytes, bool]] = [
            OrderedDict() for _ in range(fleet.num_ranks)
        ]

    @property
    def num_cached(self) -> int:
        return sum(map(len, self._caches))

    def serve(self, tokens: Tokens, rank: int | None = None) -> list[tuple[int, bytes]]:
        """The (rank, payload) messages of one request."""
        fleet, size = self.fleet, self.fleet.block_size
        digests = self._digests(tokens[: fleet.num_blocks * size])
        if rank is None:
            rank = int(tokens[SPAN : SPAN + 2].sum()) % fleet.num_ranks
        cache = self._caches[rank]
        hit = next((i for i, digest in enumerate(digests) if digest not in cache), len(digests))
        was_kept = {digest: cache.pop(digest) for digest in digests[:hit]}
        messages = []
        for start in range(hit, len(digests), fleet.blocks_per_batch):
            step = digests[start : start + fleet.blocks_per_batch]
            events = self._evict(cache, fleet.num_blocks - start - len(step))
            ids = tokens[start * size : (start + len(step)) * size].tolist()
            events += self._stores(step, digests[start - 1] if start else None, ids)
            was_kept[step[-1]] = True
            self.num_announced += sum(len(event.block_hashes) for event in events)
            written: list[Any] = [as_array(event) for event in events] if fleet.arrays else events
            batch = KVEventBatch(float(self.num_announced), written, rank)
            messages.append((rank, msgspec.msgpack.encode(batch)))
        cache.update((digest, was_kept.get(digest, False)) for digest in reversed(digests))
        return messages

    def _digests(self, tokens: Tokens) -> list[bytes]:
        data, width, digests = tokens.tobytes(), 8 * self.fleet.block_size, [b""]
        for start in range(0, len(data) - width + 1, width):
            digests.append(hashlib.sha256(digests[-1] + data[start : start + width]).digest())
        return digests[1:]

    def _name(self, digest: bytes) -> int | bytes:
        return digest if self.fleet.byte_hashes else int.from_bytes(digest[-8:])

    def _evict(self, cache: OrderedDict[bytes, bool], room: int) -> list[Any]:
        events = []
        while len(cache) > room:
            digest, has_state = cache.popitem(last=False)
            groups = (0, 1) if has_state and self.fleet.hybrid else (0,)
            events += [BlockRemoved([self._name(digest)], "GPU", group) for group in groups]
        return events

    def _stores(self, digests: list[bytes], parent: bytes | None, ids: list[int]) -> list[Any]:
        groups = [(digests, "full_attention"), (digests[-1:], "mamba")][: 1 + self.fleet.hybrid]
        above, size = self._name(parent) if parent else None, self.fleet.block_size
        return [
            BlockStored(
                [*map(self._name, kept)],
                above,
                ids,
                size,
                None,
                "GPU",
                None,
                [None] * len(kept),
                i,
                kind,
            )
            for i, (kept, kind) in enumerate(groups)
        ]
