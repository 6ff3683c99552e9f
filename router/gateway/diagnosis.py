"""Why the hit rate is what it is, from the outcomes of recent requests."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MIN_REQUESTS = 20  # before anything is said about the workload
_MIN_SURPRISES = 3  # one is a race with an eviction
_MIN_SHARE = 0.8  # of what was expected; less than this needs explaining
_COLD_SHARE = 0.05


class Outcome(NamedTuple):
    engine: str
    prompt_tokens: int
    best_tokens: int
    predicted_tokens: int
    counted_tokens: int | None  # the prompt's length by the engine's count
    delivered_tokens: int | None


class Diagnosis(NamedTuple):
    code: str
    is_fault: bool
    message: str


def diagnose(outcomes: Sequence[Outcome]) -> list[Diagnosis]:
    miscounted = [o for o in outcomes if o.counted_tokens not in (None, o.prompt_tokens)]
    if len(miscounted) >= _MIN_SURPRISES:
        last = miscounted[-1]
        message = (
            f"{last.engine} counted {last.counted_tokens} tokens in a prompt where the gateway "
            f"counted {last.prompt_tokens}; give --tokenizer the engine's tokenizer and template"
        )
        return [Diagnosis("wrong_tokens", True, message)]
    by_engine = defaultdict(list)
    for outcome in outcomes:
        if outcome.delivered_tokens is not None:
            by_engine[outcome.engine].append((outcome.predicted_tokens, outcome.delivered_tokens))
    faults = [fault for item in by_engine.items() for fault in _view_faults(*item)]
    return faults or list(_workload_findings(outcomes))


def _view_faults(engine: str, pairs: list[tuple[int, int]]) -> Iterator[Diagnosis]:
    predicted, delivered = map(sum, zip(*pairs, strict=True))
    figures = f"{engine} delivered {delivered} cached tokens where {predicted} were predicted"
    if delivered < _MIN_SHARE * predicted and sum(d < p for p, d in pairs) >= _MIN_SURPRISES:
        cause = (
            "its evictions or resets are not reaching the gateway, or its cache is too small to "
            "keep a prefix until the request runs"
        )
        yield Diagnosis("stale_view", True, f"{figures}; {cause}")
    elif (
        len(pairs) >= _MIN_REQUESTS
        and predicted < _MIN_SHARE * delivered
        and sum(d > p for p, d in pairs) >= len(pairs) / 2
    ):
        cause = f"its events are missing or incomplete; run `kvevents doctor {engine}`"
        yield Diagnosis("blind_view", True, f"{figures}; {cause}")


def _workload_findings(outcomes: Sequence[Outcome]) -> Iterator[Diagnosis]:
    if len(outcomes) < _MIN_REQUESTS:
        return
    prompt = sum(outcome.prompt_tokens for outcome in outcomes)
    best = sum(outcome.best_tokens for outcome in outcomes)
    predicted = sum(outcome.predicted_tokens for outcome in outcomes)
    if best < _COLD_SHARE * prompt:
        message = (
            f"only {best / prompt:.0%} of prompt tokens were cached anywhere; prompts share "
            "little, are shorter than a block, or come back after they were evicted"
        )
        yield Diagnosis("cold_workload", False, message)
    elif predicted < _MIN_SHARE * best:
        message = (
            f"requests went to ranks with {predicted / best:.0%} of the best match; the ranks "
            "that held more were too busy, or the policy ignores the cache"
        )
        yield Diagnosis("load_spill", False, message)
