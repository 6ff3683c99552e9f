"""The checks of a gateway, from what its admin port says."""

from collections.abc import Iterator

from kvevents.cli.admin import GatewayRank, GatewayStatus
from kvevents.cli.diagnosis.findings import Finding, Level, fail, ok
from kvevents.cli.diagnosis.wiring import ENABLE_EVENTS, Wiring
from kvevents.cli.inputs import rank_name
from kvevents.keys import ClientKeys
from kvevents.streams import State


def examine_gateway(url: str, status: GatewayStatus, keys: ClientKeys | None) -> Iterator[Finding]:
    if not status.ranks:
        yield fail("no-engines", url, "the gateway knows no rank", "check its --engine options")
    down = {engine.url for engine in status.engines if engine.state in ("starting", "ejected")}
    for engine in status.engines:
        if engine.url in down:
            cause = f"the gateway sends it nothing: {engine.reason or engine.state}"
            yield fail("engine-down", engine.url, cause, "start it, or take it off the gateway")
    ranks = [rank for rank in status.ranks if rank.engine not in down]
    wiring = Wiring([rank.source(keys) for rank in ranks if rank.events])
    for rank in ranks:
        yield _state(rank)
        for finding in wiring.findings(rank.source(keys)) if rank.events else ():
            # A socket that the gateway reads may well be closed to us.
            if finding.level == "warn" or rank.state == State.UNREACHABLE:
                yield finding
    for diagnosis in status.diagnoses:
        level: Level = "fail" if diagnosis.is_fault else "note"
        yield Finding(level, diagnosis.code.replace("_", "-"), url, diagnosis.message)


def _state(rank: GatewayRank) -> Finding:
    name, ask_engine = rank_name(rank.engine, rank.rank), "run `kvevents doctor` on the engine"
    if rank.events is None:
        cause = "the engine names no event sockets, so the gateway can only guess what is cached"
        fix = f"if it publishes, write --engine URL,events=PORT,replay=PORT; else {ENABLE_EVENTS}"
        return fail("events-off", name, cause, fix)
    if rank.state == State.LIVE and not rank.reason:
        return ok("live", name, "the gateway's view is live and complete")
    if rank.state == State.CATCHING_UP:
        return Finding("note", "catching-up", name, f"catching up: {rank.reason}")
    return fail(f"rank-{rank.state}", name, f"{rank.state}: {rank.reason}", ask_engine)
