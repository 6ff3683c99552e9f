"""Joining a source's sockets to the sequencers of the streams that they carry."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

from kvevents.codec import END_OF_REPLAY, read_envelope
from kvevents.sequencing import Sequencer
from kvevents.sockets import LiveSocket, Reactor, ReplaySocket
from kvevents.sources import MAX_RANKS, Source
from kvevents.streams import Listener, StreamStatus

FORGET_SENDER_AFTER_S = 600


@dataclass(frozen=True)
class Reading:
    """How to read streams, and who hears of each new one."""

    listen: Callable[[Source], Listener]
    from_seq: int | None = 0
    rebuild: bool = False


class RankLink:
    """The one stream of a rank. With no live endpoint it is read from replay alone."""

    def __init__(self, reactor: Reactor, source: Source, reading: Reading, now: float) -> None:
        self.source = source
        self._live: LiveSocket | None = None
        self._replay: ReplaySocket | None = None
        try:
            if source.events is not None:
                self._live = LiveSocket(
                    reactor, source, self._on_message, self._on_connect, self._on_disconnect
                )
            if source.replay is not None:
                self._replay = ReplaySocket(reactor, source, self._on_reply, self._on_end_marker)
            self._listener = reading.listen(source)
        except BaseException:
            self._close_sockets()
            raise
        ask = self._replay.ask if self._replay else None
        self._sequencer = Sequencer(self._listener, ask, reading.from_seq, reading.rebuild)
        if source.events is None or source.events.startswith("inproc"):
            self._sequencer.on_connect(now)  # no handshake will be reported
        else:
            self._rest_replay()

    @property
    def connected(self) -> bool:
        return self._sequencer.connected

    def tick(self, now: float) -> None:
        if self._live is not None:
            self._live.tick(now)
        self._sequencer.tick(now)

    def status(self) -> list[StreamStatus]:
        live = self._live
        source = replace(self.source, events=live.endpoint) if live else self.source
        status = status_of(source, self._sequencer)
        status.replay_has_topic = self._replay.has_topic if self._replay else None
        if not self.connected and live and live.refused:
            status.reason = "the handshake failed: not a publisher's port, or the keys are wrong"
        return [status]

    def close(self) -> None:
        self._close_sockets()
        self._listener.on_close()

    def _close_sockets(self) -> None:
        for sock in (self._live, self._replay):
            if sock is not None:
                sock.close()

    def _rest_replay(self) -> None:
        """Nothing is asked while the live socket is down, so the other need not dial too."""
        if self._replay is not None:
            self._replay.close()

    def _on_message(self, frames: list[bytes], now: float) -> None:
        if (seq := _sequence_number(frames)) is None:
            self._sequencer.counters.garbage += 1
        else:
            self._sequencer.on_live(seq, frames[0], frames[2], now)

    def _on_reply(self, seq: int, topic: bytes, payload: bytes, now: float) -> None:
        self._sequencer.on_reply(seq, topic, payload, now)

    def _on_end_marker(self, now: float) -> None:
        self._sequencer.on_end_marker(now)

    def _on_connect(self, now: float) -> None:
        self._sequencer.on_connect(now)

    def _on_disconnect(self, descriptor: int, now: float) -> None:
        self._sequencer.on_disconnect(now)
        self._rest_replay()


@dataclass
class _Sender:
    source: Source
    listener: Listener
    sequencer: Sequencer
    descriptor: int = -1
    left_at: float = 0.0


class SharedLink:
    """A bound socket to which any number of engines connect, told apart by topic and rank."""

    connected = True

    def __init__(self, reactor: Reactor, source: Source, reading: Reading) -> None:
        self.source = source
        self._reading, self._receiver = reading, reactor.receiver
        self._senders: dict[tuple[bytes, int], _Sender] = {}
        self._stray = Sequencer(Listener(), None)  # stands for the socket until someone sends
        self._placeholder = Listener()
        self._live = LiveSocket(
            reactor, source, self._on_message, self._stray.on_connect, self._on_disconnect
        )
        if not source.topic.startswith("kv@"):
            # An engine sends nothing until it gets a request, so its rank must exist before.
            self._placeholder = reading.listen(source)

    def tick(self, now: float) -> None:
        for key, sender in list(self._senders.items()):
            is_pod = sender.source.engine != self.source.engine  # our own ranks stay placeable
            if (
                is_pod
                and not sender.sequencer.connected
                and now > sender.left_at + FORGET_SENDER_AFTER_S
            ):
                self._senders.pop(key).listener.on_close()

    def status(self) -> list[StreamStatus]:
        statuses = [status_of(sender.source, sender.sequencer) for sender in self._senders.values()]
        if statuses:
            statuses[0].counters.garbage += self._stray.counters.garbage
        return statuses or [
            status_of(replace(self.source, events=self._live.endpoint), self._stray)
        ]

    def close(self) -> None:
        self._live.close()
        self._placeholder.on_close()
        for sender in self._senders.values():
            sender.listener.on_close()

    def _on_message(self, frames: list[bytes], now: float) -> None:
        seq = _sequence_number(frames)
        if seq is None or (sender := self._sender(frames[0], frames[2])) is None:
            self._stray.counters.garbage += 1
            return
        sender.descriptor = self._receiver.sender()
        sender.sequencer.on_live(seq, frames[0], frames[2], now)

    def _sender(self, topic: bytes, payload: bytes) -> _Sender | None:
        if (envelope := read_envelope(payload)) is None:
            return None
        rank = envelope.data_parallel_rank
        key = topic, self.source.rank if rank is None else rank
        if key not in self._senders and len(self._senders) < MAX_RANKS and key[1] >= 0:
            self._senders[key] = self._meet(topic.decode(errors="replace"), key[1])
        return self._senders.get(key)

    def _meet(self, topic: str, rank: int) -> _Sender:
        engine = pod_and_model(topic)[0] or self.source.engine
        if any((s.source.engine, s.source.rank) == (engine, rank) for s in self._senders.values()):
            engine = f"{engine}/{topic}"
        source = Source(engine, rank, self._live.endpoint, topic=topic, bind=True)
        listener = self._reading.listen(source)
        self._placeholder.on_close()
        self._placeholder = Listener()
        return _Sender(source, listener, Sequencer(listener, None, self._reading.from_seq))

    def _on_disconnect(self, descriptor: int, now: float) -> None:
        self._stray.on_disconnect(now)
        for sender in self._senders.values():
            if sender.descriptor == descriptor:
                sender.descriptor, sender.left_at = -1, now
                sender.sequencer.on_disconnect(now)


def pod_and_model(topic: str) -> tuple[str | None, str | None]:
    """The parts of llm-d's topic, `kv@POD@MODEL`."""
    match topic.split("@", 2):
        case ["kv", pod, model]:
            return pod, model
    return None, None


def _sequence_number(frames: list[bytes]) -> int | None:
    if len(frames) != 3 or len(seq := frames[1]) != 8 or seq == END_OF_REPLAY:
        return None
    return int.from_bytes(seq)


def status_of(source: Source, sequencer: Sequencer) -> StreamStatus:
    return StreamStatus(
        engine=source.engine,
        rank=source.rank,
        state=sequencer.state,
        reason=sequencer.reason,
        events=source.events,
        replay=source.replay,
        connected=sequencer.connected,
        last_seq=sequencer.last_seq,
        replay_has_topic=None,
        counters=copy(sequencer.counters),
    )
