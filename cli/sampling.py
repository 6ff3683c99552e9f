"""Reading streams for a while, and noting what they were like. For `replay` and `doctor`."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from kvevents.codec import PayloadError, decode_batch
from kvevents.events import AllBlocksCleared, BlockStored, KVEventBatch
from kvevents.follower import TICK_S, Follower
from kvevents.links import status_of
from kvevents.sequencing import Sequencer
from kvevents.sockets import Reactor, ReplaySocket
from kvevents.sources import Source
from kvevents.streams import Listener, NoticeKind, State, StreamStatus

OnBatch = Callable[[Source, int, bytes, KVEventBatch, bool], object]
LAST_SEQ = 2**63 - 1
_MAX_PASSES = 4  # a busy engine always has more


@dataclass
class Sample(Listener):
    source: Source
    each_batch: OnBatch | None = None
    to_seq: int = LAST_SEQ
    status: StreamStatus = field(init=False)  # of the first pass
    fingerprints: dict[int, int] = field(default_factory=dict)  # by seq, in the order of arrival
    num_bytes: int = 0
    num_unreadable: int = 0  # events
    starts_empty: bool = False  # whether the first batch opens with a clear
    has_ended: bool = False
    topics: set[str] = field(default_factory=set)
    rank_tags: set[int] = field(default_factory=set)
    traits: dict[str, None] = field(default_factory=dict)  # of the dialect, in order
    block_sizes: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.status = status_of(self.source, Sequencer(self, None))

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        try:
            decoded = decode_batch(payload)
        except PayloadError:
            return False
        batch = decoded.batch
        if self.has_ended or seq > self.to_seq:
            self.has_ended = True
            return True
        self.has_ended = seq == self.to_seq
        if not self.fingerprints:
            self.starts_empty = batch.events[:1] == [AllBlocksCleared()]
        self.fingerprints[seq] = hash(payload)
        self.num_bytes += len(payload)
        self.num_unreadable += decoded.num_skipped
        self.topics.add(topic.decode(errors="replace"))
        self._note_dialect(batch, decoded.shape)
        if self.each_batch is not None:
            self.each_batch(self.source, seq, topic, batch, replayed)
        return True

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        if kind is NoticeKind.RESTART:
            self.fingerprints.clear()

    @property
    def seqs(self) -> range:
        """From the first batch to the last."""
        return range(min(self.fingerprints, default=0), max(self.fingerprints, default=-1) + 1)

    @property
    def dialect(self) -> str:
        sizes = [f"blocks of {size}" for size, _ in self.block_sizes.most_common(1)]
        return ", ".join([*self.traits, *sizes])

    @property
    def has_answered(self) -> bool:
        return self.status.replay_has_topic is not None

    def differences(self, other: "Sample") -> tuple[int, list[int]]:
        """How many batches both have, and the numbers of those that are not the same."""
        if self.starts_empty and self.seqs.start > other.seqs.start:
            return 0, []  # a snapshot may have taken over their numbers
        shared = sorted(self.fingerprints.keys() & other.fingerprints.keys())
        return len(shared), [n for n in shared if self.fingerprints[n] != other.fingerprints[n]]

    def holds(self, earlier: "Sample") -> bool:
        """Whether this buffer agrees with live batches that were seen before it was read."""
        return earlier.seqs.stop <= self.seqs.stop and not self.differences(earlier)[1]

    def _note_dialect(self, batch: KVEventBatch, shape: str | None) -> None:
        if batch.data_parallel_rank is not None:
            self.rank_tags.add(batch.data_parallel_rank)
        if shape is not None:
            self.traits[f"{shape} events"] = None
        for event in batch.events:
            if isinstance(event, BlockStored) and event.block_hashes:
                is_bytes = isinstance(event.block_hashes[0], bytes)
                self.traits["byte hashes" if is_bytes else "integer hashes"] = None
                if event.token_ids:
                    self.block_sizes[event.block_size] += 1
                    if not isinstance(event.token_ids[0], int):
                        self.traits["token pairs"] = None


@contextmanager
def _following(
    starts: list[tuple[Sample, int | None]],
) -> Iterator[Callable[[], list[tuple[Sample, StreamStatus]]]]:
    """Feeds each sample from its first seq. Yields a function that polls, and gives the states."""
    named = {f"sample {index}": sample for index, (sample, _) in enumerate(starts)}
    with Follower() as follower:
        for name, (sample, from_seq) in zip(named, starts, strict=True):
            source = sample.source
            follower.add_engine(
                name,
                lambda _, sample=sample: sample,  # type: ignore[misc]
                events={source.rank: source.events} if source.events else None,
                replay={source.rank: source.replay} if source.replay else None,
                bind=source.bind,
                keys=source.keys,
                from_seq=from_seq,
            )

        def poll() -> list[tuple[Sample, StreamStatus]]:
            follower.poll()
            # On a bound socket, a topic may give the engine another name.
            return [(named[s.engine], s) for s in follower.status() if s.engine in named]

        yield poll


def sample_live(
    sources: Iterable[Source], wait_s: float, keep_going: Callable[[], bool] = lambda: True
) -> list[Sample]:
    """Listen to every topic for this long."""
    samples = [Sample(replace(source, replay=None)) for source in sources]
    deadline = time.monotonic() + wait_s
    with _following([(sample, None) for sample in samples]) as poll:
        while samples and time.monotonic() < deadline and keep_going():
            for sample, status in poll():
                sample.status = status
    return samples


def sample_replay(
    sources: Iterable[Source],
    from_seq: int = 0,
    to_seq: int = LAST_SEQ,
    each_batch: OnBatch | None = None,
    keep_going: Callable[[], bool] = lambda: True,
) -> list[Sample]:
    """Read each buffer once, whole: what a server drops is asked for again."""
    samples = [Sample(replace(s, events=None, bind=False), each_batch, to_seq) for s in sources]
    starts: list[tuple[Sample, int | None]] = [(sample, from_seq) for sample in samples]
    # Replies dropped just before the end marker leave no trace, so what follows is asked for too.
    for num_passes in range(_MAX_PASSES):
        with _following(starts) as poll:
            while not all(sample.has_ended for sample in samples):
                if not keep_going():
                    return samples
                for sample, status in poll():
                    sample.has_ended |= status.state is not State.CATCHING_UP
                    sample.status = sample.status if num_passes else status
        starts = [(s, s.seqs.stop) for s, start in starts if (start or 0) < s.seqs.stop <= to_seq]
        for sample, _ in starts if num_passes + 1 < _MAX_PASSES else ():
            sample.has_ended = False
    return samples


def replay_latency_s(source: Source, timeout_s: float = 2) -> float | None:
    """How long an empty answer takes, on a connection that is already made."""
    answered: list[float] = []
    with closing(Reactor()) as reactor:
        sock = ReplaySocket(reactor, source, lambda *reply: None, answered.append)
        for num_asked in 1, 2:
            asked_at = time.monotonic()
            sock.ask(LAST_SEQ)
            while len(answered) < num_asked:
                if time.monotonic() > asked_at + timeout_s:
                    return None
                reactor.dispatch(reactor.wait(TICK_S), time.monotonic())
        return time.monotonic() - asked_at
