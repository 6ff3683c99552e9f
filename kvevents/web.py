"""One blocking HTTP request, through no proxy and following no redirect."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from kvevents.errors import KVEventsError

MAX_ANSWER_BYTES = 16 * 2**20


class UnreachableError(KVEventsError):
    """No HTTP answer came."""


class Answer(NamedTuple):
    status: int
    body: bytes

    def json(self, shape: Any) -> Any:
        """The body, or None unless the request succeeded and the body has this shape."""
        try:
            return msgspec.json.decode(self.body, type=shape) if self.status == 200 else None
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return None


def base_url(url: str) -> str:
    """A server's root, also where the URL is the one that an OpenAI client takes."""
    return url.rstrip("/").removesuffix("/v1")


def fetch(
    url: str,
    api_key: str | None = None,
    timeout_s: float = 3,
    *,
    post: object = None,
    headers: dict[str, str] | None = None,
) -> Answer:
    """A GET, or a POST of `post` as JSON."""
    import http.client

    parts, headers = urlsplit(url), dict(headers or {})
    if api_key:
        headers["Authorization"] = f"Bearer {api_key.strip()}"
    if post is not None:
        headers["Content-Type"] = "application/json"
    method, body = ("GET", None) if post is None else ("POST", msgspec.json.encode(post))
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = None
    try:
        connection = connect(parts.hostname or "", parts.port, timeout=timeout_s)
        connection.request(method, parts.path, body, headers)
        response = connection.getresponse()
        return Answer(response.status, response.read(MAX_ANSWER_BYTES))
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"cannot reach {url}: {error}") from error
    except ValueError:  # its message would show the key
        raise UnreachableError(f"{url} or the API key has characters that HTTP forbids") from None
    finally:
        if connection is not None:
            connection.close()
