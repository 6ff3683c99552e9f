"""ZeroMQ addresses: checking them, finding each rank's, and attaching sockets to them."""

import errno
import re
import socket
from typing import Any

import zmq

from kvevents.errors import KVEventsError
from kvevents.settings import check_kind

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"
ANY_PORT = "tcp://127.0.0.1:0"
MAX_PORT = 65_535

_TCP = re.compile(r"tcp://(\[[0-9A-Fa-f:.]+(?:%[\w.-]+)?\]|[\w.-]+|\*):([0-9]{1,5}|\*)", re.ASCII)
_NAMED = re.compile(r"(?:ipc|inproc)://[^\x00-\x1f]+")
_ALL_INTERFACES = ("*", "0.0.0.0", "[::]")


class EndpointError(KVEventsError, ValueError):
    """An address is malformed, taken, or overlaps another."""


def split_tcp(endpoint: str) -> tuple[str, int] | None:
    """The host and port of a tcp endpoint; None for ipc and inproc. Raises on anything else."""
    check_kind("an endpoint", endpoint, str)
    if _NAMED.fullmatch(endpoint):
        return None
    if not (match := _TCP.fullmatch(endpoint)):
        raise EndpointError(
            f"{endpoint!r} is not a ZeroMQ endpoint; write tcp://HOST:PORT "
            "(an IPv6 host in brackets), ipc://PATH or inproc://NAME"
        )
    port = 0 if match[2] == "*" else int(match[2])
    if port > MAX_PORT:
        raise EndpointError(f"the port of {endpoint} is above {MAX_PORT}; choose a lower one")
    return match[1], port


def bracketed(host: str) -> str:
    """The host as an endpoint or a URL writes it."""
    return f"[{host}]" if family_of(host) is socket.AF_INET6 else host


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def validate_endpoint(endpoint: str) -> str:
    split_tcp(endpoint)
    return endpoint


def offset_endpoint(endpoint: str, rank: int) -> str:
    """The address of `rank`, given that of rank 0. Port 0, which means any, stays as it is."""
    if rank < 0:
        raise EndpointError(f"rank {rank} is negative; ranks count from 0")
    address = split_tcp(endpoint)
    if address is None:
        return f"{endpoint}_dp{rank}" if rank else endpoint
    host, port = address
    if port == 0:
        return endpoint
    if port + rank > MAX_PORT:
        raise EndpointError(
            f"rank {rank} of {endpoint} would need port {port + rank}; choose a lower base port"
        )
    return f"tcp://{host}:{port + rank}"


def is_wildcard(endpoint: str) -> bool:
    """Whether binding it listens on every interface."""
    address = split_tcp(endpoint)
    return address is not None and address[0] in _ALL_INTERFACES


def binds_by_default(endpoint: str) -> bool:
    """vLLM's rule for a publisher, plus port 0, to which nothing could connect."""
    address = split_tcp(endpoint)
    return address is None or address[1] == 0 or "*" in endpoint or "::" in endpoint


def check_ranges(endpoint: str, replay_endpoint: str | None, dp_size: int) -> None:
    """Raise unless `dp_size` ranks can each have their own live and replay address."""
    offset_endpoint(endpoint, dp_size - 1)
    if replay_endpoint is None:
        return
    offset_endpoint(replay_endpoint, dp_size - 1)
    live, replay = split_tcp(endpoint), split_tcp(replay_endpoint)
    if live is None or replay is None:
        if endpoint == replay_endpoint:
            raise EndpointError(f"events and replay both use {endpoint}; give each its own name")
        return
    same_host = live[0] == replay[0] or is_wildcard(endpoint) or is_wildcard(replay_endpoint)
    if same_host and live[1] and replay[1] and abs(live[1] - replay[1]) < dp_size:
        distance = max(1000, dp_size)
        clear = live[1] + distance if live[1] + 2 * distance <= MAX_PORT else live[1] - distance
        raise EndpointError(
            f"the event ports from {live[1]} and the replay ports from {replay[1]} overlap, since "
            f"each of {dp_size} rank(s) adds its number to both; "
            f"move the replay endpoint to tcp://{replay[0]}:{clear}"
        )


def bind_socket(sock: zmq.Socket[Any], endpoint: str) -> str:
    """Bind, and return the address with the port that was really taken."""
    address = split_tcp(endpoint)
    try:
        if address is None:
            _refuse_live_ipc(endpoint)
            sock.bind(endpoint)
            return endpoint
        host, port = address
        sock.ipv6 = host.startswith("[")
        # ZeroMQ binds addresses and interface names, but no host names.
        sock.bind(f"tcp://{'127.0.0.1' if host == 'localhost' else host}:{port}")
    except zmq.ZMQError as error:
        raise EndpointError(f"cannot listen on {endpoint}: {_bind_advice(error)}") from error
    return f"tcp://{host}:{sock.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(':')[2]}"


def connect_socket(sock: zmq.Socket[Any], endpoint: str) -> str:
    """Connect, and return the address. Nothing needs to listen there yet."""
    if (address := split_tcp(endpoint)) is not None:
        host, port = address
        if host == "*" or port == 0:
            raise EndpointError(
                f"cannot connect to {endpoint}; name the host and port, as in {DEFAULT_ENDPOINT}"
            )
        sock.ipv6 = host.startswith("[")
    try:
        sock.connect(endpoint)
    except zmq.ZMQError as error:
        raise EndpointError(f"cannot connect to {endpoint}: {error.strerror}") from error
    return endpoint


def _refuse_live_ipc(endpoint: str) -> None:
    """ZeroMQ would silently take an ipc path from the process that listens on it."""
    if endpoint.startswith("ipc://"):
        with socket.socket(socket.AF_UNIX) as probe:
            if len(endpoint) < 100 and probe.connect_ex(endpoint.removeprefix("ipc://")) == 0:
                raise zmq.ZMQError(errno.EADDRINUSE)


def _bind_advice(error: zmq.ZMQError) -> str:
    if error.errno == errno.EADDRINUSE:
        return "it is in use; stop what holds it or choose another (port 0 takes a free one)"
    if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
        return "this machine has no such address; use one of its IP addresses, such as 127.0.0.1"
    return str(error.strerror)
