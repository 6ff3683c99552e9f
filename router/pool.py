"""The ranks among which one request can choose, and what each holds of its prompt."""

import ctypes
from collections.abc import Iterable

from kvevents.router.index.prompt import hashed_at
from kvevents.router.index.search import gpu_hit, leading_blocks, offloaded_hit
from kvevents.router.index.tree import CPU, DISK, tree_at
from kvevents.router.native import kernel, load64
from kvevents.router.rank import Rank, books_at


class Pool:
    """For kernels, `address` leads to the addresses of the `size` ranks' books."""

    __slots__ = ("_addresses", "address", "ranks", "size")

    def __init__(self, ranks: Iterable[Rank]) -> None:
        self.ranks = list(ranks)
        self.size = len(self.ranks)
        self._addresses = (ctypes.c_int64 * self.size)(*(rank.address for rank in self.ranks))
        self.address = ctypes.addressof(self._addresses)


@kernel()
def survey(pool_address: int, size: int, prompt_address: int) -> int:
    """Write into each rank's books what it holds of the prompt. Returns the best hit."""
    prompt = hashed_at(prompt_address, 0)
    best = hit = shared = 0
    for i in range(size):
        books = books_at(load64(pool_address, i), 0)
        view, booked = tree_at(books.view_tree, 0), tree_at(books.booked_tree, 0)
        books.confirmed_tokens = books.cached_tokens = books.shared_tokens = 0
        books.cpu_tokens = books.disk_tokens = 0
        if books.is_trusted:
            books.cached_tokens = hit = gpu_hit(view, prompt, hit)
        if books.is_trusted and not books.is_guessed:
            books.confirmed_tokens = cpu = hit
            if view.num_cpu:
                cpu = offloaded_hit(view, prompt, hit, CPU)
            books.cpu_tokens = cpu
            books.disk_tokens = offloaded_hit(view, prompt, cpu, DISK) if view.num_disk else cpu
        if books.num_requests:
            shared = leading_blocks(booked, prompt, prompt.num_tokens, shared, True)
            books.shared_tokens = shared
            # A hybrid model keeps its state at few points, so what runs there promises no hit.
            if not view.num_groups:
                step = max(1, view.block_size or booked.block_size)
                promised = min(shared, prompt.num_tokens - 1 - view.lead) // step * step
                books.cached_tokens = max(books.cached_tokens, promised)
        best = max(best, books.cached_tokens)
    return best
