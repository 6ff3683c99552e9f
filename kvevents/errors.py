"""The base of every error that a user can mend."""


class KVEventsError(Exception):
    """Its message is one line that names the cause and, where there is one, the fix."""


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit into one of ours."""
    return str(error).strip().partition("\n")[0]
