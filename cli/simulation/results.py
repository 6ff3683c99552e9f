"""What became of the requests, and the figures that sum it up."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import accumulate

import msgspec
import numpy as np

from kvevents.cli.simulation.trace import Trace
from kvevents.engine.runner.simulated import StepTimes

WARM_UP = 0.1  # the share of requests that fill the caches, and are left out of the figures


class Outcome(msgspec.Struct, gc=False):
    num_tokens: int
    num_output_tokens: int
    arrived_s: float
    rank: int = 0
    cached_tokens: int = 0
    first_token_s: float | None = None  # stays None if the request is refused
    ended_s: float = 0.0


class Summary(msgspec.Struct, kw_only=True):
    """Latencies are of the requests that were served."""

    policy: str
    hit_rate: float
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    ttft_max_s: float
    tpot_mean_s: float  # over all output tokens
    imbalance: float  # the busiest rank's requests over the mean
    refused: int
    ranks: int
    rate: float | None = None


def summarize(
    policy: str, outcomes: Sequence[Outcome], num_ranks: int, warm_up: float = WARM_UP
) -> Summary:
    served = [outcome for outcome in outcomes if outcome.first_token_s is not None]
    refused = len(outcomes) - len(served)
    served = served[int(warm_up * len(served)) :]
    first_tokens = np.array([outcome.first_token_s for outcome in served])
    ttft = first_tokens - [outcome.arrived_s for outcome in served]
    decode_s = np.sum([outcome.ended_s for outcome in served] - first_tokens)
    p50, p90, p99, longest = np.percentile(ttft, [50, 90, 99, 100]).tolist()
    return Summary(
        policy=policy,
        hit_rate=sum(o.cached_tokens for o in served) / sum(o.num_tokens for o in served),
        ttft_mean_s=float(ttft.mean()),
        ttft_p50_s=p50,
        ttft_p90_s=p90,
        ttft_p99_s=p99,
        ttft_max_s=longest,
        tpot_mean_s=float(decode_s) / max(1, sum(o.num_output_tokens - 1 for o in served)),
        imbalance=max(Counter(o.rank for o in served).values()) * num_ranks / len(served),
        refused=refused,
        ranks=num_ranks,
    )


def pooled_cache(trace: Trace, num_tokens: int, times: StepTimes) -> Summary:
    """The mark to aim for: all ranks' memory as one LRU cache, and no request ever waiting."""
    arrivals = [
        arrival
        for start_s, turns in trace.sessions
        for arrival in zip(
            accumulate((turn.delay_s for turn in turns[1:]), initial=start_s), turns, strict=True
        )
    ]
    cache: OrderedDict[int, None] = OrderedDict()
    size, outcomes = trace.block_size, []
    for _, turn in sorted(arrivals, key=lambda arrival: arrival[0]):
        cached = 0
        while cached + size < turn.num_tokens and turn.block_ids[cached // size] in cache:
            cached += size
        for block_id in reversed(turn.block_ids[: turn.num_tokens // size]):
            cache[block_id] = None
            cache.move_to_end(block_id)
        while len(cache) * size > num_tokens:
            cache.popitem(last=False)
        token_s = times.token_s + times.attention_pair_s * (cached + turn.num_tokens) / 2
        ttft_s = times.step_s + (turn.num_tokens - cached) * token_s
        outcomes.append(Outcome(turn.num_tokens, 1, 0, 0, cached, ttft_s, ttft_s))
    return summarize("pooled LRU", outcomes, 1)
