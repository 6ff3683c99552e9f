"""Placing requests and keeping the books on them. Owns no thread, and is told the time."""

from collections import OrderedDict
from itertools import count

from kvevents.router.booking import Booking
from kvevents.router.clock import Clock
from kvevents.router.fleet import Fleet
from kvevents.router.policy import Policy
from kvevents.router.pool import survey
from kvevents.router.queue import Queue


class Placer:
    def __init__(self, fleet: Fleet, policy: Policy, max_wait_s: float | None = None) -> None:
        self.fleet, self.policy = fleet, policy
        self.clock = Clock()
        self.queue = Queue(policy, self.clock, self._choose, self._book, max_wait_s)
        self._bookings: OrderedDict[int, Booking] = OrderedDict()  # oldest first
        self._tickets = count()

    def place(self, booking: Booking, now: float) -> None:
        """Book the best rank, however busy it is."""
        booking.ticket = next(self._tickets)
        self.clock.advance(now)
        self._choose(booking)
        self._book(booking, now)

    def submit(self, booking: Booking, now: float) -> bool:
        """True if it is booked. Otherwise it is in the queue, and the caller sets its `wake`."""
        booking.ticket = next(self._tickets)
        clock, queue = self.clock, self.queue
        clock.advance(now)
        self._choose(booking)
        if queue.size or self.policy.hold_until(booking.pool, booking, clock) > clock.now:
            return queue.join(booking, now)
        self._book(booking, now)
        return True

    def first_token(self, booking: Booking, now: float, is_timed: bool = True) -> None:
        """The prefill has ended: just now, or if not `is_timed`, at some time before."""
        if not booking.is_prefilling:
            return
        booking.is_prefilling, booking.is_timed = False, is_timed
        clock, rank = self.clock, booking.rank
        timing = rank.end_prefill(booking.ticket, clock.advance(now), now if is_timed else None)
        # Without token ids, there is no telling how much was computed.
        if timing and booking.prompt.num_tokens:
            clock.learn(*timing)
            clock.num_untimed = 0
        if self.queue.size:
            self.queue.dispatch(now, rank)

    def release(self, booking: Booking, now: float) -> None:
        """Take it off its rank, or out of the queue. Further calls do nothing."""
        if self._bookings.pop(booking.ticket, None) is not None:
            clock, rank = self.clock, booking.rank
            booking.is_prefilling = False
            clock.num_untimed += not booking.is_timed
            rank.unbook(booking.ticket, booking.node, booking.num_tokens, clock.advance(now), now)
            if self.queue.size:
                self.queue.dispatch(now, rank)
        elif booking.priority is not None:
            self.queue.withdraw(booking, now)

    def release_older_than(self, age_s: float, now: float) -> None:
        while self._bookings:
            oldest = next(iter(self._bookings.values()))
            if now - oldest.placed_at < age_s:
                return
            self.release(oldest, now)

    def _choose(self, booking: Booking) -> None:
        booking.pool = pool = self.fleet.candidates(booking.model, booking.exclude)
        booking.best_cached_tokens = survey(pool.address, pool.size, booking.prompt.address)
        booking.num_queued = self.queue.size
        booking.rank = pool.ranks[self.policy.choose(pool, booking, self.clock)]

    def _book(self, booking: Booking, now: float) -> None:
        """Call this right after `_choose`, while the books still describe this request."""
        rank, ticket = booking.rank, booking.ticket
        booking.cached_tokens = rank.books.cached_tokens
        booking.confirmed_tokens = rank.books.confirmed_tokens
        booking.removed_then = rank.view.num_removals
        booking.placed_at, booking.is_prefilling = now, True
        booking.node = rank.book(ticket, booking.prompt, booking.num_tokens, self.clock.now, now)
        self._bookings[ticket] = booking
