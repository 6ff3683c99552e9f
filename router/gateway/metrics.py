"""The gateway's status as Prometheus metrics. They are built on a scrape: requests pay nothing."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, cast

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvevents.router.gateway.ledger import LATENCY_BOUNDS_S, Ledger

_RANK_COUNTERS = {
    "requests": ("requests", "Answered requests that were placed by their tokens."),
    "prompt_tokens": ("prompt_tokens", "Their prompt tokens."),
    "best_tokens": ("best_cached_tokens", "Cached tokens on the rank with the best match."),
    "predicted_tokens": ("predicted_cached_tokens", "Cached tokens expected on the chosen rank."),
    "checked_tokens": ("checked_cached_tokens", "The predicted ones whose answers had a count."),
    "delivered_tokens": ("delivered_cached_tokens", "Cached tokens by the engine's own count."),
}
_RANK_GAUGES = {
    "in_flight": "Requests that this gateway has on the rank.",
    "cached_blocks": "Blocks that the rank is known to hold.",
}


def render(status: dict[str, Any], ledger: Ledger) -> bytes:
    return generate_latest(_Scrape(status, ledger))


class _Scrape(Collector):
    def __init__(self, status: dict[str, Any], ledger: Ledger) -> None:
        self._status = status
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        yield from self._of_ranks()
        yield from self._of_gateway()

    def _of_ranks(self) -> Iterator[Metric]:
        ranks = {(rank["engine"], rank["rank"]): rank for rank in self._status["ranks"]}
        for field, (name, meaning) in _RANK_COUNTERS.items():
            values = {key: rank[field] for key, rank in ranks.items()}
            yield _counter(name, meaning, "engine rank", values)
        for field, meaning in _RANK_GAUGES.items():
            yield _gauge(field, meaning, "engine rank", {k: r[field] for k, r in ranks.items()})
        states = {(*key, rank["state"]): 1 for key, rank in ranks.items()}
        yield _gauge("stream_state", "The state of the event stream.", "engine rank state", states)
        counts = {
            (*key, kind): count
            for key, rank in ranks.items()
            for kind, count in rank["counters"].items()
        }
        yield _counter("stream", "What the event stream has seen.", "engine rank kind", counts)

    def _of_gateway(self) -> Iterator[Metric]:
        status, ledger = self._status, self._ledger
        states = {(engine["name"], engine["state"]): 1 for engine in status["engines"]}
        yield _gauge("engine_state", "The engine's state.", "engine state", states)
        codes = {diagnosis["code"]: 1 for diagnosis in status["diagnoses"]}
        yield _gauge("diagnosis", "What recent requests show.", "code", codes)
        yield _gauge("queued", "Requests waiting for a rank.", "", {(): status["queued"]})
        yield _counter("fallbacks", "Requests served the plain way.", "reason", status["fallbacks"])
        yield _counter("answers", "Answers to requests under /v1/.", "status", ledger.answers)
        yield _counter("retries", "Attempts after a first one.", "", {(): ledger.num_retries})
        bounds = [*map(str, LATENCY_BOUNDS_S), "+Inf"]
        yield HistogramMetricFamily(
            "kvevents_added_latency_seconds",
            "From a body's arrival to its sending: tokenizing, queueing and placing.",
            buckets=list(zip(bounds, accumulate(ledger.latency_counts), strict=True)),
            sum_value=ledger.latency_sum_s,
        )


def _family(kind: Any, name: str, meaning: str, labels: str, values: dict[Any, int]) -> Metric:
    family = kind(f"kvevents_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric([str(part) for part in (key if isinstance(key, tuple) else [key])], value)
    return cast(Metric, family)


_counter = partial(_family, CounterMetricFamily)
_gauge = partial(_family, GaugeMetricFamily)
