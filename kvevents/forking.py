"""Keeping a forked child away from its parent's sockets.

The child has no thread to serve them, so its router would answer from a frozen view. And it shares
their descriptors, so closing them there would deafen the parent.
"""

import os
from typing import NoReturn
from weakref import WeakKeyDictionary

_lock_names: WeakKeyDictionary[object, str] = WeakKeyDictionary()


class _Refusal:
    """Takes the place of a lock in the child, so that the parent pays for no check."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError("this object belongs to the parent process; create one after the fork")

    def __exit__(self, *exception: object) -> None:
        pass


def refuse_after_fork(owner: object, lock_name: str) -> None:
    """In a child, whatever enters that lock of the owner will raise."""
    _lock_names[owner] = lock_name


def is_inherited(lock: object) -> bool:
    return isinstance(lock, _Refusal)


def _replace_locks() -> None:
    for owner, lock_name in _lock_names.items():
        setattr(owner, lock_name, _Refusal())


os.register_at_fork(after_in_child=_replace_locks)
