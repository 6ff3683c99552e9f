"""Goodput of the default policy beside the best-tuned baseline for each case. All is simulated.

    python -m benchmarks.policies                    # built-in workloads, about a minute
    python -m benchmarks.policies --traces FOLDER    # the public traces, about twenty minutes

FOLDER holds mooncake-conversation.jsonl, mooncake-synthetic.jsonl and agent.jsonl.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Row, print_rows
from kvevents.cli.simulation.fleet import Setup
from kvevents.cli.simulation.goodput import Objective, find_goodput
from kvevents.cli.simulation.results import Summary
from kvevents.cli.simulation.study import Study
from kvevents.cli.simulation.trace import Trace, read_trace
from kvevents.cli.simulation.workloads import WORKLOADS, Author

SMALL, LARGE = 460_800, 1_843_200


def dynamo(scale: int, credit: int, threshold: float | None = None, request_tokens: int = 0) -> str:
    spec = f"dynamo:prefill_load_scale={scale},overlap_score_credit={credit}"
    spec += f",request_tokens={request_tokens}" if request_tokens else ""
    return spec + ("" if threshold is None else f",queue_threshold={threshold},queue_policy=wspt")


# For each kind of traffic, the settings that came out best in a search of about ninety.
CHAT_PEERS = [
    "llm-d-weighted:memory_weight=1,queue_weight=1",
    "llm-d:affinity_threshold=0.2",
    "llm-d-weighted:queue_weight=1",
    "llm-d:affinity_threshold=0.2,max_ttft_penalty_s=60",
    dynamo(16, 16, 0.5),
]
DOCUMENT_PEERS = [
    dynamo(16, 16, 0.5),
    "llm-d:affinity_threshold=0.2",
    dynamo(16, 64, 0.5),
    dynamo(16, 64, 0, request_tokens=8000),
    "llm-d:max_ttft_penalty_s=60",
    "llm-d-weighted",
    "lmetric",
]
AGENT_PEERS = [
    dynamo(64, 2, 0.5),
    dynamo(64, 2, 0),
    dynamo(16, 2, 0),
    dynamo(4, 2),
    dynamo(4, 2, 0.5),
]
PATIENT = Objective(ttft_p90_s=5, ttft_p99_s=20)  # one cold prompt of an agent takes 5 s


class Case(NamedTuple):
    trace: str
    num_ranks: int
    cache_tokens: int
    rate: float  # where the search starts
    peers: list[str]
    objective: Objective = Objective()
    num_copies: int = 1  # more, where the trace alone cannot saturate the fleet


PUBLIC = [
    Case("mooncake-conversation", 8, SMALL, 10.9, CHAT_PEERS),
    Case("mooncake-conversation", 8, LARGE, 12.8, CHAT_PEERS),
    Case("mooncake-conversation", 16, SMALL, 24, CHAT_PEERS),
    Case("mooncake-conversation", 16, LARGE, 27, CHAT_PEERS),
    Case("mooncake-synthetic", 8, SMALL, 12.7, DOCUMENT_PEERS),
    Case("mooncake-synthetic", 8, LARGE, 19.5, DOCUMENT_PEERS),
    Case("mooncake-synthetic", 16, SMALL, 33, DOCUMENT_PEERS),
    Case("mooncake-synthetic", 16, LARGE, 45, DOCUMENT_PEERS),
    Case("agent", 8, SMALL, 1.4, AGENT_PEERS, PATIENT),
    Case("agent", 8, LARGE, 3.8, AGENT_PEERS, PATIENT, num_copies=2),
    Case("agent", 16, SMALL, 4.2, AGENT_PEERS, PATIENT),
    Case("agent", 16, LARGE, 8.7, AGENT_PEERS, PATIENT, num_copies=3),
]
BUILT_IN = [
    Case("chat", 8, SMALL, 130, [dynamo(64, 2, 0), dynamo(16, 2, 0)]),
    Case("agents", 8, SMALL, 36, ["llm-d-weighted:memory_weight=3,queue_weight=1"]),
    Case("documents", 8, SMALL, 33, [dynamo(64, 64, 0, request_tokens=8000), "llm-d-weighted"]),
    Case("unique", 8, SMALL, 45, ["lmetric", "llm-d"]),
]


def load(name: str, traces: Path | None) -> Trace:
    if traces is None:
        return WORKLOADS[name](Author(seed=0))
    with open(traces / f"{name}.jsonl", "rb") as lines:
        return read_trace(lines, block_size=512)


def compare(case: Case, traces: Path | None) -> Iterator[Row]:
    trace = load(case.trace, traces).repeated(case.num_copies)
    study = Study(trace, Setup(num_ranks=case.num_ranks, cache_tokens=case.cache_tokens))

    def goodput(policy: str, rate: float) -> Summary:
        found, is_limit = find_goodput(partial(study.run, policy), case.objective, rate)
        assert found and is_limit
        return found

    ours = goodput("default", case.rate)
    best = goodput(case.peers[0], ours.rate / 1.02)
    for peer in case.peers[1:]:
        # One run shows that most settings cannot pass the best so far.
        if case.objective.strain(study.run(peer, 1.01 * best.rate)) <= 1:
            best = goodput(peer, 1.01 * best.rate)
    alike = study.run("default", best.rate)
    name = f"{case.trace}, {case.num_ranks} x {case.cache_tokens:,}"
    print(f"{name}: the best baseline is {best.policy}", file=sys.stderr)
    yield Row(f"{name}: goodput", "req/s", ours.rate, best.rate, "tuned", 0.98, True)
    yield Row("  at the peer's goodput: mean TTFT", "s", alike.ttft_mean_s, best.ttft_mean_s)
    yield Row("  p99 TTFT", "s", alike.ttft_p99_s, best.ttft_p99_s)
    yield Row("  TPOT", "ms", 1000 * alike.tpot_mean_s, 1000 * best.tpot_mean_s)


def measure(peers: Path | None) -> list[Row]:
    """The baselines are our own reimplementations, so no peer needs to be installed."""
    return [row for case in BUILT_IN for row in compare(case, None)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--traces", type=Path, metavar="FOLDER")
    parser.add_argument("--peers", type=Path, help=argparse.SUPPRESS)
    traces = parser.parse_args().traces
    for case in PUBLIC if traces else BUILT_IN:
        print_rows(list(compare(case, traces)))
