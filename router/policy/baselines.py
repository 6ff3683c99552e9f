"""Simple policies, and our reimplementations of other routers' published formulas."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import msgspec

from kvevents.router.clock import Clock
from kvevents.router.index.prompt import STRIDE
from kvevents.router.policy.base import Policy, Request
from kvevents.router.pool import Pool
from kvevents.router.rank import Books, Rank

Knob = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


@dataclass
class RoundRobin(Policy):
    def cost(self, books: Books, request: Request) -> dict[str, float]:
        return {}


@dataclass
class LeastLoaded(Policy):
    def cost(self, books: Books, request: Request) -> dict[str, float]:
        return {"requests": books.num_requests + books.num_foreign}


@dataclass
class Dynamo(Policy):
    """NVIDIA Dynamo 1.6, with costs in tokens rather than blocks. It goes by events alone."""

    prefill_load_scale: Knob = 1
    overlap_score_credit: Knob = 1
    host_credit: Knob = 0.75
    disk_credit: Knob = 0.25
    request_tokens: Knob = 0  # what each running request adds
    queue_threshold: Knob | None = None  # of the batch budget
    queue_policy: Literal["fcfs", "wspt"] = "fcfs"
    max_num_batched_tokens: int = 8192

    lookahead = 0

    def cost(self, books: Books, request: Request) -> dict[str, float]:
        on_gpu = books.cached_tokens if books.is_guessed else books.confirmed_tokens
        credit = self.overlap_score_credit * on_gpu
        credit += self.host_credit * (books.cpu_tokens - books.confirmed_tokens)
        credit += self.disk_credit * (books.disk_tokens - books.cpu_tokens)
        to_compute = max(0, books.prefill_tokens + request.num_tokens - credit)
        return {
            "prefill": self.prefill_load_scale * to_compute,
            "decode": books.active_tokens + request.num_tokens - books.shared_tokens,
            "requests": self.request_tokens * books.num_requests,
        }

    def hold_until(self, pool: Pool, request: Request, clock: Clock) -> float:
        if self.queue_threshold is None:
            return 0.0
        most = self.queue_threshold * self.max_num_batched_tokens
        return math.inf if all(rank.books.prefill_tokens > most for rank in pool.ranks) else 0.0

    def priority(self, request: Request, clock: Clock) -> float:
        is_fcfs = self.queue_policy == "fcfs"
        return clock.now if is_fcfs else request.num_tokens - request.best_cached_tokens


@dataclass
class LlmD(Policy):
    """llm-d since July 2026: a filter for affinity, then the fewest tokens to compute."""

    affinity_threshold: Knob = 0.8
    max_ttft_penalty_s: Knob = 18
    prefill_tokens_per_s: Knob = 15_928

    def choose(self, pool: Pool, request: Request, clock: Clock) -> int:
        fleet = [rank.books for rank in pool.ranks]
        enough = self.affinity_threshold * request.num_tokens
        warm = [books.prefill_tokens for books in fleet if books.cached_tokens >= enough]
        least = min(books.prefill_tokens for books in fleet)
        patience = self.max_ttft_penalty_s * self.prefill_tokens_per_s
        sticks = min(warm, default=math.inf) - least <= patience
        costs = [
            {
                "filtered": math.inf if sticks and books.cached_tokens < enough else 0,
                "backlog": books.prefill_tokens,
                "prefill": request.num_tokens - books.cached_tokens,
            }
            for books in fleet
        ]
        return self.cheapest(request, costs)


@dataclass
class LlmDWeighted(Policy):
    """llm-d's earlier sum of three scores, with our books in place of the engines' metrics."""

    prefix_weight: Knob = 3
    memory_weight: Knob = 2
    queue_weight: Knob = 2

    def choose(self, pool: Pool, request: Request, clock: Clock) -> int:
        fleet = [rank.books for rank in pool.ranks]
        waiting = [max(0, books.num_prefills - 1) for books in fleet]
        fewest, spread = min(waiting), max(1, max(waiting) - min(waiting))
        costs = [
            {
                "prefix": -self.prefix_weight * books.cached_tokens / max(1, request.num_tokens),
                "memory": self.memory_weight
                * min(1, books.active_tokens / (books.capacity_tokens or math.inf)),
                "queue": self.queue_weight * (num_waiting - fewest) / spread,
            }
            for books, num_waiting in zip(fleet, waiting, strict=True)
        ]
        return self.cheapest(request, costs)


@dataclass
class LMetric(Policy):
    """The product of tokens to compute and batch size (arXiv 2603.15202)."""

    def cost(self, books: Books, request: Request) -> dict[str, float]:
        to_compute = books.prefill_tokens + request.num_tokens - books.cached_tokens
        return {"product": to_compute * (books.num_requests + 1)}


class _History:
    """The prefixes that a rank was sent lately. The older half is dropped when it fills."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, keys: list[int], most: int) -> None:
        if 2 * len(self._newer) > most:
            self._newer, self._older = set(), self._newer
        self._newer.update(keys)

    def match(self, keys: list[int]) -> int:
        return bisect_left(keys, True, key=lambda k: k not in self._newer and k not in self._older)


@dataclass
class CacheAware(Policy):
    """`cache_aware` of SGLang's and vLLM's routers. It goes by past requests, not by events."""

    cache_threshold: Knob = 0.3
    balance_abs_threshold: Knob = 64
    balance_rel_threshold: Knob = 1.5
    max_tree_tokens: int = 2**24  # for each rank

    def __post_init__(self) -> None:
        self._histories: WeakKeyDictionary[Rank, _History] = WeakKeyDictionary()

    def choose(self, pool: Pool, request: Request, clock: Clock) -> int:
        keys = request.prefix_keys()
        histories = [self._histories.setdefault(rank, _History()) for rank in pool.ranks]
        loads = [rank.books.num_requests for rank in pool.ranks]
        matches = [STRIDE * history.match(keys) for history in histories]
        is_lopsided = max(loads) > max(
            min(loads) + self.balance_abs_threshold, min(loads) * self.balance_rel_threshold
        )
        if is_lopsided or max(matches) <= self.cache_threshold * request.num_tokens:
            position = self.cheapest(request, [{"requests": load} for load in loads])
        else:
            position = self.cheapest(request, [{"match": -match} for match in matches])
        histories[position].add(keys, self.max_tree_tokens // STRIDE)
        return position
