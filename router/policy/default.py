"""The default: the least delay, to this request and to those that it holds up."""

from kvevents.router.native import inline, kernel, load64
from kvevents.router.pool import Pool
from kvevents.router.rank import Books, books_at

STEP_S, TOKEN_S, PAIR_S, DECODE_TOKEN_S = 0.006, 25e-6, 1.05e-9, 45e-9
CPU_WORTH, DISK_WORTH = 0.75, 0.25  # of a token cached on the GPU


@inline
def prefill_s(cached: float, num_tokens: int) -> float:
    return STEP_S + (num_tokens - cached) * (TOKEN_S + PAIR_S * (cached + num_tokens) / 2)


@inline
def _worth(books: Books) -> float:
    on_cpu = max(0, books.cpu_tokens - books.cached_tokens)
    on_disk = max(0, books.disk_tokens - books.cached_tokens - on_cpu)
    return books.cached_tokens + CPU_WORTH * on_cpu + DISK_WORTH * on_disk


@kernel()
def _cheapest(pool_address: int, size: int, num_tokens: int, now: float, first: int) -> int:
    total = 0
    for i in range(size):
        books = books_at(load64(pool_address, i), 0)
        total += books.num_requests + books.num_foreign
    best, least = 0, 1e300
    for turn in range(size):
        i = (first + turn) % size
        books = books_at(load64(pool_address, i), 0)
        count = books.num_requests + books.num_foreign
        cost = books.backlog_s - min(now - books.head_since, 0.9 * books.head_s)
        cost += prefill_s(_worth(books), num_tokens) * (2 + 0.5 * total / size + 0.03 * count)
        cost += 30 * DECODE_TOKEN_S * (books.prompt_tokens + books.num_foreign * num_tokens)
        over = books.active_tokens + 256 * count + num_tokens - books.shared_tokens
        over -= books.capacity_tokens
        if books.capacity_tokens and count and over > 0:
            cost += 1 + 10 * over / books.capacity_tokens
        books.cost = cost
        if cost < least:
            best, least = i, cost
    return best


class DefaultPolicy:
    def __init__(self) -> None:
        self._turn = 0  # ties go to each rank in turn

    def choose(self, pool: Pool, num_tokens: int, now: float) -> int:
        self._turn += 1
        return _cheapest(pool.address, pool.size, num_tokens, now, self._turn)
