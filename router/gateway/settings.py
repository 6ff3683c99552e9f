"""What a gateway is told: its engines' addresses and its limits."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self
from urllib.parse import urlsplit

from kvevents.discovery import url_host
from kvevents.endpoints import EndpointError, bracketed, validate_endpoint
from kvevents.keys import ClientKeys
from kvevents.router.tokenizing import DEFAULT_TIMEOUT_S
from kvevents.sources import rank_sources
from kvevents.web import base_url

# A decode engine serves requests like any other. It is only told where to fetch the prefill.
Role = Literal["serve", "prefill", "decode"]


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8080
    admin_host: str = "127.0.0.1"
    admin_port: int = 8081
    tokenizer: str | None = None
    api_key: str | None = field(default=None, repr=False)  # for the gateway's own calls only
    keys: ClientKeys | None = field(default=None, repr=False)
    tokenize_timeout_s: float = DEFAULT_TIMEOUT_S
    poll_interval_s: float = 1
    health_timeout_s: float = 5
    client_timeout_s: float = 60  # for a client that stops sending or reading
    drain_timeout_s: float = 25  # Kubernetes kills a pod 30 s after SIGTERM
    max_body_bytes: int = 32 * 2**20
    max_held_bytes: int = 2**30  # of all bodies together
    max_requests: int = 10_000
    max_attempts: int = 3


@dataclass(frozen=True)
class EngineAddress:
    url: str
    role: Role = "serve"
    # Rank 0's sockets, for an engine that does not advertise them. A port is on the URL's host.
    events: str | None = None
    replay: str | None = None

    @classmethod
    def parse(cls, text: str, role: Role = "serve") -> Self:
        """`URL[,events=EP[,replay=EP]]`. Raises EndpointError."""
        url, *options = text.strip().split(",")
        parts = urlsplit(url) if url_host(url) and url.isascii() and url.isprintable() else None
        if parts is None or "@" in parts.netloc or parts.query or parts.fragment or " " in url:
            raise EndpointError("an engine's URL is http://HOST:PORT, with no password or query")
        sockets = dict(option.partition("=")[::2] for option in options)
        if sockets.keys() not in (set(), {"events"}, {"events", "replay"}):
            raise EndpointError(f"write {url},events=PORT or {url},events=PORT,replay=PORT")
        address = cls(base_url(url), role, **sockets)
        rank_sources(address.url, *address.endpoints())
        return address

    def endpoints(self) -> tuple[str | None, str | None]:
        """The events and replay endpoints that were given, in full."""
        events, replay = (
            None
            if given is None
            else validate_endpoint(
                f"tcp://{url_host(self.url)}:{given}" if given.isdigit() else given
            )
            for given in (self.events, self.replay)
        )
        return events, replay

    def at(self, ip: str) -> Self:
        """The same server, at one of the addresses of its name."""
        parts = urlsplit(self.url)
        host = bracketed(ip)
        return replace(self, url=parts._replace(netloc=f"{host}:{parts.port or 80}").geturl())
