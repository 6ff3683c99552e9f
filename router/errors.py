"""Why a request could not be placed."""

from kvevents.errors import KVEventsError


class NoRankError(KVEventsError, LookupError):
    """No rank can take the request."""


class OverloadedError(KVEventsError):
    """The queue is full."""
