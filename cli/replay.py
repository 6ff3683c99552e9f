"""`kvevents replay`."""

from collections.abc import Iterator

import click

from kvevents.cli.inputs import (
    SEQ,
    Address,
    Number,
    api_key_option,
    dp_size_option,
    is_url,
    keys_option,
)
from kvevents.cli.printing import JsonPrinter, Printer, takes_printer
from kvevents.cli.sampling import LAST_SEQ, Sample, replay_latency_s, sample_live, sample_replay
from kvevents.cli.terminal import counted, printable, until_stopped
from kvevents.discovery import discover
from kvevents.errors import KVEventsError
from kvevents.keys import ClientKeys
from kvevents.sources import Source, rank_sources


@click.command()
@click.argument("endpoint", metavar="EP", type=Address(urls=True))
@click.option("--from", "from_seq", type=SEQ, metavar="SEQ", default=0, help="The first batch.")
@click.option("--to", "to_seq", type=SEQ, metavar="SEQ", default=LAST_SEQ, help="The last batch.")
@dp_size_option
@click.option("--summary", "summary_only", is_flag=True, help="Print no batches.")
@click.option(
    "--check",
    "live",
    type=Address(urls=True),
    metavar="LIVE",
    help="First listen to this live endpoint or URL, then compare what replay has for the same.",
)
@click.option(
    "--wait",
    "wait_s",
    type=Number(0),
    metavar="S",
    default=3,
    show_default=True,
    help="Seconds to listen for --check.",
)
@takes_printer
@keys_option
@api_key_option
def replay(
    endpoint: str,
    from_seq: int,
    to_seq: int,
    dp_size: int | None,
    summary_only: bool,
    live: str | None,
    wait_s: float,
    printer: Printer,
    keys: ClientKeys | None,
    api_key: str | None,
) -> None:
    """Show what a replay endpoint holds, whole even if the server drops replies.

    EP is rank 0's replay endpoint, or an engine's URL.

    \b
    Examples:
      kvevents replay tcp://gpu-1:6557 --dp-size 4 --summary
      kvevents replay tcp://gpu-1:6557 --from 120 --to 130 --json
      kvevents replay tcp://gpu-1:6557 --check tcp://gpu-1:5557 --summary
    """
    if to_seq < from_seq:
        raise click.UsageError("--to is below --from")

    def ranks_of(address: str, side: str) -> list[Source]:
        if is_url(address):
            found = discover(address, keys=keys, api_key=api_key)
        else:
            both = {"events": None, "replay": None, side: address}
            found = rank_sources(address, both["events"], both["replay"], dp_size, keys=keys)
        if not found or not all(getattr(source, side) for source in found):
            raise KVEventsError(
                f"{address} names no {side} endpoint; `kvevents doctor` has the fix"
            )
        if not (selected := [s for s in found if printer.selection.has_rank(s.rank)]):
            raise click.UsageError(f"{address} has no such rank; --dp-size says how many there are")
        return selected

    sources = ranks_of(endpoint, "replay")
    with until_stopped() as stop:

        def keep_going() -> bool:
            printer.flush()
            return not stop.is_set()

        heard = sample_live(ranks_of(live, "events"), wait_s, keep_going) if live else []
        each_batch = None if summary_only else printer.batch
        samples = sample_replay(sources, from_seq, to_seq, each_batch, keep_going)
        if not keep_going():
            return
        faults: list[str] = []
        for sample in samples:
            own = next((h for h in heard if h.source.rank == sample.source.rank), None)
            for line in _summary(sample, from_seq, own) if sample.has_answered else ():
                click.echo(printable(line), err=isinstance(printer, JsonPrinter))
            faults += _faults(sample, own)
        if faults:
            raise KVEventsError(faults[0])


def _summary(sample: Sample, from_seq: int, live: Sample | None) -> Iterator[str]:
    seqs, counters = sample.seqs, sample.status.counters
    yield f"rank {sample.source.rank} at {sample.source.replay}"
    if not seqs:
        yield f"  holds     no batch{f' from {from_seq} on' if from_seq else ' yet'}"
    else:
        amount = (
            f"{counted(len(sample.fingerprints), 'batch')}, {counted(sample.num_bytes, 'byte')}"
        )
        yield f"  holds     {seqs[0]} to {seqs[-1]}: {amount}"
    if seqs and seqs[0] > from_seq:
        whole = "; a snapshot or a clear stands in for them" if sample.starts_empty else ""
        yield f"  history   batches before {seqs[0]} have expired{whole}"
    if sample.dialect:
        yield f"  dialect   {sample.dialect}"
    if sample.num_unreadable or counters.garbage:
        events = counted(sample.num_unreadable, "event")
        yield f"  unknown   {events} and {counted(counters.garbage, 'batch')} could not be read"
    layout = "topic, seq, payload" if sample.status.replay_has_topic else "seq, payload (no topic)"
    yield f"  replies   {layout}"
    holes = (
        f"{counters.replay_holes:,}, filled by asking again" if counters.replay_holes else "none"
    )
    if num_missing := _num_missing(sample):
        holes = f"{counted(num_missing, 'batch')} never came"
    if counters.replay_timeouts:
        holes += f"; {counted(counters.replay_timeouts, 'answer')} had no end marker"
    yield f"  holes     {holes}"
    if (latency_s := replay_latency_s(sample.source)) is not None:
        yield f"  latency   {latency_s * 1000:.2f} ms to the first reply"
    if live is not None:
        num_shared, different = sample.differences(live)
        yield f"  live      {num_shared - len(different):,} of {num_shared:,} batches are the same"


def _num_missing(sample: Sample) -> int:
    return max(0, len(sample.seqs) - len(sample.fingerprints) - sample.status.counters.garbage)


def _faults(sample: Sample, live: Sample | None) -> Iterator[str]:
    endpoint = sample.source.replay
    if not sample.has_answered:
        yield f"{endpoint} does not answer replay requests; `kvevents doctor` finds the cause"
    if _num_missing(sample):
        yield f"{endpoint} never sent some batches, though asked again; try `kvevents relay`"
    if live is None:
        return
    num_shared, different = sample.differences(live)
    if not live.status.connected:
        yield f"cannot connect to {live.source.events}; `kvevents doctor` finds the cause"
    elif not live.fingerprints:
        yield f"nothing came from {live.source.events} to compare; send requests or raise --wait"
    elif different or not num_shared:
        fault = f"has other bytes for batch {different[0]}" if different else "has no live batch"
        yield f"{endpoint} {fault}; check that it belongs to the same rank as {live.source.events}"
