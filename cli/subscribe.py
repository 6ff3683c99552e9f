"""`kvevents subscribe`."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from kvevents.cli.inputs import SEQ, Inputs, SilenceReporter, rank_name, takes_inputs
from kvevents.cli.printing import Printer, takes_printer
from kvevents.cli.terminal import counted, note, until_stopped
from kvevents.codec import PayloadError, clears_cache, decode_batch
from kvevents.follower import Follower
from kvevents.playback import Playback
from kvevents.recording import Recorded, Recorder
from kvevents.redaction import Redactor
from kvevents.sources import Source
from kvevents.streams import Listener, NoticeKind, StreamStatus


def _start(context: click.Context, option: click.Parameter, text: Any) -> Any:
    if text == "now":
        return None
    if not text.isdecimal():
        raise click.BadParameter(f"{text!r} is neither a batch's number nor `now`")
    return SEQ.convert(text, option, context)


@click.command()
@takes_inputs()
@click.option(
    "--from",
    "from_seq",
    metavar="SEQ",
    default="0",
    callback=_start,
    help="The first batch, fetched through replay; or `now`.  [default: 0]",
)
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N batches.")
@takes_printer
@click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the messages to this new file. It holds prompts, unless redacted.",
)
@click.option("--redact", is_flag=True, help="Record stand-ins for tokens, salts and names.")
def subscribe(
    inputs: Inputs,
    printer: Printer,
    from_seq: int | None,
    count: int | None,
    record: Path | None,
    redact: bool,
) -> None:
    """Print the events of live ranks or of a recording.

    SOURCE is a ZeroMQ endpoint, an engine's URL, or a recording.

    \b
    Examples:
      kvevents subscribe http://gpu-1:8000
      kvevents subscribe tcp://gpu-1:5557 --replay tcp://gpu-1:6557 --dp-size 4
      kvevents subscribe tcp://gpu-1:5557 --json --count 100 | jq .events
      kvevents subscribe http://gpu-1:8000 --record bug.jsonl --redact
      kvevents subscribe bug.jsonl --block a01bc7
    """
    if redact and record is None:
        raise click.UsageError("--redact needs --record FILE")
    printer.names_engines = len(inputs.sources) > 1
    run = _Run(printer, from_seq or 0, count or math.inf)
    with until_stopped() as stop, ExitStack() as stack:
        feed = stack.enter_context(inputs.open(lambda source: _Stream(source, run), from_seq))
        recorder = stack.enter_context(Recorder(record)) if record else None
        if recorder is not None:
            run.record = _recording_to(recorder, feed, Redactor() if redact else None)
        silence = SilenceReporter(inputs)
        while not stop.is_set() and run.num_left > 0 and not getattr(feed, "has_ended", False):
            try:
                feed.poll()
            finally:
                if recorder is not None:
                    recorder.flush()
                printer.flush()
            silence.check(feed)
            if not inputs.bind:  # then any rank may yet connect
                _check_ranks(feed, run)
        _summarise(feed.status(), run)


@dataclass
class _Run:
    printer: Printer
    from_seq: int
    num_left: float
    record: Callable[[Recorded], None] | None = None
    num_batches: int = 0
    engines: set[str] = field(default_factory=set)
    endpoints: dict[tuple[str, int], str] = field(default_factory=dict)
    num_unreadable: Counter[tuple[str, int]] = field(default_factory=Counter)


class _Stream(Listener):
    def __init__(self, source: Source, run: _Run) -> None:
        self._source, self._run = source, run
        self._is_selected = run.printer.selection.has_rank(source.rank)
        self._has_begun = self._was_cut = self._has_moved = False
        self._why_late = ""
        run.engines.add(source.engine)
        if source.events is not None and not source.bind:
            key = source.engine, source.rank
            self._has_moved = run.endpoints.get(key, source.events) != source.events
            run.endpoints[key] = source.events
        run.printer.names_engines |= len(run.engines) > 1

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        source, run = self._source, self._run
        try:
            decoded = decode_batch(payload)
        except PayloadError:
            return False
        if not self._is_selected or run.num_left <= 0:
            return True
        if not self._has_begun:
            if seq < run.from_seq:  # a recording has no replay to ask
                return True
            self._has_begun = True
            if self._has_moved:
                self.on_notice(NoticeKind.RESTART, f"it now publishes on {source.events}")
            if self._why_late and not clears_cache(payload):
                name = rank_name(source.engine, source.rank)
                note(f"{name} begins at batch {seq}: {self._why_late}")
        run.num_batches += 1
        if decoded.num_skipped:
            run.num_unreadable[source.engine, source.rank] += decoded.num_skipped
        if run.record is not None:
            name, now = topic.decode(errors="replace"), time.time()
            endpoint = source.events or ""
            run.record(Recorded(endpoint, name, seq, payload, now, source.engine, source.rank))
        run.num_left -= run.printer.batch(source, seq, topic, decoded.batch, replayed)
        return True

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        if not self._is_selected or self._run.num_left <= 0:
            return
        if kind is NoticeKind.LOST and not self._has_begun:
            self._why_late = detail
        elif kind is NoticeKind.CONNECTED:
            if self._was_cut:
                self._run.printer.notice(self._source, "reconnected")
        elif kind is not NoticeKind.DISCONNECTED:
            self._run.printer.notice(self._source, f"{kind}: {detail}")
        elif self._has_begun:
            self._was_cut = True
            self._run.printer.notice(self._source, "disconnected")


def _recording_to(
    recorder: Recorder, feed: Follower | Playback, redactor: Redactor | None
) -> Callable[[Recorded], None]:
    def record(message: Recorded) -> None:
        if isinstance(feed, Playback) and feed.message is not None:
            message.received_at = feed.message.received_at
        recorder.write(redactor.redact(message) if redactor else message)

    return record


def _check_ranks(feed: Follower | Playback, run: _Run) -> None:
    """A --rank that picks nothing would look like an idle engine."""
    if run.num_batches or not run.printer.selection.ranks:
        return
    statuses = feed.status()
    are_known = feed.has_ended if isinstance(feed, Playback) else all(s.events for s in statuses)
    if are_known and not any(run.printer.selection.has_rank(s.rank) for s in statuses):
        raise click.UsageError("there is no such rank; --dp-size says how many an endpoint has")


def _summarise(statuses: list[StreamStatus], run: _Run) -> None:
    for status in statuses:
        if not run.printer.selection.has_rank(status.rank):
            continue
        counters = status.counters
        parts = [f"{counted(counters.batches, 'batch')} ({counters.replayed:,} replayed)"]
        parts += [counted(counters.gaps, "gap"), counted(counters.restarts, "restart")]
        unreadable = {
            "unreadable message": counters.garbage,
            "unreadable event": run.num_unreadable[status.engine, status.rank],
        }
        parts += [counted(number, noun) for noun, number in unreadable.items() if number]
        state = "" if status.connected else "; not connected"
        note(f"{rank_name(status.engine, status.rank)}: {', '.join(parts)}{state}")
