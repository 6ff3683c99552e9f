"""Replacing all that is private in a recording, while every prefix relation stays as it was.

Each stand-in is a hash under a key that is thrown away. That of a token covers its whole prefix:
a table from token to token would be a substitution cipher, which counting breaks. Block hashes are
replaced too, as anyone could test a guessed prompt against them. Fields and events that the codec
does not know are left out.
"""

import secrets
from collections import OrderedDict
from hashlib import blake2b
from typing import Any

import msgspec

from kvevents.codec import decode_batch
from kvevents.events import AllBlocksCleared, BlockHash, BlockStored, as_array
from kvevents.links import pod_and_model
from kvevents.recording import Recorded

MAX_REMEMBERED_BLOCKS = 2**22  # a parent older than these counts as unknown


class Redactor:
    def __init__(self) -> None:
        self._keyed = blake2b(key=secrets.token_bytes(32), digest_size=16)
        self._prefixes: OrderedDict[BlockHash, bytes] = OrderedDict()  # by the stand-in hash

    def redact(self, message: Recorded) -> Recorded:
        """Raises `PayloadError` if the payload is no batch."""
        source = message.source()
        pod, model = pod_and_model(message.topic)
        topic = f"kv@{self._name(pod)}@{self._name(model)}" if pod else self._name(message.topic)
        return msgspec.structs.replace(
            message,
            endpoint=f"inproc://{self._name(message.endpoint)}",
            topic=topic,
            payload=self._payload(message.payload),
            engine=self._name(source.engine),
            rank=source.rank,
        )

    def _payload(self, payload: bytes) -> bytes:
        decoded = decode_batch(payload)
        batch = decoded.batch
        for event in batch.events:
            if not isinstance(event, AllBlocksCleared):
                event.block_hashes = list(map(self._block_hash, event.block_hashes))
                event.ownership = self._name(event.ownership)
            if isinstance(event, BlockStored):
                self._redact_store(event)
        events = batch.events if decoded.shape == "map" else list(map(as_array, batch.events))
        return msgspec.msgpack.encode((batch.ts, events, batch.data_parallel_rank))

    def _redact_store(self, event: BlockStored) -> None:
        event.lora_name = self._name(event.lora_name)
        event.session_id = self._name(event.session_id)
        event.extra_keys = self._name(event.extra_keys)
        if event.parent_block_hash:  # some publishers write 0 for none
            event.parent_block_hash = self._block_hash(event.parent_block_hash)
        prefix = self._prefix_at(event.parent_block_hash)
        size = event.block_size
        is_described = len(event.token_ids) == size * len(event.block_hashes)
        tokens: list[Any] = event.token_ids
        for index, token in enumerate(tokens):
            if isinstance(token, int):
                prefix = self._digest(prefix + b"%d" % token)
                tokens[index] = _token(prefix)
            else:  # a pair, whose first token is the second of the pair before
                if index == 0 and not event.parent_block_hash:
                    prefix = self._digest(prefix + b"%d" % token[0])
                before, prefix = prefix, self._digest(prefix + b"%d" % token[1])
                tokens[index] = _token(before), _token(prefix)
            if is_described and (index + 1) % size == 0:
                self._prefixes[event.block_hashes[index // size]] = prefix
        while len(self._prefixes) > MAX_REMEMBERED_BLOCKS:
            self._prefixes.popitem(last=False)

    def _prefix_at(self, parent: BlockHash | None) -> bytes:
        if not parent:
            return self._digest(b"start")
        if parent not in self._prefixes:
            return self._digest(b"orphan of %a" % parent)
        self._prefixes.move_to_end(parent)
        return self._prefixes[parent]

    def _block_hash(self, value: BlockHash) -> BlockHash:
        """The signed, unsigned and byte forms of a hash still agree afterwards."""
        number = value if isinstance(value, int) else int.from_bytes(value[-8:])
        digest = self._digest(b"hash %d" % (number % 2**64))
        return int.from_bytes(digest[-8:]) if isinstance(value, int) else 2 * digest

    def _name(self, value: Any) -> Any:
        """A stand-in for a name, salt or media key. Offsets within a block stay."""
        if isinstance(value, list | tuple):
            return list(map(self._name, value))
        if value is None or value == "" or (isinstance(value, int) and abs(value) < 2**20):
            return value
        return self._digest(b"name %a" % (value,)).hex()[:12]

    def _digest(self, data: bytes) -> bytes:
        hasher = self._keyed.copy()
        hasher.update(data)
        return hasher.digest()


def _token(prefix: bytes) -> int:
    return int.from_bytes(prefix[:4]) >> 1
