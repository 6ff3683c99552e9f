"""`kvevents doctor`."""

import json
import sys
from collections.abc import Iterator
from textwrap import wrap

import click
import msgspec

from kvevents.cli.admin import ClientPortError, gateway_status
from kvevents.cli.diagnosis.engine import Engine
from kvevents.cli.diagnosis.findings import Finding, fail
from kvevents.cli.diagnosis.gateway import examine_gateway
from kvevents.cli.diagnosis.ranks import examine_ranks
from kvevents.cli.inputs import Inputs, Number, is_url, takes_inputs
from kvevents.cli.terminal import console, counted, printable
from kvevents.discovery import DiscoveryError
from kvevents.endpoints import EndpointError, check_ranges, is_wildcard, offset_endpoint, split_tcp
from kvevents.errors import KVEventsError
from kvevents.sources import Source
from kvevents.web import UnreachableError

_INDENT = " " * 6
_STYLES = {"ok": "green", "note": "blue", "warn": "bold yellow", "fail": "bold red"}


@click.command()
@takes_inputs(many=False, files=False)
@click.option(
    "--wait",
    "wait_s",
    type=Number(0.1, 3600),
    metavar="S",
    default=1.5,
    help="Seconds to listen for live batches.  [default: 1.5]",
)
@click.option("--probe", is_flag=True, help="Also send one prompt twice, and follow it to a hit.")
@click.option("--tokenizer", metavar="NAME", help="For --probe: the one that your router uses.")
@click.option(
    "--block-size", type=click.IntRange(1), metavar="N", help="For --probe: your router's setting."
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(
    inputs: Inputs,
    wait_s: float,
    probe: bool,
    tokenizer: str | None,
    block_size: int | None,
    as_json: bool,
) -> None:
    """Find out why events or cache hits are missing. Exits with 1 if a check fails.

    SOURCE is a ZeroMQ endpoint, an engine's URL, or a gateway's admin URL. Only --probe sends the
    engine any work.

    \b
    Examples:
      kvevents doctor http://gpu-1:8000 --probe
      kvevents doctor tcp://gpu-1:5557 --replay tcp://gpu-1:6557 --dp-size 4
      kvevents doctor http://127.0.0.1:8081 --json
    """
    (source,) = inputs.sources
    if probe and not is_url(source):
        raise click.UsageError("--probe needs a URL, to which it can send a prompt")
    if (tokenizer or block_size) and not probe:
        raise click.UsageError("--tokenizer and --block-size need --probe")
    if is_url(source):
        findings = list(_examine_url(source, inputs, wait_s, probe, tokenizer, block_size))
    else:
        findings = list(_examine_endpoint(source, inputs, wait_s))
    is_healthy = all(finding.level != "fail" for finding in findings)
    if as_json:
        report = {"source": source, "healthy": is_healthy, "findings": findings}
        click.echo(json.dumps(msgspec.to_builtins(report)))
    else:
        _print(findings)
    sys.exit(0 if is_healthy else 1)


def _examine_endpoint(endpoint: str, inputs: Inputs, wait_s: float) -> Iterator[Finding]:
    replay, dp_size = next(iter(inputs.replays), None), inputs.dp_size or 1
    events, replay = (
        endpoint if inputs.bind else _from_here(endpoint),
        replay and _from_here(replay),
    )
    try:
        check_ranges(events, replay, dp_size)
    except EndpointError as error:
        cause, _, fix = str(error).rpartition("; ")
        yield fail("ranges-overlap", endpoint, cause, fix)
        return
    sources = [
        Source(
            endpoint,
            rank,
            offset_endpoint(events, rank),
            replay and offset_endpoint(replay, rank),
            bind=inputs.bind,
            keys=inputs.keys,
        )
        for rank in range(dp_size)
    ]
    yield from (findings := list(examine_ranks(sources, inputs.topic, wait_s)))
    if replay is None and any(finding.level == "ok" for finding in findings):
        cause = "replay is unchecked; without one, a late or interrupted consumer cannot catch up"
        yield Finding("note", "replay-unchecked", endpoint, cause, "pass --replay EP")


def _from_here(endpoint: str) -> str:
    """People paste the engine's own setting, whose wildcard means this machine."""
    address = split_tcp(endpoint)
    return f"tcp://127.0.0.1:{address[1]}" if address and is_wildcard(endpoint) else endpoint


def _examine_url(
    url: str,
    inputs: Inputs,
    wait_s: float,
    probe: bool,
    tokenizer: str | None,
    block_size: int | None,
) -> Iterator[Finding]:
    try:
        if (status := gateway_status(url)) is None:
            engines = [Engine(url, inputs)]
            yield from engines[0].examine(wait_s)
        else:
            yield from examine_gateway(url, status, inputs.keys)
            ready = [engine.url for engine in status.engines if engine.state == "ready"]
            engines = [Engine(url, inputs) for url in ready[:1] if probe]
            for engine in engines:  # The gateway may have been told sockets that it does not name.
                told = [rank for rank in status.ranks if rank.engine == engine.url and rank.events]
                engine.sources = engine.sources or [rank.source(inputs.keys) for rank in told]
    except UnreachableError as error:
        fix = "check that it runs there; for an event port, write tcp://HOST:PORT"
        yield fail("nothing-listening", url, f"no HTTP answer: {error.__cause__ or error}", fix)
        return
    except ClientPortError as error:
        yield fail("client-port", url, error.cause, error.fix)
        return
    except DiscoveryError as error:
        yield fail("no-discovery", url, str(error), "pass --api-key, or give the tcp:// endpoint")
        return
    for engine in engines:
        if probe and engine.sources:
            from kvevents.cli.diagnosis.probe import Probe

            try:
                yield from Probe(engine, tokenizer, block_size).run()
            except KVEventsError as error:
                yield fail("probe-failed", engine.url, str(error), "")


def _print(findings: list[Finding]) -> None:
    """One entry for all ranks of which the same is to be said."""
    from rich.text import Text

    groups: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        groups.setdefault((finding.level, finding.cause, finding.fix), []).append(finding.subject)
    out = console()

    def entry(text: str) -> str:
        """Off a terminal lines stay whole, for grep."""
        width = max(out.width - len(_INDENT), 20) if out.is_terminal else sys.maxsize
        lines = wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
        return f"\n{_INDENT}".join(lines) + "\n"

    page = Text()
    for (level, cause, fix), subjects in groups.items():
        shown = subjects[: 2 if level == "ok" else 8]
        more = f" and {len(subjects) - len(shown)} more" if len(subjects) > len(shown) else ""
        page.append(level.ljust(len(_INDENT)), _STYLES[level]).append(entry(cause))
        page.append(_INDENT + entry(", ".join(shown) + more), "dim")
        if fix:
            page.append(_INDENT + entry(f"fix: {fix}"), "bold")
    num_faults = sum(level == "fail" for level, _, _ in groups)
    verdict = f"{counted(num_faults, 'problem')} found" if num_faults else "Healthy"
    out.print(page.append(f"\n{verdict}", _STYLES["fail" if num_faults else "ok"]), soft_wrap=True)
