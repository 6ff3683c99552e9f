"""Refusing a wrong argument at the call, since it would otherwise fail later, in another thread."""

from numbers import Integral, Real

from kvevents.errors import KVEventsError


class SettingError(KVEventsError, ValueError):
    """An argument is of the wrong kind, or out of range."""


def check_kind(name: str, value: object, kind: type) -> None:
    """The message leaves the value out, as it may be a secret."""
    if not isinstance(value, kind):
        raise SettingError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")


def check_whole(name: str, value: int, least: int) -> None:
    if not (isinstance(value, Integral) and least <= int(value) < 2**63):
        raise SettingError(f"{name} is {value!r}; it must be a whole number from {least}")


def check_seconds(name: str, value: float) -> None:
    if not (isinstance(value, Real) and float(value) >= 0):
        raise SettingError(f"{name} is {value!r}; it must be a number of seconds from 0")
