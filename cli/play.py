"""`kvevents play`."""

import math
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import click

from kvevents.cli.inputs import Address, Number, rank_name
from kvevents.cli.printing import seconds_of
from kvevents.cli.terminal import counted, note, until_stopped
from kvevents.codec import read_envelope
from kvevents.endpoints import DEFAULT_ENDPOINT, EndpointError, offset_endpoint, split_tcp
from kvevents.publisher import ZmqEventPublisher
from kvevents.recording import Recorded, Recording, RecordingError

REPLAY_PORT_DISTANCE = 1000


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--events",
    type=Address(),
    metavar="EP",
    default=DEFAULT_ENDPOINT,
    show_default=True,
    help="Where the first rank publishes. Further ranks take the next ports.",
)
@click.option("--replay", type=Address(), metavar="EP", help="[default: 1000 ports above --events]")
@click.option(
    "--speed",
    type=Number(0, min_open=True),
    metavar="X",
    default=1,
    help="How many times faster than recorded; `inf` for no pauses.  [default: 1]",
)
@click.option(
    "--delay",
    "delay_s",
    type=Number(0, 86_400),
    metavar="S",
    default=1,
    help="Seconds for subscribers to connect before the first batch.  [default: 1]",
)
@click.option("--exit", "exit_at_end", is_flag=True, help="Stop serving after the last batch.")
def play(
    file: Path, events: str, replay: str | None, speed: float, delay_s: float, exit_at_end: bool
) -> None:
    """Serve a recording again as a live publisher with replay, with the same bytes and numbers.

    \b
    Examples:
      kvevents play bug.jsonl
      kvevents play bug.jsonl --speed 20 --events tcp://127.0.0.1:7000
    """
    recording = Recording(file)
    num_batches = Counter(map(_stream_of, recording))
    if not num_batches:
        raise RecordingError(f"{file} holds no messages")
    with until_stopped() as stop, ExitStack() as stack:
        publishers = {}
        for index, stream in enumerate(sorted(num_batches)):
            publishers[stream] = publisher = ZmqEventPublisher(
                index,
                events,
                replay or _default_replay(events),
                buffer_steps=num_batches[stream],
                bind=True,
                dp_size=len(num_batches),
            )
            stack.enter_context(publisher)
            addresses = f"events on {publisher.endpoint}, replay on {publisher.replay_endpoint}"
            note(f"{addresses}: {counted(num_batches[stream], 'batch')} of {rank_name(*stream)}")
        due, latest = time.monotonic() + delay_s, None
        for message, _ in zip(recording, range(num_batches.total()), strict=False):
            if (sent := _time_of(message)) is not None and (latest is None or sent > latest):
                due += 0 if latest is None else (sent - latest) / speed
                latest = sent
            if stop.wait(min(due - time.monotonic(), 86_400)):
                return
            publisher = publishers[_stream_of(message)]
            publisher.set_topic(message.topic.encode())
            publisher.publish_payload(message.payload, message.seq)
        cut = ", up to where the recording was cut off" if recording.is_cut_off else ""
        rest = "" if exit_at_end else "; serving replay until Ctrl-C"
        note(f"played {counted(num_batches.total(), 'batch')}{cut}{rest}")
        if not exit_at_end:
            stop.wait()


def _stream_of(message: Recorded) -> tuple[str, int]:
    source = message.source()
    return source.engine, source.rank


def _time_of(message: Recorded) -> float | None:
    """When it arrived or, if the recording does not say, when it was sent."""
    if message.received_at is not None:
        return message.received_at
    envelope = read_envelope(message.payload)
    return seconds_of(envelope.ts) if envelope and math.isfinite(envelope.ts) else None


def _default_replay(events: str) -> str:
    if not split_tcp(events):
        return f"{events}_replay"
    try:
        return offset_endpoint(events, REPLAY_PORT_DISTANCE)
    except EndpointError:
        raise click.UsageError("there is no port 1000 above --events; give --replay") from None
