"""Choosing ranks, event types and blocks."""

import re
from dataclasses import dataclass
from itertools import chain

import click

from kvevents.events import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, Event

EVENT_TYPES = {"stored": BlockStored, "removed": BlockRemoved, "cleared": AllBlocksCleared}


def hex_hash(block_hash: BlockHash) -> str:
    """One spelling for the signed, unsigned and byte forms of a hash."""
    return f"{block_hash % 2**64:016x}" if isinstance(block_hash, int) else block_hash[-8:].hex()


def short_hash(block_hash: BlockHash) -> str:
    """What `--block` takes back. Small numbers would all begin with the same zeros."""
    is_small = isinstance(block_hash, int) and abs(block_hash) < 2**48
    return str(block_hash) if is_small else hex_hash(block_hash)[:6]


@dataclass
class Selection:
    ranks: tuple[int, ...]
    types: tuple[str, ...]
    blocks: tuple[str, ...]

    def __post_init__(self) -> None:
        self._classes = tuple(EVENT_TYPES[name] for name in self.types or EVENT_TYPES)
        self._starts = tuple(spelling for text in self.blocks for spelling in _hash_starts(text))
        self.picks_events = bool(self.types or self.blocks)

    def has_rank(self, rank: int) -> bool:
        return not self.ranks or rank in self.ranks

    def has_event(self, event: Event) -> bool:
        if not isinstance(event, self._classes):
            return False
        if not self._starts or isinstance(event, AllBlocksCleared):  # it ends every block's life
            return True
        hashes = event.block_hashes
        digests = (h.hex() for h in hashes if isinstance(h, bytes))
        return any(text.startswith(self._starts) for text in chain(map(hex_hash, hashes), digests))


def _hash_starts(text: str) -> list[str]:
    """What a hash, as the lines or the JSON show it, may begin with in hex."""
    digits = text.lower().removeprefix("0x")
    starts = [digits] if re.fullmatch("[0-9a-f]{4,}", digits) else []
    if re.fullmatch("-?[0-9]{1,20}", text):
        starts.append(hex_hash(int(text)))
    if not starts:
        raise click.BadParameter(
            f"{text!r} is no hash; give it in decimal, or at least four of its first hex digits",
            param_hint="--block",
        )
    return starts
