"""Requests that wait in the router, where a short one can still pass a long one."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter

from kvevents.router.booking import Booking
from kvevents.router.clock import Clock, prefill_s
from kvevents.router.errors import OverloadedError
from kvevents.router.policy import Policy
from kvevents.router.rank import Rank

MAX_WAIT_S = 60.0  # by default, and longer in proportion for slower engines
MAX_WAITERS = 2**14  # for each model
_GUESSED_WAIT_S = 2.0
_REFRESH_S = 0.1  # a new rank or a changed cache is noticed within this time
_NUM_FRESH_LOOKS = 16
_LONG_WALK, _REST_S_PER_WAITER = 128, 5e-6  # a long walk is not repeated for every event

_priority = attrgetter("priority")


class Line:
    """The waiters for one model, so that an overloaded model holds up no other."""

    def __init__(self) -> None:
        self.waiters: list[Booking] = []  # the most urgent first
        self.work_s = 0.0
        self.relieved: set[Rank] = set()  # the ranks that have less to do than at the last walk
        self.rests_until = -math.inf

    def position(self, waiter: Booking) -> int:
        return bisect_left(self.waiters, _priority(waiter), key=_priority)


class Queue:
    """Its owner calls `dispatch` when a rank has less to do, and at `due_at`, in real time."""

    def __init__(
        self,
        policy: Policy,
        clock: Clock,
        choose: Callable[[Booking], None],
        book: Callable[[Booking, float], None],
        max_wait_s: float | None,
    ) -> None:
        self.size = 0
        self.due_at = math.inf
        self._policy, self._clock, self._choose, self._book = policy, clock, choose, book
        self._max_wait_s = max_wait_s
        self._lines: dict[str | None, Line] = {}

    def join(self, booking: Booking, now: float) -> bool:
        """Take in a request whose rank has just been chosen. True if it need not wait after all."""
        priority = self._policy.priority(booking, self._clock), booking.ticket
        line = self._lines.get(booking.model) or self._lines.setdefault(booking.model, Line())
        booking.priority, booking.queued_at, booking.held_until = priority, now, 0.0
        booking.work_s = prefill_s(booking.rank.books.cached_tokens, booking.num_tokens)
        booking.wake = None
        insort(line.waiters, booking, key=_priority)
        line.work_s += booking.work_s
        self.size += 1
        self._serve(line, now)
        if booking.error is not None:
            raise booking.error
        if booking.priority is not None and (excess := self._excess(line, booking, now)):
            self._remove(booking)
            raise OverloadedError(f"the fleet is overloaded: {excess}; retry later or add ranks")
        return booking.priority is None

    def withdraw(self, booking: Booking, now: float) -> None:
        self._remove(booking)
        self.due_at = now  # it may have stood in another's way

    def dispatch(self, now: float, relieved: Rank | None = None) -> None:
        self._clock.advance(now)
        self.due_at = math.inf
        for line in list(self._lines.values()):
            if relieved is not None:
                line.relieved.add(relieved)
            self._serve(line, now)

    def fail_all(self, error: Exception) -> None:
        for line in list(self._lines.values()):
            for waiter in line.waiters[::-1]:
                self._dismiss(waiter, error)

    @property
    def _patience_s(self) -> float:
        if self._max_wait_s is None:
            return MAX_WAIT_S * max(1, self._clock.slowness)
        return self._max_wait_s

    def _excess(self, line: Line, newcomer: Booking, now: float) -> str:
        """Only newcomers are refused, so whoever got in is served."""
        if len(line.waiters) > MAX_WAITERS:
            return f"{MAX_WAITERS:,} requests are waiting"
        if (waited_s := now - line.waiters[0].queued_at) > self._patience_s:
            return f"the next request in line has waited for {waited_s:.3g} s"
        share = self._clock.slowness / newcomer.pool.size
        ahead_s = line.work_s * share
        if ahead_s > self._patience_s:
            ahead_s -= share * sum(w.work_s for w in line.waiters[line.position(newcomer) :])
        return f"{ahead_s:.3g} s of prefill is ahead in line" if ahead_s > self._patience_s else ""

    def _serve(self, line: Line, now: float) -> None:
        due_at = self._walk(line, now) if now >= line.rests_until else now
        if line.waiters:
            self.due_at = min(self.due_at, max(due_at, line.rests_until))

    def _walk(self, line: Line, now: float) -> float:
        """Book those near the front whose rank is ready. The others are planned onto theirs.

        Choosing again takes a pass over the fleet. Past the very front, that is spent only on the
        first in line for a rank that may have become ready, so the whole stays linear.
        Returns when to walk again.
        """
        clock, num_ranks = self._clock, line.waiters[0].pool.size
        depth = max(1, self._policy.lookahead * num_ranks)
        claimed: set[Rank] = set()
        position, soonest = 0, math.inf
        while position < min(depth, len(line.waiters)) and len(claimed) < num_ranks:
            waiter = line.waiters[position]
            may_be_ready = waiter.rank in line.relieved or waiter.held_until <= clock.now
            is_due = may_be_ready and waiter.rank not in claimed
            if (position < _NUM_FRESH_LOOKS or is_due) and self._try(waiter, line, now):
                continue
            if waiter.rank not in claimed:
                claimed.add(waiter.rank)
                soonest = min(soonest, waiter.held_until)
            waiter.rank.books.planned_s += waiter.work_s
            position += 1
        for rank in claimed:
            rank.books.planned_s = 0.0
        line.relieved.clear()
        if position > _LONG_WALK:
            line.rests_until = now + position * _REST_S_PER_WAITER
        return now + min(_REFRESH_S, clock.real_s(soonest) + 1e-6)

    def _try(self, waiter: Booking, line: Line, now: float) -> bool:
        """True if it has left the queue."""
        try:
            self._choose(waiter)
            waiter.held_until = self._policy.hold_until(waiter.pool, waiter, self._clock)
        except Exception as error:  # the waiter's affair, not that of whoever made us look
            self._dismiss(waiter, error)
            return True
        if waiter.held_until > self._clock.now and not self._is_overdue(waiter, now):
            work_s = prefill_s(waiter.rank.books.cached_tokens, waiter.num_tokens)
            line.work_s += work_s - waiter.work_s
            waiter.work_s = work_s
            return False
        self._book(waiter, now)
        self._dismiss(waiter, None)
        return True

    def _is_overdue(self, waiter: Booking, now: float) -> bool:
        # An address with no events may hide many ranks, which the queue would run one at a time.
        if waiter.rank.books.is_guessed:
            return now - waiter.queued_at > _GUESSED_WAIT_S * self._clock.slowness
        # Requests that skip the queue could keep a rank busy for ever.
        return now - waiter.queued_at > 2 * self._patience_s

    def _dismiss(self, waiter: Booking, error: Exception | None) -> None:
        self._remove(waiter)
        waiter.error, wake, waiter.wake = error, waiter.wake, None
        if wake is not None:
            wake(waiter)

    def _remove(self, waiter: Booking) -> None:
        line = self._lines[waiter.model]
        del line.waiters[line.position(waiter)]
        line.work_s -= waiter.work_s
        waiter.priority = None
        self.size -= 1
        if not line.waiters:
            del self._lines[waiter.model]
