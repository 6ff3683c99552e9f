"""A runner that computes nothing: it recites a fixed reply, and knows how long a GPU would take."""

import math
import time
from collections.abc import Sequence

import msgspec

from kvevents.engine.runner.base import ModelRunner
from kvevents.engine.step import Shard, StepOutput, StepPlan

_SHORTEST_SLEEP_S = 0.002


class StepTimes(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults follow from the ratings of an H100 serving an 8B model. They are not fitted."""

    step_s: float = 6e-3
    token_s: float = 25e-6
    attention_pair_s: float = 1.05e-9  # for each query-key pair of a prefill
    decode_kv_token_s: float = 45e-9  # for each cached token that a decode reads

    def first_step_s(self, plan: StepPlan) -> float:
        num_tokens = num_pairs = num_kv_tokens = 0
        for chunk in plan.chunks:
            count = len(chunk.token_ids)
            num_tokens += count
            if count == 1:
                num_kv_tokens += chunk.start + 1
            else:
                num_pairs += count * (2 * chunk.start + count) // 2
        return (
            self.step_s
            + num_tokens * self.token_s
            + num_pairs * self.attention_pair_s
            + num_kv_tokens * self.decode_kv_token_s
        )

    def run_of(self, plan: StepPlan) -> "StepRun":
        return StepRun(self.first_step_s(plan), len(plan.chunks) * self.decode_kv_token_s)


class StepRun(msgspec.Struct, frozen=True, gc=False):
    """The timing of a repeated step. Each repeat reads one more token for every request."""

    first_s: float
    growth_s: float

    def duration_s(self, repeats: int) -> float:
        return repeats * (self.first_s + self.growth_s * (repeats - 1) / 2)

    def repeats_to_reach(self, elapsed_s: float) -> int:
        """The fewest repeats, at least one, that last this long."""
        if elapsed_s <= self.first_s:
            return 1
        linear = self.first_s - self.growth_s / 2
        root = math.sqrt(linear * linear + 2 * self.growth_s * elapsed_s)
        return math.ceil(2 * elapsed_s / (linear + root))


class Reciter:
    """Generates `reply` over and over. A sampled request starts where its seed says."""

    def __init__(self, reply: Sequence[int] = range(100, 200)) -> None:
        self._length = len(reply)
        self._tape = list(reply)

    def generate(self, plan: StepPlan, repeats: int = 1) -> StepOutput:
        while len(self._tape) < self._length + repeats:
            self._tape *= 2
        token_ids = {}
        for chunk in plan.chunks:
            if sampling := chunk.sampling:
                offset = sampling.seed if sampling.temperature else 0
                start = (offset + chunk.num_generated) % self._length
                token_ids[chunk.request_id] = self._tape[start : start + repeats]
        return StepOutput(token_ids)


class SimulatedRunner(ModelRunner):
    """Takes the time of each step on the real clock. Its blocks are empty, but do change hands."""

    fingerprint = b"simulated"
    cell_bytes = 1

    def __init__(self, reply: list[int], times: StepTimes, speedup: float, shard: Shard) -> None:
        self.shard = shard
        self._reciter = Reciter(reply)
        self._times = times
        self._speedup = speedup
        self._due_s = 0.0

    def compute(self, plan: StepPlan) -> dict[str, list[int]]:
        run = self._times.run_of(plan)
        repeats = min(plan.max_repeats, run.repeats_to_reach(_SHORTEST_SLEEP_S * self._speedup))
        now_s = time.monotonic()
        # Steps follow on without a gap, so that our own overhead does not add to the model's time.
        start_s = self._due_s if now_s - self._due_s < _SHORTEST_SLEEP_S else now_s
        self._due_s = start_s + run.duration_s(repeats) / self._speedup
        time.sleep(max(self._due_s - now_s, 0))
        return self._reciter.generate(plan, repeats).token_ids

    def read_blocks(self, block_ids: list[int], part: Shard) -> memoryview:
        return memoryview(bytes(len(block_ids) * len(part.cells)))

    def write_blocks(self, block_ids: list[int], part: Shard, data: memoryview) -> None:
        pass
