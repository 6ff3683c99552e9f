"""One line of the checklist."""

from typing import Literal

import msgspec

Level = Literal["ok", "note", "warn", "fail"]


class Finding(msgspec.Struct):
    level: Level
    code: str  # stable, for scripts
    subject: str
    cause: str
    fix: str = ""


def ok(code: str, subject: str, cause: str) -> Finding:
    return Finding("ok", code, subject, cause)


def fail(code: str, subject: str, cause: str, fix: str) -> Finding:
    return Finding("fail", code, subject, cause, fix)
