"""The default: the least delay, to this request and to those that it holds up."""

import ctypes
import math
from typing import Annotated

import numpy as np

from kvevents.router.clock import DECODE_TOKEN_S, STEP_S, Clock, prefill_s
from kvevents.router.index.hashing import hash_tokens
from kvevents.router.index.prompt import Hashed, hashed_at, key_of
from kvevents.router.index.tree import tree_at
from kvevents.router.native import (
    F64,
    I64,
    Record,
    accessor,
    helper,
    inline,
    kernel,
    load64,
    record,
)
from kvevents.router.policy.base import Policy, Request
from kvevents.router.pool import Pool
from kvevents.router.rank import Books, books_at

# The weights were fitted in simulation.
BASE_PRICE, PRICE_PER_REQUEST = 0.5, 0.6  # of a second of prefill, by the mean load of a rank
STALL_PER_REQUEST = 0.022
DECODE_STEPS = 70
FULL_S, OVERFLOW_S = 1.0, 10.0
AGING = 0.1  # seconds of prefill that a second in the queue makes up for

CPU_WORTH, DISK_WORTH = 0.75, 0.25  # of a token cached on the GPU
OUTPUT_TOKENS = 256  # room that is left for each answer
BURST = 8  # so many requests may wait for one prefill of their prefix without counting as a crowd
SHARED_STEP_S = 0.25  # prefills that add up to no more than this need not wait for each other
LEAD_S = 0.01  # a longer one is sent this long before its rank is free
_NUM_RENTS = 4096
_MIN_EVICTIONS = 64

F32 = Annotated[float, ctypes.c_float]


@record
class Terms(Record):
    """One rank's cost, in seconds of the policies' clock."""

    backlog: F32  # the prefills ahead of this one
    prefill: F32  # its own
    displaced: F32  # what that work takes from the whole fleet
    stalled: F32  # the decodes that it interrupts on this rank
    decode: F32  # reading the rank's running requests, in every step
    memory: F32  # having to wait for blocks
    credit: F32  # towards copying a prefix whose requests have long paid for crowding


@record
class Rent(Record):
    """What requests have paid to stay with a prefix on a crowded rank."""

    key: I64
    paid_s: F64


@record
class State(Record):
    terms: I64
    rents: I64
    turn: I64  # ties go to each rank in turn
    ready_at: F64  # when the chosen rank should get the request


terms_at, rent_at, state_at = accessor(Terms), accessor(Rent), accessor(State)


@inline
def _worth(books: Books) -> float:
    on_cpu = max(0, books.cpu_tokens - books.cached_tokens)
    on_disk = max(0, books.disk_tokens - books.cached_tokens - on_cpu)
    return books.cached_tokens + CPU_WORTH * on_cpu + DISK_WORTH * on_disk


@inline
def _crowd(books: Books, num_tokens: int) -> int:
    """The tokens that the rank's decodes read. Others' requests are taken to be like this one."""
    promised = max(0, min(books.shared_tokens, books.cached_tokens) - books.confirmed_tokens)
    ours = max(0, books.prompt_tokens - min(books.num_prefills, BURST) * promised)
    return ours + books.num_foreign * num_tokens


@inline
def _rent_of(state: State, prompt: Hashed, length: int) -> Rent:
    """Found by the prefix's last tokens, as its key is seeded at random and runs must repeat."""
    start = max(0, length - 16)
    word = hash_tokens(0, prompt.tokens + 4 * start, length - start, start)
    return rent_at(state.rents, word & (_NUM_RENTS - 1))


@helper
def _overflow(books: Books, num_tokens: int) -> float:
    """The share of its capacity by which the request would overfill the rank."""
    view = tree_at(books.view_tree, 0)
    # Once blocks that we saw stored are leaving in numbers, the cache is full and we see it all.
    if view.num_departed >= max(_MIN_EVICTIONS, view.num_gpu // 8) and not books.is_guessed:
        books.evicts_at_tokens = max(books.evicts_at_tokens, view.num_gpu * view.block_size)
    capacity = books.capacity_tokens if books.capacity_tokens else books.evicts_at_tokens
    # Waiting cannot help a prompt that never fits. A hybrid model's memory does not go by tokens.
    if capacity <= num_tokens or books.num_requests == 0 or view.num_groups:
        return 0.0
    answers = (books.num_requests + 1) * min(OUTPUT_TOKENS, capacity // 1024)
    needed = books.active_tokens + answers + num_tokens - books.shared_tokens
    return max(0.0, needed / capacity - 1)


@kernel()
def _cheapest(
    state_address: int,
    pool_address: int,
    size: int,
    prompt_address: int,
    num_tokens: int,
    best_hit: int,
    num_queued: int,
    is_new: int,
    now: float,
) -> int:
    """The position of the cheapest rank. Leaves all terms, and when to send, in the state."""
    state = state_at(state_address, 0)
    num_requests = num_queued
    for i in range(size):
        books = books_at(load64(pool_address, i), 0)
        num_requests += books.num_requests + books.num_foreign
    price = BASE_PRICE + PRICE_PER_REQUEST * num_requests / size
    prompt = hashed_at(prompt_address, 0)
    key, rent = key_of(prompt, best_hit), _rent_of(state, prompt, best_hit)
    paid_s = rent.paid_s if rent.key == key else 0.0
    warm_s = STEP_S + prefill_s(best_hit, num_tokens)
    nearly_best = 0.9 * best_hit

    state.turn += 1
    best, least, least_cold_decode = 0, math.inf, math.inf
    for turn in range(size):
        i = (state.turn + turn) % size
        books, terms = books_at(load64(pool_address, i), 0), terms_at(state.terms, i)
        own_s = STEP_S + prefill_s(_worth(books), num_tokens)
        overflow = _overflow(books, num_tokens)
        terms.backlog = max(0.0, books.free_at - now) + books.planned_s
        terms.prefill = own_s
        terms.displaced = own_s * price
        terms.stalled = own_s * STALL_PER_REQUEST * (books.num_requests + books.num_foreign)
        terms.decode = DECODE_STEPS * DECODE_TOKEN_S * _crowd(books, num_tokens)
        terms.memory = FULL_S + OVERFLOW_S * overflow if overflow else 0.0
        terms.credit = 0.0 - min(paid_s, max(0.0, own_s - warm_s) * (1 + price))
        cost = terms.backlog + terms.prefill + terms.displaced + terms.stalled
        cost += terms.decode + terms.memory + terms.credit
        if cost < least:
            best, least = i, cost
        if books.cached_tokens < nearly_best:
            least_cold_decode = min(least_cold_decode, terms.decode)

    books, terms = books_at(load64(pool_address, best), 0), terms_at(state.terms, best)
    # Rent or buy: no one request gains by copying a prefix, but those after it do.
    if is_new and books.cached_tokens < nearly_best:
        rent.key, rent.paid_s = key, 0.0
    elif is_new and terms.decode > least_cold_decode:
        rent.key, rent.paid_s = key, paid_s + terms.decode - least_cold_decode
    is_closed = terms.memory > 0 or books.planned_s > 0
    lead_s = max(LEAD_S, SHARED_STEP_S - terms.prefill)
    state.ready_at = math.inf if is_closed else books.free_at - lead_s
    return best


_TERMS_BYTES = ctypes.sizeof(Terms)


class DefaultPolicy(Policy):
    def __init__(self) -> None:
        self._rents = (Rent * _NUM_RENTS)()
        self._state = State(rents=ctypes.addressof(self._rents))
        self._address = ctypes.addressof(self._state)
        self._terms = bytearray()

    def choose(self, pool: Pool, request: Request, clock: Clock) -> int:
        if (num_bytes := pool.size * _TERMS_BYTES) > len(self._terms):
            self._terms = bytearray(num_bytes)
            self._state.terms = ctypes.addressof(ctypes.c_char.from_buffer(self._terms))
        position = _cheapest(
            self._address,
            pool.address,
            pool.size,
            request.prompt.address,
            request.num_tokens,
            request.best_cached_tokens,
            request.num_queued,
            0 if request.costs else 1,
            clock.now,
        )
        request.costs = self._terms[:num_bytes]
        return position

    def hold_until(self, pool: Pool, request: Request, clock: Clock) -> float:
        ready_at = self._state.ready_at
        # An estimate that nothing checks must not throttle a fleet that is faster.
        return 0.0 if clock.now < ready_at < math.inf and clock.is_guessing else ready_at

    def priority(self, request: Request, clock: Clock) -> float:
        return prefill_s(request.best_cached_tokens, request.num_tokens) + AGING * clock.now

    def explain(self, request: Request) -> list[dict[str, float]]:
        rows = np.frombuffer(request.costs, np.dtype(Terms)).tolist()
        return [dict(zip(Terms.__annotations__, row, strict=True)) for row in rows]
