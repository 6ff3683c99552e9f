"""The highest rate at which a policy keeps to a latency objective."""

import math
from collections.abc import Callable

import msgspec

from kvevents.cli.simulation.results import Summary

_PRECISION = 1.01
_REACH = 64  # how far from the first rate the search may go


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
) -> Summary | None:
    """The run at the highest rate that passed, with one at most 1% higher that failed.

    None if even a small part of the first `rate` fails. If many times as much passes, that run.
    """
    lowest, highest = rate / _REACH, rate * _REACH
    best, passed, failed = None, None, None  # the last two as (rate, strain)
    for attempt in range(40):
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
            step = min(2, max(math.exp(abs(math.log(strain)) / 3), _PRECISION ** (1 + attempt**2)))
            rate = rate * step if passed else rate / step
            if not lowest <= rate <= highest:
                break
    return best
