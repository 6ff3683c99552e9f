"""CURVE keys, which encrypt the sockets and admit only known clients.

A key folder holds ZeroMQ certificates: `NAME.key` is public and `NAME.key_secret` is not. A
publisher needs `server.key_secret` and the `.key` of each client that it admits. A client needs
its own `.key_secret` and `server.key`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import zmq

from kvevents.errors import KVEventsError

SERVER = "server"
CLIENT = "client"

_Z85_KEY = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class KeysError(KVEventsError, ValueError):
    """A key file is missing, malformed, or in the way."""


@dataclass(frozen=True)
class ClientKeys:
    server_public: bytes
    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a key folder, or a client's `.key_secret` file that has `server.key` beside it."""
        path = Path(path)
        own = path if path.is_file() else path / f"{CLIENT}.key_secret"
        secret = _read_key(own, "secret")
        server_public = _read_key(own.with_name(f"{SERVER}.key"), "public")
        return cls(server_public, zmq.curve_public(secret), secret)

    def secure(self, sock: zmq.Socket[Any]) -> None:
        """Make the socket a CURVE client. Call this before it connects or binds."""
        sock.curve_serverkey = self.server_public
        sock.curve_publickey = self.public
        sock.curve_secretkey = self.secret


@dataclass(frozen=True)
class ServerKeys:
    secret: bytes = field(repr=False)
    clients: frozenset[bytes]

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a key folder. Every client whose public key lies in it is admitted."""
        folder = Path(folder)
        secret = _read_key(folder / f"{SERVER}.key_secret", "secret")
        clients = [path for path in folder.glob("*.key") if path.stem != SERVER]
        if not clients:
            raise KeysError(f"{folder} admits no client; copy each client's .key file into it")
        return cls(secret, frozenset(_read_key(path, "public") for path in clients))

    @contextmanager
    def guarded_context(self) -> Iterator[zmq.Context[Any]]:
        """A context whose secured sockets admit only our clients. Close them before leaving."""
        from zmq.auth.thread import ThreadAuthenticator

        with zmq.Context() as context:
            authenticator = ThreadAuthenticator(context)
            authenticator.configure_curve_callback(credentials_provider=self)
            authenticator.start()
            try:
                yield context
            finally:
                authenticator.stop()

    def callback(self, domain: str, key: bytes) -> bool:
        """The question that pyzmq's authenticator asks about each client."""
        return key in self.clients

    def secure(self, sock: zmq.Socket[Any]) -> None:
        """Make a socket of `guarded_context` a CURVE server, before it binds or connects."""
        sock.curve_secretkey = self.secret
        sock.curve_server = True


def create_key_pair(folder: Path, name: str) -> tuple[Path, Path]:
    """Write `NAME.key` and `NAME.key_secret`, the latter for its owner only. Replaces nothing."""
    from zmq.auth.certs import create_certificates

    if not re.fullmatch(r"\w[\w.-]*", name):
        raise KeysError(f"{name!r} cannot name a key; use letters, digits, '.', '_' and '-'")
    public, secret = folder / f"{name}.key", folder / f"{name}.key_secret"
    if public.exists() or secret.exists():
        raise KeysError(f"{folder} already has a key named {name}; choose another name or folder")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        secret.touch(mode=0o600, exist_ok=False)
        create_certificates(folder, name)
    except OSError as error:
        raise KeysError(f"cannot write keys to {folder}: {error.strerror}") from error
    return public, secret


def _read_key(path: Path, kind: str) -> bytes:
    from zmq.auth.certs import load_certificate

    try:
        public, secret = load_certificate(path)
    except OSError as error:
        raise KeysError(f"cannot read {path}; `kvevents keygen` makes the key files") from error
    except ValueError:
        public = secret = None  # type: ignore[assignment]
    key = secret if kind == "secret" else public
    if key is None or not _Z85_KEY.fullmatch(key):
        raise KeysError(f"{path} holds no {kind} key; `kvevents keygen` makes the key files")
    return key
