"""The account of cached tokens: the best on offer, those predicted and those delivered."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from kvevents.router import Placement
from kvevents.router.gateway.bodies import Usage
from kvevents.router.gateway.diagnosis import Diagnosis, Outcome, diagnose

logger = logging.getLogger(__name__)

LATENCY_BOUNDS_S = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
_NUM_RECENT = 200


@dataclass(slots=True)
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    best_tokens: int = 0
    predicted_tokens: int = 0
    checked_tokens: int = 0  # predicted, for only the requests that reported what was delivered
    delivered_tokens: int = 0


class Ledger:
    def __init__(self) -> None:
        self.totals: defaultdict[tuple[str, int], Totals] = defaultdict(Totals)
        self.fallbacks: Counter[str] = Counter()  # besides those that tokenizers count
        self.answers: Counter[int] = Counter()  # by status
        self.num_retries = 0
        self.latency_counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self.latency_sum_s = 0.0
        self._recent: deque[Outcome] = deque(maxlen=_NUM_RECENT)
        self._told: set[str] = set()

    def note_latency(self, added_s: float) -> None:
        self.latency_counts[bisect_left(LATENCY_BOUNDS_S, added_s)] += 1
        self.latency_sum_s += added_s

    def note_answer(self, placement: Placement, usage: Usage | None) -> None:
        """Account for a request that was placed by its tokens, and correct the router's view."""
        num_tokens, best = placement.num_tokens, placement.best_cached_tokens
        predicted = placement.cached_tokens
        totals = self.totals[placement.engine, placement.rank]
        totals.requests += 1
        totals.prompt_tokens += num_tokens
        totals.best_tokens += best
        totals.predicted_tokens += predicted
        counted, delivered = usage or (None, None)
        if delivered is not None:
            totals.checked_tokens += predicted
            totals.delivered_tokens += delivered
            if counted == num_tokens:  # Otherwise our tokens are wrong, not the view.
                placement.delivered(delivered)
        self._recent.append(
            Outcome(placement.engine, num_tokens, best, predicted, counted, delivered)
        )

    def diagnoses(self) -> list[Diagnosis]:
        """What recent requests show. Each kind of fault is logged the first time it is seen."""
        found = diagnose(self._recent)
        for diagnosis in found:
            if diagnosis.is_fault and diagnosis.code not in self._told:
                self._told.add(diagnosis.code)
                logger.warning("%s: %s", diagnosis.code, diagnosis.message)
        return found

    def keep_only(self, engines: set[str]) -> None:
        """Pods come and go, and their totals must not pile up."""
        for key in [key for key in self.totals if key[0] not in engines]:
            del self.totals[key]
