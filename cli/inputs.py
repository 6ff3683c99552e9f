"""The options that say which streams a command reads, and the opening of those streams."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click

from kvevents.cli.terminal import counted, note
from kvevents.discovery import url_host
from kvevents.endpoints import EndpointError, validate_endpoint
from kvevents.follower import NO_EVENTS, Follower
from kvevents.keys import ClientKeys
from kvevents.playback import Playback
from kvevents.recording import Recording
from kvevents.sources import MAX_RANKS, Source
from kvevents.streams import Listener, StreamStatus

Command = Callable[..., Any]
QUIET_S = 1.0  # without a batch, before the connections are reported
SEQ = click.IntRange(0, 2**63)


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def is_file(source: str) -> bool:
    return "://" not in source


class Number(click.FloatRange):
    """click's own range lets `nan` through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number", param, ctx)
        return number

    def _describe_range(self) -> str:
        return ""


class Address(click.types.StringParamType):
    """A ZeroMQ endpoint and, where allowed, a URL or the path of a recording."""

    name = "endpoint"

    def __init__(self, *, urls: bool = False, files: bool = False) -> None:
        self._urls, self._files = urls, files

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            if self._urls and is_url(value):
                if "@" in value.split("/")[2]:  # It would not be sent, only shown and recorded.
                    raise EndpointError("a URL takes no password; pass --api-key")
                url_host(value)
            elif not (self._files and is_file(value)):
                validate_endpoint(value)
            elif not Path(value).exists():
                raise EndpointError(
                    f"there is no file {value!r}; an address needs its scheme, "
                    "as in tcp://HOST:PORT or http://HOST:PORT"
                )
        except EndpointError as error:
            self.fail(str(error), param, ctx)
        return str(value)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        return click.Path().shell_complete(ctx, param, incomplete) if self._files else []


dp_size_option = click.option(
    "--dp-size",
    type=click.IntRange(1, MAX_RANKS),
    metavar="N",
    help="How many ranks there are. Each adds its number to the ports.",
)
keys_option = click.option(
    "--keys",
    type=click.Path(exists=True),
    callback=lambda context, option, path: path and ClientKeys.load(path),
    help="The folder from `kvevents keygen`, or a client's .key_secret file.",
)
api_key_option = click.option(
    "--api-key", envvar="KVEVENTS_API_KEY", show_envvar=True, help="For an engine's URL."
)
_STREAM_OPTIONS = [
    click.option(
        "--replay",
        "replays",
        type=Address(),
        metavar="EP",
        multiple=True,
        help="Rank 0's replay endpoint; one for each endpoint given as a source.",
    ),
    dp_size_option,
    click.option("--topic", default="", help="Only messages whose topic starts with this."),
    click.option("--bind", is_flag=True, help="Listen, for engines that connect."),
    keys_option,
    api_key_option,
]


@dataclass
class Inputs:
    sources: tuple[str, ...]
    replays: tuple[str, ...] = ()
    dp_size: int | None = None
    topic: str = ""
    bind: bool = False
    keys: ClientKeys | None = None
    api_key: str | None = None

    def __post_init__(self) -> None:
        num_endpoints = sum(not is_url(s) and not is_file(s) for s in self.sources)
        if len(set(map(is_file, self.sources))) > 1:
            raise click.UsageError("give recordings or live sources, not both")
        if len(set(self.sources)) < len(self.sources):
            raise click.UsageError("a source is given twice")
        if self.replays and len(self.replays) != num_endpoints:
            raise click.UsageError(
                "give one --replay for each endpoint, in the same order; a URL or a file needs none"
            )
        if self.bind and num_endpoints < len(self.sources):
            raise click.UsageError("--bind needs endpoints to listen on, not a URL or a file")

    @contextmanager
    def open(
        self, listen: Callable[[Source], Listener], from_seq: int | None = 0, rebuild: bool = False
    ) -> Iterator[Follower | Playback]:
        if any(map(is_file, self.sources)):
            recordings = [Recording(Path(source)) for source in self.sources]
            yield (playback := Playback(recordings, listen, self.topic))
            if playback.has_ended and playback.message is None:
                with_topic = f" whose topic starts with {self.topic!r}" if self.topic else ""
                note(f"there are no messages{with_topic} in {', '.join(self.sources)}")
            for recording in recordings:
                if recording.is_cut_off:
                    note(f"{recording.path} ends in the middle of a message, which is left out")
            return
        replays = iter(self.replays)
        with Follower(rebuild=rebuild) as follower:
            for source in self.sources:
                url = source if is_url(source) else None
                follower.add_engine(
                    source,
                    listen,
                    events=None if url else source,
                    replay=None if url else next(replays, None),
                    dp_size=self.dp_size,
                    url=url,
                    topic=self.topic,
                    bind=self.bind,
                    keys=self.keys,
                    api_key=self.api_key,
                    from_seq=from_seq,
                )
            yield follower


def with_options(command: Command, *options: Callable[[Command], Command]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def takes_inputs(*, many: bool = True, files: bool = True) -> Callable[[Command], Command]:
    """Gives a command SOURCE and the options that go with it, as its first argument."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_inputs(sources: Any, **options: Any) -> Any:
            own = {name: options.pop(name) for name in list(Inputs.__annotations__)[1:]}
            return command(Inputs(sources if many else (sources,), **own), **options)

        argument = click.argument(
            "sources",
            metavar="SOURCE..." if many else "SOURCE",
            nargs=-1 if many else 1,
            required=True,
            type=Address(urls=True, files=files),
        )
        return with_options(with_inputs, argument, *_STREAM_OPTIONS)

    return decorate


class SilenceReporter:
    """Tells an idle engine from a missing one: before the first batch, and on any change."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._check_at = math.inf if is_file(inputs.sources[0]) else time.monotonic() + QUIET_S
        self._said = ""

    def check(self, feed: Follower | Playback) -> None:
        if (now := time.monotonic()) < self._check_at:
            return
        self._check_at = now + QUIET_S
        message = self._describe(feed.status())
        if message and message != self._said:
            note(message)
        self._said = message

    def _describe(self, statuses: list[StreamStatus]) -> str:
        num_batches = sum(status.counters.batches for status in statuses)
        absent = [status for status in statuses if not status.connected]
        if not absent and not num_batches:
            if any(status.counters.garbage for status in statuses):
                return "connected, but the messages are not KV events; try `kvevents doctor`"
            unless = ", or the topic is another" if self._inputs.topic else ""
            ranks = counted(len(statuses), "rank")
            return f"connected to {ranks}; no events yet (the engine may be idle{unless})"
        if not absent:
            return ""
        first = absent[0]
        if self._inputs.bind and not num_batches:
            return f"listening on {first.events}; not connected to any engine yet"
        others = f" and {counted(len(absent) - 1, 'other rank')}" if absent[1:] else ""
        if first.events is None:  # the URL has not named its sockets
            hint = "; give its tcp:// endpoint, or see `kvevents doctor`"
            return f"not connected, still trying: {first.reason}" + (
                hint if first.reason == NO_EVENTS else ""
            )
        why = "" if first.reason == "not connected yet" else f": {first.reason}"
        return (
            f"not connected to {first.events}{others}{why}; "
            "still trying (`kvevents doctor` finds the cause)"
        )


def rank_name(engine: str, rank: int) -> str:
    return f"{engine} rank {rank}"
