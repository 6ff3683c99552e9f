"""Turning one rank's live messages and replay answers into each batch once, in order.

The wire has no mark of a publisher's lifetime and no heartbeat, so everything rests on one move:
ask replay to start at the last batch delivered. The same bytes mean the same life, and what
follows them is what was missed. Other bytes, or nothing, mean a new life. That one request mends
gaps, confirms reconnects and, repeated while a rank is idle, finds a lost last batch.

This module has no socket or clock. Requests leave through `ask`, and time is an argument.
"""

from array import array
from dataclasses import dataclass

from kvevents.codec import MAX_FRAME_BYTES, clears_cache, read_envelope
from kvevents.streams import Ask, Counters, Listener, Message, NoticeKind, State

QUIET_S = 0.4  # without a batch, before the first probe
PROBE_EVERY_S = 0.8
REPLY_GAP_S = 0.4  # of silence that ends an answer whose end marker was dropped
MIN_PATIENCE_S, MAX_PATIENCE_S = 1.2, 10.0  # for the first reply
MIN_TRIES = 3  # servers drop replies, so one absence proves nothing
MAX_TRIES, KEEP_TRYING_S = 10, 1.0  # while this one is seen to drop them
MAX_HELD_BYTES = 2 * MAX_FRAME_BYTES  # more is fetched again later
_SILENT = "the replay endpoint does not answer"
_HELD_OVERHEAD_BYTES = 256
_NUM_FINGERPRINTS = 512


@dataclass
class _Round:
    """One replay request and its answer so far."""

    start: int
    next_seq: int  # the sequencer's, when it asked
    asked_at: float
    deadline: float
    last_reply: int | None = None


class Sequencer:
    def __init__(
        self, listener: Listener, ask: Ask | None, from_seq: int | None = 0, rebuild: bool = False
    ) -> None:
        """Start at `from_seq`, or with None at the first live batch.

        With `rebuild`, history that was given up while replay was down is read again from its
        start once replay is back. The listener then sees some batches twice, after a notice.
        """
        self.counters = Counters()
        self.state = State.UNREACHABLE
        self.connected = False
        self._listener, self._ask, self._rebuild = listener, ask, rebuild
        self._next_seq = from_seq or 0
        self._joins_live = from_seq is None
        self._last_payload: bytes | None = None
        self._last_live_seq = -1
        self._fingerprints = array("q", bytes(8 * _NUM_FINGERPRINTS))
        self._held: dict[int, Message] = {}  # arrived ahead of their turn
        self._held_bytes = 0
        self._after_garbage = 0  # a jump up to here skips only unreadable messages
        self._in_step = False
        self._behind = ask is not None and from_seq is not None  # reading old history
        self._in_doubt = False  # reconnected, perhaps to a new life
        self._loss = ""  # why history is incomplete
        self._replay_works = ask is not None  # until it leaves a gap unanswered
        self._is_silent = False  # the last request got no answer
        self._saw_hole = False  # in a replay, since the last time that nothing was missing
        self._lost_to_outage = False
        self._round: _Round | None = None
        self._tries, self._first_try_at = 0, 0.0
        self._patience_s = MIN_PATIENCE_S
        self._wake_at = 0.0
        self._seq_at_wake = self._next_seq

    @property
    def last_seq(self) -> int | None:
        return None if self._last_payload is None else self._next_seq - 1

    @property
    def reason(self) -> str:
        if self.state is State.UNREACHABLE:
            return "the connection broke" if self.counters.disconnects else "not connected yet"
        if self._in_doubt:
            return "reconnected; waiting for proof that the engine did not restart"
        if self.state is State.CATCHING_UP:
            return f"reading replay from batch {self._next_seq}"
        return self._loss or (_SILENT if self._is_silent else "")

    def on_connect(self, now: float) -> None:
        if self.connected:
            return
        self.connected = True
        self._listener.on_notice(NoticeKind.CONNECTED, "")
        self._drop_held()
        self._in_doubt = self._last_payload is not None
        self._behind = self._replay_works and not self._joins_live
        self._tries = 0
        self._start_round(now)
        self._settle(now)

    def on_disconnect(self, now: float) -> None:
        if not self.connected:
            return
        self.connected = False
        self.counters.disconnects += 1
        self._listener.on_notice(NoticeKind.DISCONNECTED, "")
        self._round = None
        self._last_live_seq = -1
        self._wake_at = now + MAX_PATIENCE_S
        self._settle(now)

    def on_live(self, seq: int, topic: bytes, payload: bytes, now: float) -> None:
        if seq == self._next_seq and self._in_step:
            if self._listener.on_batch(seq, topic, payload, False):
                self._last_live_seq = seq
                self._advance(seq, payload)
            else:
                self._skip_garbage(seq)
        elif read_envelope(payload) is None:
            self._skip_garbage(seq)
        else:
            self.on_connect(now)
            self._take_out_of_step(Message(seq, topic, payload, False), now)
            self._settle(now)

    def on_reply(self, seq: int, topic: bytes, payload: bytes, now: float) -> None:
        if (round_ := self._round) is None:
            return
        message = Message(seq, topic, payload, True)
        previous, round_.last_reply = round_.last_reply, seq
        round_.deadline = now + REPLY_GAP_S
        if previous is None:
            self._take_first_reply(round_, message, now)
        elif seq != previous + 1:
            self.counters.replay_holes += 1
            self._saw_hole = True
        if self._round is round_ and seq >= self._next_seq:
            self._hold(message)
        self._settle(now)

    def on_end_marker(self, now: float) -> None:
        if (round_ := self._round) is None:
            return
        if round_.last_reply is None:
            self._note_answer(round_, now)
        if self._round is round_:
            self._end_round(round_, now, marked=True)
        self._settle(now)

    def tick(self, now: float) -> None:
        """Call about ten times a second."""
        if self._round is not None:
            if now < self._round.deadline:
                return
            self.counters.replay_timeouts += 1
            self._end_round(self._round, now, marked=False)
        elif now < self._wake_at:
            return
        elif not self.connected:
            while self._held:
                self._lost_to_outage = True
                self._give_up_gap("the connection broke before replay had sent them")
        elif self._next_seq == self._seq_at_wake or self._is_silent:
            self._start_round(now)
        else:
            self._sleep(now + QUIET_S)
        self._settle(now)

    def start_over(self, detail: str, now: float) -> None:
        """Have the listener forget everything, and read whatever history replay still has."""
        self.counters.losses += 1
        self._begin_anew(NoticeKind.LOST, detail, now)
        self._settle(now)

    def _take_out_of_step(self, message: Message, now: float) -> None:
        seq = message.seq
        if self._joins_live:
            self._next_seq, self._joins_live = seq, False
        if seq < self._next_seq or seq <= self._last_live_seq:
            if self._is_repeat(message):
                self.counters.duplicates += 1
                self._last_live_seq = max(seq, self._last_live_seq)
                return
            self._restart("its sequence numbers began again", now)
        elif seq <= self._after_garbage and not self._replay_works:
            self._next_seq = seq
        self._last_live_seq = seq
        if seq > self._next_seq and not self._held:
            self._open_gap(seq)
        self._hold(message)

    def _open_gap(self, next_present: int) -> None:
        if self._last_payload is not None:
            self.counters.gaps += 1
            if self._replay_works:
                self._listener.on_notice(NoticeKind.GAP, f"{self._missing(next_present)} missing")
        if self._replay_works and self._round and self._round.last_reply is None:
            self._round = None  # it was asked before these batches existed

    def _is_repeat(self, message: Message) -> bool:
        if (held := self._held.get(message.seq)) is not None:
            return held.payload == message.payload
        if self._last_payload is None:
            return message.seq < self._next_seq  # before the start that was asked for
        if self._next_seq - message.seq > _NUM_FINGERPRINTS and self._replay_works:
            # Replay ran far ahead of the live socket. A restart would fail the next probe.
            return message.seq > self._last_live_seq
        return self._fingerprints[message.seq % _NUM_FINGERPRINTS] == _fingerprint(message.payload)

    def _take_first_reply(self, round_: _Round, message: Message, now: float) -> None:
        self._note_answer(round_, now)
        if self._round is not round_:
            return
        if message.seq == self.last_seq == round_.start:
            if message.payload == self._last_payload:
                self._in_doubt = False
            else:
                self._restart("replay holds other bytes for the last batch", now)
        elif message.seq > self._next_seq or self._in_doubt:
            is_snapshot = not self._in_step and clears_cache(message.payload)
            if is_snapshot or self._count_try(now):
                self._lose(message.seq, "replay no longer has them")
            else:
                self._start_round(now)
        elif message.seq == self._next_seq == round_.start + 1 and not (
            self._held or self._count_try(now)
        ):
            self._start_round(now)  # behind a half-open link, the missing reply may show a restart

    def _note_answer(self, round_: _Round, now: float) -> None:
        self._replay_works, self._is_silent = True, False
        if self._lost_to_outage and self._loss and self._rebuild:
            self._begin_anew(NoticeKind.LOST, "replay is back, so history is read again", now)
        else:  # not before reading history: a snapshot can take far longer than this answer did
            self._patience_s = min(MAX_PATIENCE_S, max(MIN_PATIENCE_S, 2 * (now - round_.asked_at)))
        self._lost_to_outage = False

    def _note_silence(self, now: float) -> None:
        """A first silence may be one dead connection or one lost answer, so ask again at once."""
        is_first, self._is_silent, self._behind = not self._is_silent, True, False
        self._patience_s = min(MAX_PATIENCE_S, 2 * self._patience_s)
        if is_first:
            self._start_round(now, REPLY_GAP_S if self._held else None)
        elif self._held:
            self._replay_works = False
        if self.last_seq is None and not self._held:
            self._loss = f"{_SILENT}, so earlier batches are unknown"

    def _end_round(self, round_: _Round, now: float, marked: bool) -> None:
        self._round = None
        self._sleep(now + PROBE_EVERY_S)
        advanced = self._next_seq != round_.next_seq
        if advanced:
            self._tries = 0
        if round_.last_reply is None and not marked:
            self._note_silence(now)
        elif round_.last_reply is None and self.last_seq is not None and not advanced:
            if self._count_try(now):
                self._restart("replay no longer reaches the last batch", now)
            else:
                self._start_round(now)
        elif self._held:
            if not advanced and self._count_try(now):
                self._give_up_gap("replay does not send them")
        elif advanced and (not marked or (self._behind and self._saw_hole)):
            self._start_round(now)  # the tail may have been dropped too
        else:
            self._behind, self._saw_hole, self._tries = False, False, 0
            if self.last_seq is None:
                self._loss = ""

    def _start_round(self, now: float, patience_s: float | None = None) -> None:
        if self._ask is None or self._joins_live or not self.connected:
            return
        start = self._next_seq if self.last_seq is None else self.last_seq
        if patience_s is None:
            patience_s = MIN_PATIENCE_S if self._is_silent and self._held else self._patience_s
        self._round = _Round(start, self._next_seq, now, now + patience_s)
        self.counters.replay_requests += 1
        self._ask(start)

    def _count_try(self, now: float) -> bool:
        """Whether that was the last try."""
        if self._tries == 0:
            self._first_try_at = now
        persists = self._saw_hole and now < self._first_try_at + KEEP_TRYING_S
        self._tries += 1
        if self._tries >= (MAX_TRIES if persists else MIN_TRIES):
            self._tries = 0
        return self._tries == 0

    def _sleep(self, until: float) -> None:
        self._wake_at, self._seq_at_wake = until, self._next_seq

    def _settle(self, now: float) -> None:
        """Deliver what can be delivered, see to what cannot, and report the state."""
        if self._ask is None and self._next_seq in self._held:
            self._in_doubt = False  # with no replay, that the count goes on is all the proof we get
        self._deliver_held()
        while self._held and not self._replay_works:
            self._lost_to_outage = self._ask is not None
            self._give_up_gap(_SILENT if self._ask else "there is no replay")
        if self._held and self._round is None:
            self._start_round(now)
        self._report_state()

    def _report_state(self) -> None:
        waiting = bool(self._held) or self._behind or self._in_doubt
        self._in_step = self.connected and not waiting and not self._joins_live
        if not self.connected:
            state = State.UNREACHABLE
        elif waiting:
            state = State.CATCHING_UP
        else:
            state = State.PARTIAL if self._loss else State.LIVE
        if state is not self.state:
            self.state = state
            self._listener.on_state(state)

    def _deliver_held(self) -> None:
        while not self._in_doubt and (message := self._take_held(self._next_seq)):
            if self._listener.on_batch(*message):
                self.counters.replayed += message.replayed
            else:
                self.counters.garbage += 1
                self.counters.batches -= 1
            if message.seq == self._last_live_seq:
                self._behind = False
            self._advance(message.seq, message.payload)

    def _advance(self, seq: int, payload: bytes) -> None:
        self._next_seq, self._last_payload = seq + 1, payload
        self._fingerprints[seq % _NUM_FINGERPRINTS] = _fingerprint(payload)
        self.counters.batches += 1
        if self._loss and (seq == 0 or clears_cache(payload)):
            self._loss = ""
            self._report_state()

    def _skip_garbage(self, seq: int) -> None:
        self.counters.garbage += 1
        if seq == max(self._next_seq, self._after_garbage):
            self._after_garbage = seq + 1

    def _hold(self, message: Message) -> None:
        has_room = self._held_bytes < MAX_HELD_BYTES or message.seq == self._next_seq
        if has_room and message.seq not in self._held:
            self._held[message.seq] = message
            self._held_bytes += len(message.payload) + _HELD_OVERHEAD_BYTES

    def _take_held(self, seq: int) -> Message | None:
        if (message := self._held.pop(seq, None)) is not None:
            self._held_bytes -= len(message.payload) + _HELD_OVERHEAD_BYTES
        return message

    def _drop_held(self) -> None:
        self._held.clear()
        self._held_bytes = 0

    def _give_up_gap(self, cause: str) -> None:
        self._lose(min(self._held), cause)
        self._deliver_held()

    def _lose(self, resume_seq: int, cause: str) -> None:
        resume_seq = min([resume_seq, *self._held])
        if resume_seq > self._next_seq:
            self._loss = f"{self._missing(resume_seq)} lost: {cause}"
        else:
            self._loss = "the engine may have restarted, and replay cannot tell"
        self.counters.losses += 1
        self._listener.on_notice(NoticeKind.LOST, self._loss)
        self._next_seq, self._last_payload = resume_seq, None
        self._in_doubt, self._tries = False, 0
        self._behind = self._replay_works and self._round is not None

    def _restart(self, evidence: str, now: float) -> None:
        self.counters.restarts += 1
        self._last_live_seq = -1
        self._begin_anew(NoticeKind.RESTART, evidence, now)

    def _begin_anew(self, kind: NoticeKind, detail: str, now: float) -> None:
        self._listener.on_notice(kind, detail)
        self._drop_held()
        self._next_seq = self._after_garbage = self._tries = 0
        self._last_payload, self._loss = None, ""
        self._in_doubt, self._behind = False, self._replay_works
        self._start_round(now)

    def _missing(self, next_present: int) -> str:
        if next_present == self._next_seq + 1:
            return f"batch {self._next_seq} is"
        return f"batches {self._next_seq} to {next_present - 1} are"


def _fingerprint(payload: bytes) -> int:
    """A batch starts with its timestamp, so its first bytes tell it from any other."""
    return hash(payload[:96]) ^ len(payload)
