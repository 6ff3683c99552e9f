"""One rank as placement sees it: what it holds, and what it has been sent."""

import ctypes
from collections import deque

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
    cost: F64

    # Of the rank.
    num_requests: I64  # that we sent and that have not ended
    num_foreign: I64  # that others sent, by the engine's last report
    prompt_tokens: I64  # of our requests
    active_tokens: I64  # the same, counting shared prefixes once
    prefill_tokens: I64  # to compute for our requests that have no first token yet
    backlog_s: F64  # the predicted time for those
    head_s: F64  # that of the oldest of them
    head_since: F64
    capacity_tokens: I64  # 0 while unknown

    is_trusted: I64  # whether the view is up to date
    is_guessed: I64  # the engine has no events, so the view holds our guesses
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
        self._prefills: dict[int, tuple[int, float]] = {}  # in the order of arrival

    def begin(self, model: str | None, view: View) -> None:
        """Start from an empty view."""
        view.in_flight = self.view.in_flight
        self.model, self.view = model, view
        self.serves_requests = True
        self.is_lost = False  # its stream broke, so the engine has probably died
        self._guesses: deque[tuple[float, int]] = deque()
        books = self.books
        books.view_tree, books.is_trusted, books.is_guessed = view.storage.address, True, False
        books.num_foreign = 0

    def guess_from_now_on(self) -> None:
        """For an engine with no events: take each prompt that it has served to stay a while."""
        self.books.is_guessed = True
        self.view.tree.block_size = self.view.tree.unit = GUESS_BLOCK_SIZE

    @property
    def num_blocks(self) -> int:
        return self.view.tree.num_gpu - len(self._guesses)

    def book(
        self, ticket: int, prompt: Prompt, num_tokens: int, prefill_s: float, now: float
    ) -> int:
        """Count a request as in flight. Returns what `unbook` needs."""
        books, booked = self.books, self._booked
        books.num_requests += 1
        books.prompt_tokens += num_tokens
        if not self._prefills:
            books.head_s, books.head_since = prefill_s, now
        to_compute = num_tokens - books.cached_tokens
        self._prefills[ticket] = to_compute, prefill_s
        books.prefill_tokens += to_compute
        books.backlog_s += prefill_s
        self.view.in_flight[ticket] = prompt
        tree = booked.tree
        before = tree.num_nodes
        if before + (needed := num_tokens // STRIDE + 1) > booked.room:
            booked.make_room(needed)
        node = pin(booked.address, prompt.address)
        unhashed = num_tokens - prompt.num_tokens
        books.active_tokens += (tree.num_nodes - before) * STRIDE + unhashed
        return node

    def end_prefill(self, ticket: int, now: float) -> None:
        books, prefills = self.books, self._prefills
        was_head = ticket == next(iter(prefills))
        num_tokens, prefill_s = prefills.pop(ticket)
        books.prefill_tokens -= num_tokens
        if not prefills:
            books.backlog_s = books.head_s = 0.0
            return
        books.backlog_s -= prefill_s
        if was_head:
            books.head_s, books.head_since = next(iter(prefills.values()))[1], now

    def unbook(self, ticket: int, node: int, num_tokens: int, now: float) -> None:
        books, booked, view = self.books, self._booked, self.view
        prompt = view.in_flight.pop(ticket)
        if ticket in self._prefills:
            self.end_prefill(ticket, now)
        elif books.is_guessed:
            self._guess(prompt, now)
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
