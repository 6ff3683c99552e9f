"""The base of every error that a user can mend."""


class KVEventsError(Exception):
    """Its message is one line that names the cause and, where there is one, the fix."""
