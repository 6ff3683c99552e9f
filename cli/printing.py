"""Printing batches, as lines for people or as JSON, with filters and without prompts."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import groupby
from typing import Any

import click
import msgspec

from kvevents.cli.inputs import Command, with_options
from kvevents.cli.selection import EVENT_TYPES, Selection, short_hash
from kvevents.cli.terminal import console, counted, note, printable
from kvevents.events import (
    AllBlocksCleared,
    BlockHash,
    BlockRemoved,
    BlockStored,
    Event,
    KVEventBatch,
)
from kvevents.sources import Source

_RANK_STYLES = ("cyan", "magenta", "blue", "yellow", "bright_cyan", "bright_magenta")
_HIDDEN: Any = msgspec.UNSET  # JSON leaves out a field with this value


class Printer:
    """Collects output, and writes it on `flush`."""

    def __init__(self, selection: Selection, show_tokens: bool) -> None:
        self.selection = selection
        self.names_engines = False
        self._show_tokens = show_tokens

    def batch(
        self, source: Source, seq: int, topic: bytes, batch: KVEventBatch, replayed: bool
    ) -> bool:
        """Returns whether any of the batch was selected. May change the batch."""
        if self.selection.picks_events:
            batch.events = list(filter(self.selection.has_event, batch.events))
            if not batch.events:
                return False
        self._add_batch(source, seq, topic, batch, replayed)
        return True

    def notice(self, source: Source, message: str) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        raise NotImplementedError

    def _add_batch(
        self, source: Source, seq: int, topic: bytes, batch: KVEventBatch, replayed: bool
    ) -> None:
        raise NotImplementedError

    def _label(self, source: Source) -> str:
        engine = f"{printable(source.engine, 60)} " if self.names_engines else ""
        return f"{engine}rank {source.rank}"


class _JsonLine(msgspec.Struct, gc=False):
    seq: int
    rank: int
    ts: float
    engine: str
    topic: str
    replayed: bool
    events: list[Event]


class JsonPrinter(Printer):
    def __init__(self, selection: Selection, show_tokens: bool) -> None:
        super().__init__(selection, show_tokens)
        self._encode = msgspec.json.Encoder().encode
        self._stdout = sys.stdout.buffer
        self._is_terminal = sys.stdout.isatty()

    def notice(self, source: Source, message: str) -> None:
        note(f"{self._label(source)}: {message}")

    def flush(self) -> None:
        self._stdout.flush()

    def _add_batch(
        self, source: Source, seq: int, topic: bytes, batch: KVEventBatch, replayed: bool
    ) -> None:
        events = batch.events
        if _has_byte_hashes(events):
            _spell_in_hex(events)
        if not self._show_tokens:
            for store in _stores(events):
                store.token_ids = store.extra_keys = store.session_id = _HIDDEN
        tag, name = batch.data_parallel_rank, topic.decode(errors="replace")
        rank = source.rank if tag is None else tag
        line = _JsonLine(seq, rank, batch.ts, source.engine, name, replayed, events)
        try:
            data = self._encode(line)
        except (TypeError, RecursionError):  # extra keys may hold what JSON cannot
            for store in _stores(events):
                store.extra_keys = _HIDDEN
            data = self._encode(line)
        if self._is_terminal:  # JSON allows raw C1 controls, on which some terminals act
            data = re.sub(rb"\xc2([\x80-\x9f])", lambda match: b"\\u%04x" % match[1][0], data)
        self._stdout.write(data + b"\n")


def _stores(events: list[Event]) -> list[BlockStored]:
    return [event for event in events if type(event) is BlockStored]


def _has_byte_hashes(events: list[Event]) -> bool:
    for event in events:
        if not isinstance(event, AllBlocksCleared) and event.block_hashes:
            return type(event.block_hashes[0]) is bytes
    return False


def _spell_in_hex(events: list[Event]) -> None:
    def spell(block_hash: BlockHash | None) -> Any:
        return block_hash.hex() if isinstance(block_hash, bytes) else block_hash

    for event in events:
        if not isinstance(event, AllBlocksCleared):
            event.block_hashes = list(map(spell, event.block_hashes))
        if isinstance(event, BlockStored):
            event.parent_block_hash = spell(event.parent_block_hash)


class LinePrinter(Printer):
    def __init__(self, selection: Selection, show_tokens: bool) -> None:
        super().__init__(selection, show_tokens)
        self._console = console()
        self._block_size = 0
        self._pending: list[tuple[str, str]] = []

    def notice(self, source: Source, message: str) -> None:
        self._pending.append((f"{'':13}{self._label(source)}  {printable(message)}\n", "bold red"))

    def flush(self) -> None:
        from rich.segment import Segment, Segments

        if self._pending:
            pieces, self._pending = self._pending, []
            style_of = self._console.get_style
            segments = [Segment(text, style_of(style)) for text, style in pieces]
            self._console.print(Segments(segments), end="", crop=False)

    def _add_batch(
        self, source: Source, seq: int, topic: bytes, batch: KVEventBatch, replayed: bool
    ) -> None:
        head = [
            (f"{_time_of_day(batch.ts)} ", "dim"),
            (self._label(source), _RANK_STYLES[source.rank % len(_RANK_STYLES)]),
            (f" {'replay' if replayed else 'live':>6} #{seq:<5} ", "dim"),
        ]
        for verb, style, detail in list(self._describe(batch.events)) or [("empty", "dim", "")]:
            self._pending += [*head, (f"{verb:7}", style), (f" {detail}".rstrip() + "\n", "none")]

    def _describe(self, events: list[Event]) -> Iterator[tuple[str, str, str]]:
        # vLLM sends an event for each block that it evicts; a line each would drown the rest.
        for place, run in groupby(events, _place_of_removal):
            if place is not None:
                hashes = [h for event in run for h in event.block_hashes]  # type: ignore[union-attr]
                yield "removed", "yellow", f"{_blocks(hashes)}{place}"
                continue
            for event in run:
                if isinstance(event, BlockStored):
                    yield "stored", "green", self._store(event)
                else:
                    yield "cleared", "bold red", "all blocks"

    def _store(self, event: BlockStored) -> str:
        parent = event.parent_block_hash
        detail = _blocks(event.block_hashes)
        if event.token_ids:
            detail += f" after {short_hash(parent)}" if parent is not None else " at start"
            if len(event.token_ids) != event.block_size * len(event.block_hashes):
                detail += f", within {counted(len(event.token_ids), 'token')}"
            elif event.block_size != self._block_size:  # said once, so that lines fit 80 columns
                self._block_size = event.block_size
                detail += f", {counted(event.block_size, 'token')} each"
        detail += _place(event)
        if event.lora_name:
            detail += f", adapter {printable(event.lora_name, 60)}"
        num_adapter_keys = 1 if event.lora_name else 0
        if any(len(keys or ()) > num_adapter_keys for keys in event.extra_keys or ()):
            shown = printable(event.extra_keys) if self._show_tokens else "(hidden)"
            detail += f", salt or media {shown}"
        return f"{detail}: {event.token_ids}" if self._show_tokens and event.token_ids else detail


def _place(event: BlockStored | BlockRemoved) -> str:
    """Leaves the usual unsaid: the GPU, and the one group of a plain model."""
    medium = "" if event.medium in (None, "GPU") else f", on {printable(event.medium, 30)}"
    kind = getattr(event, "kv_cache_spec_kind", None) or "full_attention"
    if kind != "full_attention":
        return f"{medium}, group {event.group_idx} ({printable(kind, 30)})"
    return f"{medium}, group {event.group_idx}" if event.group_idx else medium


def _place_of_removal(event: Event) -> str | None:
    return _place(event) if isinstance(event, BlockRemoved) else None


def _blocks(hashes: list[BlockHash]) -> str:
    ends = hashes if len(hashes) <= 2 else [hashes[0], hashes[-1]]
    names = (".." if len(hashes) > 2 else ",").join(short_hash(h) for h in ends)
    return f"{counted(len(hashes), 'block')} {names}".rstrip()


def seconds_of(ts: float) -> float:
    """Mooncake's timestamps are in milliseconds."""
    return ts / 1000 if ts > 1e11 else ts


def _time_of_day(ts: float) -> str:
    with suppress(ValueError, OverflowError, OSError):
        seconds = seconds_of(ts)
        return f"{time.strftime('%H:%M:%S', time.localtime(seconds))}.{int(seconds % 1 * 1000):03}"
    return "??:??:??.???"


_PRINTING_OPTIONS: list[Callable[[Command], Command]] = [
    click.option("--rank", "ranks", type=int, multiple=True, help="Only this rank. Repeats."),
    click.option(
        "--type",
        "types",
        type=click.Choice(list(EVENT_TYPES)),
        multiple=True,
        help="Only such events. Repeats.",
    ),
    click.option(
        "--block",
        "blocks",
        metavar="HASH",
        multiple=True,
        help="Only events about this block: its hash, or its first hex digits. Repeats.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each batch."),
    click.option("--show-tokens", is_flag=True, help="Print tokens and salts, which are private."),
]


def takes_printer(command: Command) -> Command:
    """Gives a command the options for printing, as its argument `printer`."""

    @wraps(command)
    def with_printer(*arguments: Any, as_json: bool, show_tokens: bool, **options: Any) -> Any:
        selection = Selection(options.pop("ranks"), options.pop("types"), options.pop("blocks"))
        printer = (JsonPrinter if as_json else LinePrinter)(selection, show_tokens)
        return command(*arguments, printer=printer, **options)

    return with_options(with_printer, *_PRINTING_OPTIONS)
