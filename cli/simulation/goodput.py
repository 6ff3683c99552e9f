"""The highest rate, and the fewest ranks, at which a policy keeps to a latency objective."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import count

import msgspec

from kvevents.cli.simulation.results import Summary

_PRECISION = 1.01
_REACH = 32  # how far from where it starts a search may go


class Objective(msgspec.Struct, frozen=True, kw_only=True):
    ttft_p90_s: float = 2.0
    ttft_p99_s: float = 10.0
    tpot_mean_s: float = 0.05

    def strain(self, summary: Summary) -> float:
        """The worst ratio of a figure to its limit. Up to 1, the objective is met."""
        worst = max(getattr(summary, name) / getattr(self, name) for name in self.__struct_fields__)
        return float(max(worst, 2) if summary.refused else worst)


def find_goodput(
    run: Callable[[float], Summary], objective: Objective, rate: float
) -> tuple[Summary | None, bool]:
    """The run at the highest rate that passed, and whether one at most 1% higher failed."""
    lowest, highest = rate / _REACH, rate * _REACH
    best, passed, failed = None, None, None  # the last two as (rate, strain)
    for attempt in count():
        summary = run(rate)
        if (strain := max(objective.strain(summary), 1e-3)) <= 1:
            best, passed = summary, (rate, strain)
        else:
            failed = rate, strain
        if passed and failed:
            if failed[0] <= passed[0] * _PRECISION * 1.001:
                break
            # Strain is near a power of the rate. Keep off the ends, in case it is not.
            share = min(0.8, max(0.2, math.log(passed[1]) / math.log(passed[1] / failed[1])))
            rate = passed[0] * (failed[0] / passed[0]) ** share
            rate = max(min(rate, failed[0] / _PRECISION), passed[0] * _PRECISION)
        else:
            step = min(2, max(max(strain, 1 / strain) ** (1 / 5), _PRECISION ** (1 + attempt**2)))
            rate = rate * step if passed else rate / step
            if not lowest <= rate <= highest:
                break
    return best, bool(passed and failed)


def find_fewest_ranks(
    run: Callable[[int], Summary], objective: Objective, num_ranks: int
) -> Summary | None:
    """The run on the smallest fleet that passed, one rank fewer having failed."""
    too_few, most = 0, num_ranks * _REACH
    while objective.strain(run(num_ranks)) > 1:
        too_few, num_ranks = num_ranks, 2 * num_ranks
        if num_ranks > most:
            return None
    sizes = range(too_few + 1, num_ranks)
    return run(sizes.start + bisect_left(sizes, True, key=lambda n: objective.strain(run(n)) <= 1))
