"""One rank as placement sees it: what it holds, and what it has been sent."""

import ctypes
from collections import OrderedDict, deque

from kvevents.router.clock import prefill_s
from kvevents.router.index.inference import pin, unpin
from kvevents.router.index.prompt import STRIDE, Prompt
from kvevents.router.index.storage import TreeStorage
from kvevents.router.index.view import View
from kvevents.router.native import F64, I64, Record, accessor, record

GUESS_TTL_S = 600
GUESS_BLOCK_SIZE = 64
MAX_GUESSED_TOKENS = 2**20  # for a rank of unknown capacity
MAX_GUESSES = 2**14


@record
class Books(Record):
    """The numbers that policies read, in Python or in a kernel."""

    # Of the request being placed.
    confirmed_tokens: I64  # cached on the GPU, by the engine's word
    cached_tokens: I64  # the same, or guessed, or about to be cached by a request in flight
    cpu_tokens: I64  # cached on the GPU or CPU
    disk_tokens: I64  # cached in any tier
    shared_tokens: I64  # in common with a request in flight

    # Of the rank.
    num_requests: I64  # that we sent and that have not ended
    num_foreign: I64  # that others sent, by the engine's last report
    prompt_tokens: I64  # of our requests
    active_tokens: I64  # the same, counting shared prefixes once
    num_prefills: I64  # our requests that have no first token yet
    prefill_tokens: I64  # to compute for those
    free_at: F64  # when they should be done, on the policies' clock
    planned_s: F64  # the prefills of those who are ahead in the queue and wait for this rank
    capacity_tokens: I64  # by the engine's report, or 0
    evicts_at_tokens: I64  # the most that it has held since it began to evict, or 0

    is_trusted: I64  # whether the view is up to date
    is_guessed: I64  # no events reach us, so the view holds our guesses
    view_tree: I64
    booked_tree: I64


books_at = accessor(Books)


class Rank:
    def __init__(self, engine: str, rank: int, view: View) -> None:
        self.engine, self.rank, self.key = engine, rank, (engine, rank)
        self.view = view
        self._booked = TreeStorage(view.tree.seed)
        self._booked.tree.block_size = STRIDE
        self.books = Books(booked_tree=self._booked.address)
        self.address = ctypes.addressof(self.books)
        self._prefills: OrderedDict[int, tuple[int, float]] = OrderedDict()  # oldest first
        self._backlog_s = 0.0
        self._head_since: float | None = None  # the real time at which the oldest got its turn

    def begin(self, model: str | None, view: View) -> None:
        """Start from an empty view."""
        self.model = model
        self.serves_requests = self.has_events = True
        self.is_lost = False  # its stream broke, so the engine has probably died
        self.books.num_foreign = self.books.evicts_at_tokens = 0
        self.replace_view(view)

    def replace_view(self, view: View) -> None:
        """Any guesses go with the old one."""
        view.in_flight = self.view.in_flight
        self.view = view
        self._guesses: deque[tuple[float, int]] = deque()
        books = self.books
        books.view_tree, books.is_trusted, books.is_guessed = view.storage.address, True, False

    def guess_from_now_on(self) -> None:
        """For a rank without events: take each prompt that it has served to stay a while."""
        self.books.is_guessed = True
        self.view.tree.block_size = self.view.tree.unit = GUESS_BLOCK_SIZE

    @property
    def num_blocks(self) -> int:
        return self.view.tree.num_gpu - len(self._guesses)

    def book(
        self, ticket: int, prompt: Prompt, num_tokens: int, now: float, real_now: float
    ) -> int:
        """Count the request that was last surveyed as in flight. Returns what `unbook` needs."""
        books, booked, prefills = self.books, self._booked, self._prefills
        books.num_requests += 1
        books.prompt_tokens += num_tokens
        cached = books.cached_tokens
        work_s = prefill_s(cached, num_tokens)
        if prefills:
            books.free_at = max(books.free_at, now) + work_s
        else:
            books.free_at, self._head_since = now + work_s, real_now
        prefills[ticket] = num_tokens - cached, work_s
        self._backlog_s += work_s
        books.num_prefills += 1
        books.prefill_tokens += num_tokens - cached
        self.view.in_flight[ticket] = prompt
        tree = booked.tree
        before = tree.num_nodes
        if before + (needed := prompt.num_tokens // STRIDE + 1) > booked.room:
            booked.make_room(needed)
        node = pin(booked.address, prompt.address)
        unhashed = num_tokens - prompt.num_tokens
        books.active_tokens += (tree.num_nodes - before) * STRIDE + unhashed
        return node

    def end_prefill(
        self, ticket: int, now: float, seen_at: float | None
    ) -> tuple[float, float] | None:
        """`seen_at` is the real time of its first token, if known.

        Returns how long the prefill took and what was predicted, if it could be timed.
        """
        books, prefills, began_at = self.books, self._prefills, self._head_since
        was_head = len(prefills) == 1 or ticket == next(iter(prefills))
        num_tokens, work_s = prefills.pop(ticket)
        books.num_prefills -= 1
        books.prefill_tokens -= num_tokens
        self._backlog_s = self._backlog_s - work_s if prefills else 0.0
        if was_head:
            self._head_since = seen_at
        if not was_head or seen_at is None:
            # The others may have ended unseen long ago, so their estimate is not wound back.
            books.free_at = min(books.free_at, now + self._backlog_s)
            return None
        books.free_at = now + self._backlog_s
        return None if began_at is None else (seen_at - began_at, work_s)

    def unbook(self, ticket: int, node: int, num_tokens: int, now: float, real_now: float) -> None:
        books, booked, view = self.books, self._booked, self.view
        prompt = view.in_flight.pop(ticket)
        if ticket in self._prefills:
            self.end_prefill(ticket, now, None)
        elif books.is_guessed:
            self._guess(prompt, real_now)
        if view.wants_ended_prompts:
            view.just_ended.append(prompt)
        books.num_requests -= 1
        books.prompt_tokens -= num_tokens
        before = booked.tree.num_nodes
        unpin(booked.address, node)
        unhashed = num_tokens - prompt.num_tokens
        books.active_tokens -= (before - booked.tree.num_nodes) * STRIDE + unhashed

    def expire_guesses(self, now: float) -> None:
        guesses, storage = self._guesses, self.view.storage
        most = (self.books.capacity_tokens or MAX_GUESSED_TOKENS) // GUESS_BLOCK_SIZE
        while guesses and (
            guesses[0][0] <= now
            or len(guesses) > MAX_GUESSES
            or self.num_blocks > min(most, self.view.max_blocks)
        ):
            unpin(storage.address, guesses.popleft()[1])

    def _guess(self, prompt: Prompt, now: float) -> None:
        if prompt.num_tokens >= GUESS_BLOCK_SIZE:
            storage = self.view.storage
            storage.make_room(prompt.num_tokens // GUESS_BLOCK_SIZE + 1)
            self._guesses.append((now + GUESS_TTL_S, pin(storage.address, prompt.address)))
            self.expire_guesses(now)
