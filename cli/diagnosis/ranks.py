"""The checks of each rank: its wiring, what it publishes, and what its replay holds."""

import time
from collections.abc import Iterator

from kvevents.cli.diagnosis.findings import Finding, fail, ok
from kvevents.cli.diagnosis.wiring import Wiring
from kvevents.cli.sampling import Sample, sample_live, sample_replay
from kvevents.sources import Source
from kvevents.streams import State

REPLAY_TIMEOUT_S = 10
_USE_RELAY = "run `kvevents relay` beside the engine from its start, and read from that"


def examine_ranks(
    sources: list[Source], topic: str, wait_s: float, advertised_wildcards: bool = False
) -> Iterator[Finding]:
    wiring = Wiring(sources, advertised_wildcards)
    heard = sample_live(filter(wiring.has_live, sources), wait_s)
    deadline = time.monotonic() + REPLAY_TIMEOUT_S
    replayed = sample_replay(
        filter(wiring.has_replay, sources), keep_going=lambda: time.monotonic() < deadline
    )
    lives = {(sample.source.engine, sample.source.rank): sample for sample in heard}
    replays = {(sample.source.engine, sample.source.rank): sample for sample in replayed}
    for source in sources:
        live = lives.get((source.engine, source.rank))
        replay = replays.get((source.engine, source.rank))
        yield from wiring.findings(source)
        if live is not None:
            yield _live(live, wait_s)
        if replay is not None and (replay.has_answered or live is None or live.status.connected):
            yield from _replay(replay, live)
        yield from _contents(source, live, replay, topic)


def _live(live: Sample, wait_s: float) -> Finding:
    endpoint = str(live.source.events)
    if live.fingerprints or live.status.counters.garbage:
        return ok("live", endpoint, "connected, and messages are arriving")
    if live.status.connected:
        cause = f"connected and idle: no batch in {wait_s:g} s, as when no request is running"
        return ok("idle", endpoint, cause)
    if live.source.bind:
        fix = 'set the engine\'s "endpoint" to this address, with no "*"; or drop --bind'
        return fail("nobody-connects", endpoint, "no engine has connected", fix)
    if live.source.keys is not None:
        cause = "the handshake failed: the key is refused, or this is the replay port"
        fix = "use the publisher's server.key, and restart it with this client's .key in its folder"
        return fail("key-refused", endpoint, cause, fix)
    return fail("unsteady", endpoint, "the connection did not hold", "see if the engine restarts")


def _replay(replay: Sample, live: Sample | None) -> Iterator[Finding]:
    endpoint, counters = str(replay.source.replay), replay.status.counters
    if not replay.has_answered:
        fix = "check that the port is the engine's replay_endpoint and that it is not stuck"
        yield fail("replay-silent", endpoint, "replay does not answer", fix)
        return
    findings = []
    if counters.replay_holes or counters.replay_timeouts:
        cause = "replay drops batches or its end marker, as vLLM's does beyond 1,000 queued replies"
        fix = f"kvevents asks again by itself; for other consumers, {_USE_RELAY}"
        findings.append(fail("replay-drops", endpoint, cause, fix))
    if replay.status.state is State.PARTIAL and replay.seqs.start and not replay.starts_empty:
        cause = "history has expired, so a consumer that joins now misses older blocks"
        subject = f"{endpoint} from batch {replay.seqs.start}"
        findings.append(
            fail("history-expired", subject, cause, f"raise buffer_steps, or {_USE_RELAY}")
        )
    if live is not None and replay.has_ended and not replay.holds(live):
        cause = "replay does not hold the live batches: it is another publisher's"
        fix = "give the replay endpoint of the same engine and rank"
        findings.append(fail("replay-mismatch", endpoint, cause, fix))
    if not replay.has_ended:
        cause = f"replay had not ended after {REPLAY_TIMEOUT_S} s; what came was in order"
        yield from findings or [Finding("note", "replay-slow", endpoint, cause)]
    elif not replay.fingerprints:
        yield from findings or [ok("replay", endpoint, "replay answers, and holds no batch yet")]
    else:
        yield from findings or [ok("replay", endpoint, "replay can rebuild the whole cache")]


def _contents(
    source: Source, live: Sample | None, replay: Sample | None, topic: str
) -> Iterator[Finding]:
    samples, endpoint = [s for s in (replay, live) if s is not None], str(source.events)
    if any(sample.num_unreadable or sample.status.counters.garbage for sample in samples):
        cause = "unknown dialect: some messages or events are in no form that vLLM or SGLang sends"
        fix = "check that this port carries KV events; if the engine is newer, upgrade kvevents"
        yield fail("unknown-dialect", endpoint, cause, fix)
    elif dialect := next((sample.dialect for sample in samples if sample.dialect), None):
        yield ok("dialect", endpoint, dialect)
    tags = set[int]().union(*(sample.rank_tags for sample in samples)) - {source.rank}
    if tags and not source.bind:
        cause = f"wrong rank tag: this should be rank {source.rank}, but says rank {min(tags)}"
        fix = "give rank 0's port and --dp-size; on the engine, give each publisher its own rank"
        yield fail("wrong-rank", endpoint, cause, fix)
    with_topics = [s for s in samples if s is live or s.status.replay_has_topic]
    topics = set[str]().union(*(sample.topics for sample in with_topics))
    if topics and not any(seen.startswith(topic) for seen in topics):
        cause = f"the topic filter {topic!r} drops everything: the topic is {min(topics)!r}"
        yield fail("topic-mismatch", endpoint, cause, "filter on the start of that, or on nothing")
    elif topic and samples and not topics:
        cause = "the topic filter is unchecked, as no message has shown its topic"
        yield Finding(
            "note", "topic-unchecked", endpoint, cause, "send a request, or give --replay"
        )
