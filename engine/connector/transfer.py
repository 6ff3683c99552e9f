"""A worker's side of transfers: it hands out its shard of offered blocks and pulls its own.

The two engines may be split differently. A worker pulls from every worker whose layers and heads
overlap its own, and has finished sending once every cell of its shard has been asked for.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import msgspec
import zmq

from kvevents.endpoints import bind_socket, connect_socket
from kvevents.engine.step import ConnectorMetadata, ConnectorOutput, Offer, Pull, Shard

CONNECT_TIMEOUT_S = 2
REPLY_TIMEOUT_S = 10
_PIECE_BYTES = 32 * 2**20
_MAX_FETCH_BYTES = 4096

logger = logging.getLogger(__name__)


class BlockStore(Protocol):
    shard: Shard
    fingerprint: bytes
    cell_bytes: int

    def read_blocks(self, block_ids: list[int], part: Shard) -> memoryview: ...
    def write_blocks(self, block_ids: list[int], part: Shard, data: memoryview) -> None: ...


class Fetch(msgspec.Struct):
    """Asks for a piece of an offer. The reply is one frame: its bytes, or none for a refusal."""

    handle: str
    prompt_hash: bytes
    fingerprint: bytes
    part: Shard
    first_block: Annotated[int, msgspec.Meta(ge=0)]
    num_blocks: Annotated[int, msgspec.Meta(ge=0)]
    is_last: bool


@dataclass
class _Lease:
    offer: Offer
    unsent: set[tuple[int, int]]
    expires_s: float


class Connector:
    """Transfers run on its own threads, beside the steps. `endpoint` is its real address."""

    def __init__(self, store: BlockStore, endpoint: str, lease_s: float) -> None:
        self._store = store
        self._lease_s = lease_s
        self._lock = threading.Lock()
        self._leases: dict[str, _Lease] = {}
        self._sent: set[str] = set()
        self._received: dict[str, bool] = {}
        self._context: zmq.Context[Any] = zmq.Context()
        self._context.linger = 0
        server = self._context.socket(zmq.REP)
        server.maxmsgsize = _MAX_FETCH_BYTES
        try:
            self.endpoint = bind_socket(server, endpoint)
        except BaseException:
            self._context.destroy()
            raise
        self._pullers = ThreadPoolExecutor(4, "kv-pull")
        threading.Thread(target=self._serve, args=(server,), name="kv-serve", daemon=True).start()

    def begin(self, metadata: ConnectorMetadata) -> None:
        expires_s = time.monotonic() + self._lease_s
        with self._lock:
            for offer in metadata.offers:
                self._leases[offer.handle] = _Lease(offer, self._store.shard.cells, expires_s)
        for pull in metadata.pulls:
            self._pullers.submit(self._pull, pull)

    def take_finished(self) -> ConnectorOutput | None:
        """The transfers that ended since the last call, expired leases among them."""
        now_s = time.monotonic()
        with self._lock:
            for handle in [h for h, lease in self._leases.items() if lease.expires_s <= now_s]:
                self._end_lease(handle)
            sent, self._sent = self._sent, set()
            received, self._received = self._received, {}
        if not (sent or received):
            return None
        failed = frozenset(handle for handle, is_whole in received.items() if not is_whole)
        return ConnectorOutput(frozenset(sent), frozenset(received), failed)

    def close(self) -> None:
        self._pullers.shutdown(wait=False, cancel_futures=True)
        self._context.term()  # interrupts every thread that waits on a socket

    def _serve(self, server: zmq.Socket[Any]) -> None:
        with server, suppress(zmq.ContextTerminated):
            while True:
                try:
                    fetch = msgspec.msgpack.decode(server.recv_multipart()[0], type=Fetch)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    server.send(b"")
                    continue
                with self._lock:  # the lease must not end while its blocks are being read
                    reply = self._hand_out(fetch)
                server.send(reply, copy=False)

    def _hand_out(self, fetch: Fetch) -> memoryview | bytes:
        if (lease := self._leases.get(fetch.handle)) is None:
            return b""
        part = self._store.shard.overlap(fetch.part)
        block_ids = lease.offer.block_ids[fetch.first_block :][: fetch.num_blocks]
        is_valid = (
            fetch.prompt_hash == lease.offer.prompt_hash
            and fetch.fingerprint == self._store.fingerprint
        )
        lease.expires_s = time.monotonic() + self._lease_s
        if fetch.is_last or not is_valid:
            lease.unsent -= part.cells
            if not lease.unsent:
                self._end_lease(fetch.handle)
        if is_valid and block_ids and part.cells:
            return self._store.read_blocks(block_ids, part)
        return b""

    def _end_lease(self, handle: str) -> None:
        del self._leases[handle]
        self._sent.add(handle)

    def _pull(self, pull: Pull) -> None:
        missing = self._store.shard.cells
        failure = "it names no holder for some layers or heads"
        for remote in pull.source.shards:
            part = self._store.shard.overlap(remote)
            try:
                if part.cells & missing:
                    self._pull_part(pull, part)
                    missing -= part.cells
            except Exception as error:  # whatever the cause, the scheduler must hear of the end
                failure = "no answer" if isinstance(error, zmq.Again) else str(error)
                if isinstance(error, zmq.ZMQError):
                    break
        if missing and pull.block_ids:
            logger.warning("A KV transfer failed, so the prompt is prefilled here: %s", failure)
        with self._lock:
            self._received[pull.source.handle] = not missing

    def _pull_part(self, pull: Pull, part: Shard) -> None:
        block_bytes = len(part.cells) * self._store.cell_bytes
        piece = max(_PIECE_BYTES // block_bytes, 1)
        with self._context.socket(zmq.REQ) as client:
            client.immediate = True
            client.sndtimeo = int(CONNECT_TIMEOUT_S * 1000)
            client.rcvtimeo = REPLY_TIMEOUT_S * 1000
            client.maxmsgsize = piece * block_bytes
            connect_socket(client, part.endpoint)
            for start in range(0, len(pull.block_ids) or 1, piece):
                block_ids = pull.block_ids[start : start + piece]
                fetch = Fetch(
                    pull.source.handle,
                    pull.prompt_hash,
                    self._store.fingerprint,
                    part,
                    first_block=pull.first_block + start,
                    num_blocks=len(block_ids),
                    is_last=start + piece >= len(pull.block_ids),
                )
                client.send(msgspec.msgpack.encode(fetch))
                data = client.recv(copy=False).buffer
                if len(data) != len(block_ids) * block_bytes:
                    raise ValueError(
                        "refused: the lease has ended, or the prompt, model, dtype "
                        "or block size differs"
                    )
                if block_ids:
                    self._store.write_blocks(block_ids, part, data)
