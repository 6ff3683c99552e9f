"""A simulated rank on its caller's clock, for playing hours of traffic in seconds."""

import math

from kvevents.engine.request import Request, RequestOutput
from kvevents.engine.runner.simulated import Reciter, StepRun, StepTimes
from kvevents.engine.scheduler import Scheduler, SchedulerConfig
from kvevents.engine.step import StepPlan
from kvevents.events import Event


class VirtualRank:
    """Call `advance` whenever the clock reaches `due_s`, which `add` may bring forward.

    A run of decode steps in which nothing else happens passes in one call, with the same
    result and timing as one call a step.
    """

    def __init__(self, config: SchedulerConfig, times: StepTimes | None = None) -> None:
        self.scheduler = Scheduler(config)
        self.due_s = math.inf  # when the work under way ends
        self._times = times or StepTimes()
        self._reciter = Reciter()
        self._plan = StepPlan([])
        self._run = StepRun(0, 0)
        self._started_s = 0.0
        self._repeats = 1

    def add(self, request: Request, now_s: float) -> None:
        """`now_s` must not be past `due_s`. Raises RequestError if the request can never fit."""
        self.scheduler.add(request)
        if self.due_s == math.inf:
            self._begin(now_s)
        elif self._repeats > 1:
            reached = self._run.repeats_to_reach(now_s - self._started_s)
            self._end_after(min(reached, self._repeats))

    def advance(self, tokens_as_arrays: bool = True) -> tuple[list[RequestOutput], list[Event]]:
        """End the work under way, and begin the next. Returns what came out at the old `due_s`."""
        step = self._reciter.generate(self._plan, self._repeats)
        outputs = self.scheduler.update(self._plan, step)
        events = self.scheduler.take_events(tokens_as_arrays)
        if self.scheduler.has_requests:
            self._begin(self.due_s)
        else:
            self.due_s = math.inf
        return outputs, events

    def _begin(self, now_s: float) -> None:
        self._plan = self.scheduler.schedule()
        self._run = self._times.run_of(self._plan)
        self._started_s = now_s
        self._end_after(self._plan.max_repeats)

    def _end_after(self, repeats: int) -> None:
        self._repeats = repeats
        self.due_s = self._started_s + self._run.duration_s(repeats)
