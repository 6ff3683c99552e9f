"""What `Router.status` says of a rank."""

import msgspec

from kvevents.router.index.view import IndexCounters
from kvevents.router.rank import Rank
from kvevents.streams import State, StreamStatus


class RankStatus(StreamStatus, kw_only=True):
    model: str | None = None
    available: bool = False  # whether requests may be placed on it
    in_flight: int = 0
    block_size: int | None = None
    cached_blocks: int = 0  # on the GPU; guessed, if no events reach us
    cpu_blocks: int = 0
    disk_blocks: int = 0
    index: IndexCounters = msgspec.field(default_factory=IndexCounters)


def describe(stream: StreamStatus, rank: Rank | None, available: bool) -> RankStatus:
    status = RankStatus(**msgspec.structs.asdict(stream))
    if rank is None:
        return status
    view, tree = rank.view, rank.view.tree
    status.model, status.available = rank.model, available and rank.serves_requests
    status.in_flight = rank.books.num_requests
    status.block_size = None if rank.books.is_guessed else tree.block_size or None
    status.cached_blocks = rank.num_blocks
    status.cpu_blocks, status.disk_blocks = tree.num_cpu, tree.num_disk
    status.index = view.counters
    if status.state is State.LIVE and view.loss:
        status.state, status.reason = State.PARTIAL, view.loss
    if not status.reason and view.tagged_rank not in (None, rank.rank):
        status.reason = f"its batches are tagged as rank {view.tagged_rank}"
    return status
