"""Finding out what is at an address.

A ZeroMQ socket cannot tell: it meets a wrong peer with silence. But the first bytes of ZMTP 3 name
the peer's security mechanism and socket type, and reading them subscribes to nothing.
"""

import re
import socket
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from kvevents.endpoints import family_of, split_tcp

TIMEOUT_S = 1.5
DIAL_IN_S = 0.45  # ZeroMQ tries again every 0.1 to 0.2 s
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_VERSION_END = 11
_LISTEN_STATE = "0A"


class Peer(StrEnum):
    NOBODY = "nobody"
    UNREACHABLE = "unreachable"
    NOT_ZEROMQ = "not ZeroMQ"
    ENCRYPTED = "encrypted"
    PUBLISHER = "publisher"
    REPLAY = "replay"
    SUBSCRIBER = "subscriber"
    OTHER = "other"


_SOCKET_TYPES = {b"PUB": Peer.PUBLISHER, b"SUB": Peer.SUBSCRIBER, b"ROUTER": Peer.REPLAY}


def peer_at(endpoint: str) -> Peer:
    try:
        with _connect(endpoint) as connection:
            return _greet(connection, TIMEOUT_S)
    except (ConnectionRefusedError, FileNotFoundError):
        return Peer.NOBODY
    except (OSError, UnicodeError):
        return Peer.UNREACHABLE


def publisher_dials(endpoint: str) -> bool:
    """Listen for a moment at a free address of this machine: does a publisher connect?"""
    if (address := _tcp_address(endpoint)) is None:
        return False
    deadline = time.monotonic() + DIAL_IN_S
    with suppress(OSError), _listen(address) as listener:
        while (left_s := deadline - time.monotonic()) > 0:
            listener.settimeout(left_s)
            with listener.accept()[0] as connection:
                if _greet(connection, DIAL_IN_S) is Peer.PUBLISHER:
                    return True
    return False


def listens_everywhere(endpoint: str) -> bool:
    """Whether the port is this machine's and open on every interface. Only Linux says."""
    if (address := _tcp_address(endpoint)) is None:
        return False
    try:
        with socket.socket(family_of(address[0])) as probe:
            probe.bind((address[0], 0))
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    except OSError:
        return False
    return bool(re.search(rf": 0+:{address[1]:04X} \S+ {_LISTEN_STATE} ", tables))


def _tcp_address(endpoint: str) -> tuple[str, int] | None:
    address = split_tcp(endpoint)
    return address and (address[0].strip("[]"), address[1])


def _listen(address: tuple[str, int]) -> socket.socket:
    return socket.create_server(address, family=family_of(address[0]))


def _connect(endpoint: str) -> socket.socket:
    if (address := _tcp_address(endpoint)) is not None:
        return socket.create_connection(address, TIMEOUT_S)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(re.sub("^@", "\0", endpoint.partition("://")[2]))
    except OSError:
        connection.close()
        raise
    return connection


def _greet(connection: socket.socket, timeout_s: float) -> Peer:
    connection.settimeout(timeout_s)
    with suppress(OSError), connection.makefile("rb") as incoming:
        # A peer hangs up on a mechanism other than its own, so it has to name its own first.
        connection.sendall(_GREETING[:_VERSION_END])
        if incoming.read(1) != b"\xff" or len(greeting := incoming.read(63)) < 63:
            return Peer.NOT_ZEROMQ
        if not greeting[_VERSION_END:].startswith(b"NULL"):
            return Peer.ENCRYPTED
        connection.sendall(_GREETING[_VERSION_END:])
        ready = incoming.read(int.from_bytes(incoming.read(2)[1:]))
        kind = re.search(rb"Socket-Type\0\0\0.X?(PUB|SUB|ROUTER)", ready, re.I | re.S)
        return _SOCKET_TYPES[kind[1].upper()] if kind else Peer.OTHER
    return Peer.NOT_ZEROMQ
