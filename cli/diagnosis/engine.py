"""The checks of an engine that is known by its URL."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from kvevents.cli.diagnosis.findings import Finding, fail, ok
from kvevents.cli.diagnosis.ranks import examine_ranks
from kvevents.cli.diagnosis.wiring import ENABLE_EVENTS, ENABLE_REPLAY
from kvevents.cli.inputs import Inputs
from kvevents.cli.terminal import counted
from kvevents.discovery import discover
from kvevents.sources import Source
from kvevents.web import Answer, base_url, fetch

_WILDCARD = re.compile(rb'"(?:endpoint"\s*:\s*"tcp://|endpoint_host"\s*:\s*")(?:\*|\[::\])')
_RANK_LABEL = re.compile(rb'^(?:vllm|sglang):\w+\{.*?\b(?:engine|dp_rank)="(\d{1,4})"', re.M)
_BLOCK_SIZE_LABEL = re.compile(rb'^vllm:cache_config_info\{(?:.*,)?block_size="(\d{1,9})"', re.M)


class _SglangEvents(msgspec.Struct):
    block_size: int | None = None


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangEvents | None = None


class Engine:
    """What an engine's HTTP server says of itself. Raises `KVEventsError` if it says nothing."""

    def __init__(self, url: str, inputs: Inputs) -> None:
        self.url, self.inputs = url, inputs
        self.sources = discover(url, keys=inputs.keys, api_key=inputs.api_key)
        self._metrics = self.request("/metrics").body
        self._page = self.request("/kv_event_sources")
        if self._page.status != 200:
            self._page = self.request("/server_info")

    def request(self, path: str, post: object = None, rank: int | None = None) -> Answer:
        url = base_url(self.url) + path
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        timeout_s = 3 if post is None else 120
        return fetch(url, self.inputs.api_key, timeout_s, post=post, headers=headers)

    @property
    def block_size(self) -> int | None:
        if label := _BLOCK_SIZE_LABEL.search(self._metrics):
            return int(label[1])
        info: _SglangInfo | None = self._page.json(_SglangInfo)
        return info.kv_events.block_size if info and info.kv_events else None

    def examine(self, wait_s: float) -> Iterator[Finding]:
        if not self.sources:
            yield self._no_events()
            return
        yield ok(
            "discovery", self.url, f"names the sockets of {counted(len(self.sources), 'rank')}"
        )
        yield from self._layout()
        if any(source.replay is None for source in self.sources):
            cause = "replay is switched off, so a late or interrupted consumer cannot catch up"
            yield fail("replay-off", self.url, cause, ENABLE_REPLAY)
        topic = self.inputs.topic
        if topic and not self.sources[0].topic.startswith(topic):
            cause = f"the topic filter {topic!r} drops everything: it is {self.sources[0].topic!r}"
            yield fail(
                "topic-mismatch", self.url, cause, "filter on the start of that, or on nothing"
            )
        sources = [replace(source, topic="") for source in self.sources if source.events]
        yield from examine_ranks(sources, "", wait_s, bool(_WILDCARD.search(self._page.body)))

    def _no_events(self) -> Finding:
        if self._page.status == 200:
            return fail("events-off", self.url, "events are switched off", ENABLE_EVENTS)
        cause = "it names no event sockets: events are switched off, or it is an older vLLM"
        fix = f"if it publishes, give its tcp:// endpoint; else {ENABLE_EVENTS}"
        return fail("events-off", self.url, cause, fix)

    def _layout(self) -> Iterator[Finding]:
        named = {source.rank for source in self.sources}
        running = set(map(int, _RANK_LABEL.findall(self._metrics)))
        if missing := sorted((running | set(range(self.inputs.dp_size or 0))) - named):
            cause = f"rank {', '.join(map(str, missing))} is missing: no sockets are named for it"
            yield fail(
                "missing-rank", self.url, cause, "see why that rank's publisher did not start"
            )
        if shared := _shared_addresses(self.sources):
            cause = "the port ranges overlap: two sockets claim this address"
            fix = "put replay_endpoint 1000 ports above endpoint"
            yield fail("ranges-overlap", shared[0], cause, fix)


def _shared_addresses(sources: list[Source]) -> list[str]:
    uses = Counter(e for source in sources for e in (source.events, source.replay) if e)
    return [endpoint for endpoint, num_uses in uses.items() if num_uses > 1]
