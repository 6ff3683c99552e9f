"""A placer on a clock that the test moves, with ranks that hold what the test says."""

from itertools import count

from kvevents.router.booking import Booking
from kvevents.router.fleet import Fleet
from kvevents.router.index.prompt import Prompt
from kvevents.router.placer import Placer
from kvevents.router.policy import make_policy
from tests.stock import payload, stored

_starts = count(0, 200_000)
_LOAD = "num_requests", "prompt_tokens", "active_tokens", "num_prefills", "prefill_tokens"


def text(length):
    """Tokens that begin as no others do."""
    start = next(_starts) % 2**31
    return list(range(start, start + length))


def assert_idle(placer):
    assert placer.queue.size == 0
    for rank in placer.fleet.ranks.values():
        assert [getattr(rank.books, name) for name in (*_LOAD, "planned_s")] == [0] * 6
        assert rank.books.free_at <= placer.clock.now
        assert not rank.view.in_flight


class Bench:
    def __init__(self, num_ranks, policy="default", **options):
        self.fleet = Fleet()
        self.placer = Placer(self.fleet, make_policy(policy), **options)
        self.ranks = [self.fleet.add_rank("a", number) for number in range(num_ranks)]
        self.now = 0.0
        self.woken = []

    def hold(self, number, tokens, **fields):
        """Returns the blocks' hashes."""
        tokens = tokens[: len(tokens) // 16 * 16]
        hashes = [1 + token for token in tokens[::16]]
        assert self.ranks[number].view.ingest(payload(stored(hashes, tokens, **fields)))
        return hashes

    def booking(self, tokens, on=None, **options):
        if on is not None:
            options["exclude"] = {rank.key for rank in self.fleet.ranks.values() if rank.rank != on}
        return Booking(Prompt(self.fleet.seed, tokens), **options)

    def place(self, tokens, **options):
        booking = self.booking(tokens, **options)
        self.placer.place(booking, self.now)
        return booking

    def choice(self, tokens):
        booking = self.place(tokens)
        self.release(booking)
        return booking.rank.rank

    def submit(self, tokens, **options):
        """The booking's `is_prefilling` says whether it has been sent."""
        booking = self.booking(tokens, **options)
        if not self.placer.submit(booking, self.now):
            booking.wake = self.woken.append
        return booking

    def decoding(self, tokens, **options):
        booking = self.place(tokens, **options)
        self.placer.first_token(booking, self.now, is_timed=False)
        return booking

    def first_token(self, booking):
        self.placer.first_token(booking, self.now)

    def release(self, booking):
        self.placer.release(booking, self.now)

    def wait(self, seconds):
        queue, end = self.placer.queue, self.now + seconds
        while queue.due_at <= end:
            self.now = max(self.now, queue.due_at)
            queue.dispatch(self.now)
        self.now = end
