"""Continuous batching, first come first served. It owns no socket, thread or clock.

A step is `plan = schedule()`, a runner's work, `update(plan, output)` and `take_events()`.
A pipeline may schedule further steps before it updates; workers run them in order.
"""

from collections import OrderedDict

import msgspec
from numpy.typing import ArrayLike

from kvevents.engine.block_pool import BlockPool
from kvevents.engine.connector.ledger import TransferLedger
from kvevents.engine.request import Request, RequestError, RequestOutput
from kvevents.engine.step import Chunk, StepOutput, StepPlan
from kvevents.events import Event


class SchedulerConfig(msgspec.Struct, frozen=True, kw_only=True):
    num_blocks: int  # one of them is reserved
    block_size: int = 16
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 256
    num_stages: int = 1  # running requests are spread over this many steps, to fill a pipeline


class SchedulerStats(msgspec.Struct, kw_only=True):
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # the share of blocks that are referenced
    num_preemptions: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.num_blocks, config.block_size)
        self.transfers = TransferLedger(self.pool)
        self._requests: dict[str, Request] = {}
        self._waiting: OrderedDict[str, Request] = OrderedDict()
        self._running: dict[str, Request] = {}  # oldest first
        self._totals = SchedulerStats()

    @property
    def max_request_tokens(self) -> int:
        """The most that prompt and output may add up to. The last token needs no room."""
        return self.pool.capacity * self.config.block_size + 1

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def stats(self) -> SchedulerStats:
        return msgspec.structs.replace(
            self._totals,
            num_running=len(self._running),
            num_waiting=len(self._requests) - len(self._running),
            kv_cache_usage=self.pool.num_referenced / self.pool.capacity,
        )

    def cached_tokens(self, prompt: ArrayLike, cache_salt: str | None = None) -> int:
        """What this prompt would be told if it were admitted now. Changes nothing."""
        probe = Request("", prompt, 1, cache_salt=cache_salt)
        return len(self.pool.find_prefix(probe)) * self.config.block_size

    def add(self, request: Request) -> None:
        """Raises RequestError for a request that could never finish."""
        if request.id in self._requests:
            raise RequestError(f"a request named {request.id} is already in flight")
        if request.num_tokens < 1 or request.max_tokens < 1:
            raise RequestError("a request needs at least one token of prompt and one of output")
        if request.num_tokens + request.max_tokens > self.max_request_tokens:
            raise RequestError(
                f"{request.num_tokens} prompt and {request.max_tokens} output tokens do not fit "
                f"in a cache of {self.max_request_tokens - 1} tokens"
            )
        self._requests[request.id] = self._waiting[request.id] = request

    def abort(self, request_id: str) -> None:
        """Unknown ids are ignored. Blocks that a transfer is filling stay until it ends."""
        if (request := self._requests.pop(request_id, None)) is None:
            return
        if self._running.pop(request_id, None):
            self.pool.release(request)
        elif self._waiting.pop(request_id, None) and request.remote_prefill:
            self.transfers.forgo(request, request.remote_prefill)

    def reset_cache(self) -> bool:
        """False, with nothing changed, while any block is in use."""
        return self.pool.reset()

    def take_events(self, tokens_as_arrays: bool = False) -> list[Event]:
        """Everything that happened to the cache since the last call, in order."""
        return self.pool.take_events(tokens_as_arrays)

    def schedule(self) -> StepPlan:
        num_preemptions = self._totals.num_preemptions
        chunks: list[Chunk] = []
        budget = self._continue_running(chunks)
        is_steady = len(chunks) == len(self._running) == self.config.max_num_batched_tokens - budget
        if self._totals.num_preemptions > num_preemptions:
            is_steady = False
        elif self._waiting:
            num_waiting = len(self._waiting)
            self._admit_waiting(chunks, budget)
            is_steady &= len(self._waiting) == num_waiting
        max_repeats = self._max_repeats() if is_steady and not self.pool.events else 1
        return StepPlan(chunks, max_repeats, self.transfers.take_metadata())

    def update(self, plan: StepPlan, step: StepOutput) -> list[RequestOutput]:
        """Record a step's result, or that of up to `plan.max_repeats` such steps."""
        outputs = self.transfers.confirm(plan.connector) if plan.connector else []
        for chunk in plan.chunks:
            request = self._running.get(chunk.request_id)
            end = chunk.start + len(chunk.token_ids)
            # No token for part of a prompt, or for a request aborted or preempted meanwhile.
            if not (request and request.num_computed_tokens == request.num_tokens == end):
                continue
            output = request.append(step.token_ids[request.id])
            if output.finish_reason:
                del self._requests[request.id], self._running[request.id]
                if request.remote_decode:
                    self.transfers.lease(request, output)
                    continue
                self.pool.release(request)
            outputs.append(output)
        if step.connector:
            for request in reversed(self.transfers.settle(step.connector)):
                if request.id in self._requests:
                    self._wait_in_front(request)
        return outputs

    def _continue_running(self, chunks: list[Chunk]) -> int:
        """Returns what is left of the step's budget of tokens."""
        budget = self.config.max_num_batched_tokens
        max_chunks = -(-len(self._running) // self.config.num_stages)
        for request in list(self._running.values()):
            if not (budget and request.block_ids and len(chunks) < max_chunks):
                break  # the step is full, or preemption has come this far
            count = min(request.num_tokens - request.num_computed_tokens, budget)
            if count and self._make_room(request, request.num_computed_tokens + count):
                chunks.append(self._take_chunk(request, count))
                budget -= count
        return budget

    def _make_room(self, request: Request, num_tokens: int) -> bool:
        """Preempt the newest requests as needed. False if that reached this one."""
        if num_tokens <= len(request.block_ids) * self.config.block_size:
            return True
        while not self.pool.grow(request, num_tokens):
            _, victim = self._running.popitem()
            self.pool.release(victim)
            self._wait_in_front(victim)
            self._totals.num_preemptions += 1
            if victim is request:
                return False
        return True

    def _admit_waiting(self, chunks: list[Chunk], budget: int) -> None:
        while self._waiting and budget and len(self._running) < self.config.max_num_seqs:
            request = next(iter(self._waiting.values()))
            if request.remote_prefill:
                if not self.transfers.pull(request, request.remote_prefill):
                    break
                del self._waiting[request.id]
                continue
            if not self.pool.attach_prefix(request):
                break
            self._running[request.id] = self._waiting.pop(request.id)
            if request.num_cached_tokens is None:
                request.num_cached_tokens = request.num_computed_tokens
                self._totals.num_prompt_tokens += request.num_prompt_tokens
                self._totals.num_cached_tokens += request.num_cached_tokens
            count = min(request.num_tokens - request.num_computed_tokens, budget)
            self.pool.grow(request, request.num_computed_tokens + count)
            chunks.append(self._take_chunk(request, count))
            budget -= count

    def _take_chunk(self, request: Request, count: int) -> Chunk:
        start = request.num_computed_tokens
        end = request.num_computed_tokens = start + count
        # Blocks are cached before they are computed, so requests of one step share them.
        if (num_full := end // self.config.block_size) > request.num_cached_blocks:
            self.pool.cache(request, num_full)
        sampling = request.sampling if end == request.num_tokens else None
        tokens = request.tokens(start, end)
        return Chunk(request.id, start, tokens, request.block_ids, sampling, len(request.output))

    def _max_repeats(self) -> int:
        """The steps, this one included, before any request fills a block or might end."""
        size = self.config.block_size
        repeats = size
        for request in self._running.values():
            end = request.num_computed_tokens
            if end < request.num_tokens or not request.output or request.stop_token_ids:
                return 1
            repeats = min(repeats, -end % size, request.max_tokens - len(request.output))
        return max(repeats, 1) if self._running else 1

    def _wait_in_front(self, request: Request) -> None:
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)
