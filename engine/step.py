"""The plain data that passes between a scheduler and its workers, which keep no request state."""

import itertools
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32] | list[int]


class Sampling(msgspec.Struct, frozen=True, gc=False):
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0


class Chunk(msgspec.Struct, gc=False):
    """One request's share of a step. Prefill and decode differ only in the number of tokens."""

    request_id: str
    start: int  # the position of the first token; the cache holds all before it
    token_ids: Tokens
    block_ids: list[int]
    sampling: Sampling | None  # None while more of the prompt is to come
    num_generated: int


class Shard(msgspec.Struct, frozen=True):
    """The part of every block that one worker holds, and where it hands that part out."""

    layers: tuple[int, int]
    heads: tuple[int, int]
    endpoint: str = ""

    @property
    def cells(self) -> set[tuple[int, int]]:
        return set(itertools.product(range(*self.layers), range(*self.heads)))

    def overlap(self, other: "Shard") -> "Shard":
        """Their common part, perhaps without cells, at the other's endpoint."""
        layers = max(self.layers[0], other.layers[0]), min(self.layers[1], other.layers[1])
        heads = max(self.heads[0], other.heads[0]), min(self.heads[1], other.heads[1])
        return Shard(layers, heads, other.endpoint)


class RemotePrefill(msgspec.Struct, frozen=True):
    """Where another engine holds the blocks of a prompt."""

    handle: str
    shards: list[Shard]


class Offer(msgspec.Struct):
    """Blocks to hand to whoever presents the handle."""

    handle: str
    block_ids: list[int]
    prompt_hash: bytes  # of the last block, so that a handle cannot serve another prompt


class Pull(msgspec.Struct):
    """Blocks to fill from another engine's offer. With none, it only ends the lease."""

    source: RemotePrefill
    first_block: int  # its place in the prompt
    block_ids: list[int]
    prompt_hash: bytes


class ConnectorMetadata(msgspec.Struct):
    """Transfers to begin. Each is named in one step only."""

    offers: list[Offer] = []
    pulls: list[Pull] = []


class ConnectorOutput(msgspec.Struct, frozen=True):
    """The handles of transfers that have ended, well or not."""

    finished_sending: frozenset[str] = frozenset()
    finished_recving: frozenset[str] = frozenset()
    failed_recving: frozenset[str] = frozenset()  # a subset of finished_recving


class StepPlan(msgspec.Struct):
    chunks: list[Chunk]
    # How many steps in a row would be this same decode step, with no event and no other change.
    max_repeats: int = 1
    connector: ConnectorMetadata | None = None


class StepOutput(msgspec.Struct, frozen=True):
    token_ids: dict[str, list[int]] = {}  # by request; empty but for the last pipeline stage
    connector: ConnectorOutput | None = None


EMPTY_OUTPUT: Final = StepOutput()
