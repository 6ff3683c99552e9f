"""Recordings: a line of JSON for each message, in the order of arrival."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

import msgspec

from kvevents.codec import MAX_FRAME_BYTES, read_envelope
from kvevents.errors import KVEventsError
from kvevents.links import pod_and_model
from kvevents.sources import Source

FORMAT_VERSION = 1
MAX_LINE_CHARS = MAX_FRAME_BYTES * 3 // 2


class RecordingError(KVEventsError):
    """A recording cannot be read or written."""


class Recorded(msgspec.Struct, omit_defaults=True, gc=False):
    """One message. The first four fields are all that a reader needs."""

    endpoint: str
    topic: str
    seq: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    payload: bytes = msgspec.field(name="payload_b64")
    received_at: float | None = None  # Unix time
    engine: str | None = None
    rank: int | None = None
    version: int | None = None

    def source(self) -> Source:
        """Whose stream this is. If the line does not say, topic, address and rank tag tell."""
        rank = self.rank
        if rank is None:
            envelope = read_envelope(self.payload)
            rank = (envelope.data_parallel_rank if envelope else None) or 0
        engine = self.engine or pod_and_model(self.topic)[0]
        engine = engine or re.sub(r":(\d{1,5})$", lambda m: f":{int(m[1]) - rank}", self.endpoint)
        return Source(engine, rank, self.endpoint)

    def __repr__(self) -> str:
        """Leaves out the payload, which holds prompts."""
        return f"Recorded(endpoint={self.endpoint!r}, seq={self.seq})"


class _Versioned(msgspec.Struct):
    version: int | None = None


class Recorder:
    """Writes a new file that only its owner can read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending = bytearray()
        self._encoder = msgspec.json.Encoder()
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError as error:
            raise RecordingError(f"{path} exists; record to a new file") from error
        except OSError as error:
            raise RecordingError(f"cannot create {path}: {error.strerror}") from error

    def write(self, message: Recorded) -> None:
        message.version = FORMAT_VERSION
        self._encoder.encode_into(message, self._pending, -1)
        self._pending += b"\n"

    def flush(self) -> None:
        try:
            while self._pending:
                del self._pending[: os.write(self._descriptor, self._pending)]
        except OSError as error:
            self._pending.clear()
            raise RecordingError(f"cannot write to {self.path}: {error.strerror}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.flush()
        finally:
            os.close(self._descriptor)


class Recording:
    """The messages of a file. If a crash cut its last line short, `is_cut_off` says so."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_cut_off = False

    def __iter__(self) -> Iterator[Recorded]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                lines = iter(lambda: file.readline(MAX_LINE_CHARS), "")
                for number, line in enumerate(lines, 1):
                    if line.strip() and (message := self._parse(line, number)):
                        yield message
        except OSError as error:
            raise RecordingError(f"cannot read {self.path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            if error.reason != "unexpected end of data":
                raise RecordingError(f"{self.path} is not UTF-8 text; save it as that") from error
            self.is_cut_off = True

    def _parse(self, line: str, number: int) -> Recorded | None:
        where = f"line {number} of {self.path}"
        if len(line) == MAX_LINE_CHARS:
            raise RecordingError(f"{where} is longer than any message")
        try:
            version = msgspec.json.decode(line, type=_Versioned).version or FORMAT_VERSION
            if version > FORMAT_VERSION:
                raise RecordingError(f"{where} is of format {version}; upgrade kvevents to read it")
            return msgspec.json.decode(line, type=Recorded)
        except (msgspec.DecodeError, RecursionError) as error:
            is_incomplete = not line.endswith("\n") and type(error) is msgspec.DecodeError
            if is_incomplete and (number > 1 or line.startswith("{")):
                self.is_cut_off = True
                return None
            raise RecordingError(f"{where} is not a recorded message: {error}") from error
