"""One measured comparison, and the table that shows them."""

from typing import NamedTuple

from rich.console import Console
from rich.table import Table


class Row(NamedTuple):
    path: str
    unit: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    target: float | None = None  # the least advantage over the peer that we aim for
    higher_is_better: bool = False

    @property
    def advantage(self) -> float | None:
        if self.peer is None:
            return None
        return self.ours / self.peer if self.higher_is_better else self.peer / self.ours


def print_rows(rows: list[Row]) -> None:
    table = Table("Path", "Unit", "Ours", "Peer", "", "Advantage", "Target", box=None)
    for row in rows:
        advantage = row.advantage
        target = f"{row.target:g}x" if row.target else ""
        if advantage is not None and row.target and advantage < row.target:
            target += " missed"
        table.add_row(
            row.path,
            row.unit,
            _figure(row.ours),
            _figure(row.peer),
            row.peer_name if row.peer is not None else "",
            "" if advantage is None else f"{advantage:.2f}x",
            target,
        )
    Console(width=150).print(table)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
