"""A whole fleet on a virtual clock: the schedulers, index, policy and queue that also serve."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvevents.cli.simulation.results import Outcome
from kvevents.cli.simulation.trace import Trace, Turn
from kvevents.engine.request import Request
from kvevents.engine.runner.simulated import StepTimes
from kvevents.engine.scheduler import SchedulerConfig
from kvevents.engine.virtual import VirtualRank
from kvevents.events import Event
from kvevents.router.booking import Booking
from kvevents.router.errors import OverloadedError
from kvevents.router.fleet import Fleet
from kvevents.router.index.prompt import Prompt
from kvevents.router.placer import Placer
from kvevents.router.policy import Policy


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    num_ranks: int = 8
    cache_tokens: int = 460_800  # of each rank
    max_num_batched_tokens: int = 8192
    times: StepTimes = StepTimes()
    event_delay_s: float = 0.005
    hop_s: float = 0.002  # between router and engine, each way
    is_streamed: bool = True  # else the router never sees a first token
    reports_capacity: bool = True  # else the router learns it from evictions


class _Flight:
    """One request. The router gets only its `booking`, which knows nothing of the output."""

    __slots__ = ("booking", "later_turns", "outcome", "tokens")

    def __init__(
        self, outcome: Outcome, tokens: NDArray[np.int32], booking: Booking, later: deque[Turn]
    ) -> None:
        self.outcome, self.tokens, self.booking, self.later_turns = outcome, tokens, booking, later


class Simulation:
    def __init__(self, trace: Trace, setup: Setup, policy: Policy) -> None:
        self._trace, self._setup = trace, setup
        num_blocks = setup.cache_tokens // trace.block_size
        config = SchedulerConfig(
            num_blocks=num_blocks + 1,
            block_size=trace.block_size,
            max_num_batched_tokens=setup.max_num_batched_tokens,
        )
        self._engines = [VirtualRank(config, setup.times) for _ in range(setup.num_ranks)]
        self._fleet = Fleet()
        self._ranks = [self._fleet.add_rank("simulated", i) for i in range(setup.num_ranks)]
        for rank in self._ranks if setup.reports_capacity else ():
            rank.books.capacity_tokens = num_blocks * trace.block_size
        self.placer = Placer(self._fleet, policy)
        self._now = 0.0
        self._agenda: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()
        self._events: deque[tuple[float, int, list[Event]]] = deque()  # on their way to the router
        self._flights: dict[str, _Flight] = {}  # at an engine
        self._outcomes: list[Outcome] = []

    def run(self, on_arrival: Callable[[], None] = lambda: None) -> list[Outcome]:
        """What became of each request, in the order of arrival."""
        self._on_arrival = on_arrival
        for session in self._trace.sessions:
            self._at(session.start_s, self._arrive, deque(session.turns))
        agenda, queue, events = self._agenda, self.placer.queue, self._events
        while agenda or queue.size:
            if not agenda or queue.due_at < agenda[0][0]:
                self._at(queue.due_at, queue.dispatch, queue.due_at)
            self._now, _, action, argument = heappop(agenda)
            while events and events[0][0] <= self._now:
                _, number, batch = events.popleft()
                self._ranks[number].view.apply_events(batch)
            action(argument)
        return self._outcomes

    def _at(self, when_s: float, action: Callable[[Any], None], argument: Any) -> None:
        heappush(self._agenda, (when_s, next(self._order), action, argument))

    # At the router.

    def _arrive(self, turns: deque[Turn]) -> None:
        self._on_arrival()
        turn = turns.popleft()
        tokens = self._trace.tokens(turn)
        outcome = Outcome(turn.num_tokens, turn.num_output_tokens, self._now)
        self._outcomes.append(outcome)
        flight = _Flight(outcome, tokens, Booking(Prompt(self._fleet.seed, tokens)), turns)
        try:
            if self.placer.submit(flight.booking, self._now):
                self._send(flight, flight.booking)
            else:
                flight.booking.wake = partial(self._send, flight)
        except OverloadedError:
            self._go_on(flight)

    def _send(self, flight: _Flight, booking: Booking) -> None:
        if booking.error is not None:
            raise booking.error
        flight.outcome.rank = booking.rank.rank
        self._at(self._now + self._setup.hop_s, self._admit, flight)

    def _first_token(self, flight: _Flight) -> None:
        self.placer.first_token(flight.booking, self._now)

    def _finish(self, flight: _Flight) -> None:
        self.placer.release(flight.booking, self._now)
        self._go_on(flight)

    def _go_on(self, flight: _Flight) -> None:
        if turns := flight.later_turns:
            self._at(self._now + turns[0].delay_s, self._arrive, turns)

    # At an engine.

    def _admit(self, flight: _Flight) -> None:
        name, number = str(flight.booking.ticket), flight.booking.rank.rank
        self._flights[name] = flight
        engine = self._engines[number]
        due_s = engine.due_s
        engine.add(Request(name, flight.tokens, flight.outcome.num_output_tokens), self._now)
        if engine.due_s != due_s:
            self._at(engine.due_s, self._step, number)

    def _step(self, number: int) -> None:
        engine, now = self._engines[number], self._now
        if engine.due_s != now:  # it was brought forward
            return
        outputs, events = engine.advance()
        if events:
            self._events.append((now + self._setup.event_delay_s, number, events))
        seen_s = now + self._setup.hop_s
        for output in outputs:
            flight = self._flights[output.request_id]
            if (outcome := flight.outcome).first_token_s is None:
                outcome.first_token_s, outcome.cached_tokens = seen_s, output.num_cached_tokens
                if self._setup.is_streamed:
                    self._at(seen_s, self._first_token, flight)
            if output.finish_reason:
                outcome.ended_s = seen_s
                self._at(seen_s, self._finish, self._flights.pop(output.request_id))
        if engine.due_s < math.inf:
            self._at(engine.due_s, self._step, number)
