"""Drawing `top`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from kvevents.cli.meters import RankRow
from kvevents.cli.terminal import counted, printable, short_duration, short_number
from kvevents.streams import State

# Worst first: a word for the table, a mark for the strip, and a style.
_STATES = {
    State.UNREACHABLE: ("down", "x", "bold red"),
    State.PARTIAL: ("partial", "p", "yellow"),
    State.CATCHING_UP: ("catch-up", "c", "cyan"),
    State.LIVE: ("live", ".", "green"),
}
_MAX_REMARKS = 3
_MIN_NAME_WIDTH = 8


@dataclass
class Picture:
    title: str
    rows: list[RankRow]
    duplicated_share: float | None
    remarks: list[str] = field(default_factory=list)


class _Column(NamedTuple):
    heading: str
    cell: Callable[[RankRow], str]
    priority: int = 0  # on a narrow screen the lowest go first


def _number(value: float | None) -> str:
    return "-" if value is None else short_number(value)


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else short_duration(seconds)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _columns(rows: list[RankRow]) -> list[_Column]:
    columns = [_Column("gpu", lambda row: _number(row.num_gpu), 9)]
    if any(row.num_cpu for row in rows):
        columns.append(_Column("cpu", lambda row: _number(row.num_cpu), 4))
    if any(row.num_disk for row in rows):
        columns.append(_Column("disk", lambda row: _number(row.num_disk), 3))
    columns += [
        _Column("in/s", lambda row: _number(row.stored_per_s), 6),
        _Column("out/s", lambda row: _number(row.evicted_per_s), 5),
        _Column("age", lambda row: _duration(row.age_s), 2),
        _Column("lag", lambda row: _duration(row.lag_s), 1),
        _Column("gaps", lambda row: _number(row.num_gaps), 0),
        _Column("restarts", lambda row: _number(row.num_restarts), 0),
    ]
    if any(row.gateway for row in rows):
        columns += [
            _Column("load", lambda row: _number(row.gateway.in_flight if row.gateway else None), 8),
            _Column("pred", lambda row: _hit_rates([row])[0], 7),
            _Column("got", lambda row: _hit_rates([row])[1], 7),
        ]
    return columns


def _hit_rates(rows: list[RankRow]) -> tuple[str, str]:
    """Predicted and delivered. Only some answers report hits, and those stand for all."""
    ranks = [row.gateway for row in rows if row.gateway]
    total = sum(rank.prompt_tokens for rank in ranks)
    predicted = sum(rank.predicted_tokens for rank in ranks)
    checked = sum(rank.checked_tokens for rank in ranks)
    delivered = sum(rank.delivered_tokens for rank in ranks)
    if checked:
        delivered = min(delivered * predicted // checked, total)
    return _share(predicted, total), _share(delivered, total) if checked or delivered else "-"


def draw(picture: Picture, width: int, height: int | None, page: int = 0) -> Text:
    """With a height, ranks that do not fit go to further pages, and the troubled come first."""
    rows = sorted(picture.rows, key=lambda row: (row.engine, row.rank))
    head = [Text(printable(picture.title), "bold"), *_totals(rows, picture.duplicated_share)]
    foot = [Text(printable(remark), "yellow") for remark in _remarks(picture, rows)]
    heading, *lines = _table(rows, width)
    if height is not None:
        keys = "q quits; in/s, out/s: blocks stored and evicted; age: of blocks at eviction"
        if len(head) + len(lines) + len(foot) + 3 > height:
            head += _strip(rows, width)[: height // 6]
            room = max(height - len(head) - len(foot) - 3, 1)
            order = sorted(range(len(rows)), key=lambda i: _severity(rows[i]))
            page %= (num_pages := math.ceil(len(rows) / room) or 1)
            lines = [lines[i] for i in order[page * room : (page + 1) * room]]
            keys = f"page {page + 1} of {num_pages}: space turns it, q quits"
        foot.append(Text(keys, "dim"))
    everything = [*head, Text(), heading, *lines, *foot]
    for line in everything if height is not None else ():
        line.truncate(width, overflow="ellipsis")
    return Text("\n").join(everything)


def _severity(row: RankRow) -> int:
    return list(_STATES).index(row.state)


def _totals(rows: list[RankRow], duplicated_share: float | None) -> list[Text]:
    first = Text(counted(len(rows), "rank"))
    for state, (word, _, style) in reversed(_STATES.items()):
        if number := sum(row.state == state for row in rows):
            first.append(f"  {number} {word}", style)
    num_blocks = sum(row.num_gpu for row in rows if row.state is not State.UNREACHABLE)
    first.append(f"   {counted(num_blocks, 'block')} on GPU")
    if duplicated_share is not None and len(rows) > 1:
        first.append(f", {duplicated_share:.0%} duplicated")
    if not any(row.gateway for row in rows):
        return [first]
    load = counted(sum(row.gateway.in_flight for row in rows if row.gateway), "request")
    predicted, delivered = _hit_rates(rows)
    return [
        first,
        Text(f"{load} in flight   hit rate {predicted} predicted, {delivered} delivered"),
    ]


def _remarks(picture: Picture, rows: list[RankRow]) -> list[str]:
    named = sorted(zip(_names(rows), rows, strict=True), key=lambda pair: _severity(pair[1]))
    by_reason: dict[str, list[str]] = {}
    for name, row in named:
        if row.reason:
            by_reason.setdefault(row.reason, []).append(name)
    remarks = picture.remarks + [
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in by_reason.items()
    ]
    if len(remarks) > _MAX_REMARKS:
        remarks[_MAX_REMARKS - 1 :] = [f"and {len(remarks) - _MAX_REMARKS + 1} more"]
    return remarks


def _strip(rows: list[RankRow], width: int) -> list[Text]:
    """A mark for every rank, so that none is out of sight."""
    marks = [_STATES[row.state][1:] for row in rows]
    return [Text.assemble(*marks[start : start + width]) for start in range(0, len(marks), width)]


def _names(rows: list[RankRow]) -> list[str]:
    """Leaves out the scheme, and a domain and port that all engines share."""
    engines = {row.engine: printable(row.engine.rpartition("://")[2], 200) for row in rows}
    if len(engines) == 1:
        return [f"rank {row.rank}" for row in rows]
    shared = commonprefix([name[::-1] for name in engines.values()])[::-1]  # noqa: RUF071
    ending = match[0] if (match := re.search(r"(\.\D.*|:\d+)$", shared)) else ""
    return [f"{engines[row.engine].removesuffix(ending)}/{row.rank}" for row in rows]


def _table(rows: list[RankRow], width: int) -> list[Text]:
    names = _names(rows)
    words = [_STATES[row.state] for row in rows]
    state_width = max([5, *(len(word) for word, _, _ in words)])
    cells = {c: [c.heading, *map(c.cell, rows)] for c in _columns(rows)}
    widths = {column: max(4, *map(len, texts)) + 1 for column, texts in cells.items()}

    def spare() -> int:
        return width - state_width - 1 - sum(widths.values())

    while spare() < _MIN_NAME_WIDTH and len(widths) > 1:
        del widths[min(widths, key=lambda column: column.priority)]
    name_width = max(min(spare(), max([4, *map(cell_len, names)])), 1)
    padding = min(2, (spare() - name_width) // len(widths))
    lines = []
    for index, (name, (word, _, style)) in enumerate(
        zip(["rank", *names], [("state", "", ""), *words], strict=True)
    ):
        # The end of a name tells it from its neighbours.
        line = Text(name if len(name) <= name_width else f"…{name[len(name) - name_width + 1 :]}")
        line.truncate(name_width, pad=True)
        line.append(f" {word:{state_width}}", style)
        line.append("".join(cells[c][index].rjust(size + padding) for c, size in widths.items()))
        lines.append(line)
    lines[0].stylize("reverse")
    return lines
