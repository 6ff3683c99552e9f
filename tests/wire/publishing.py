"""Plain ZeroMQ peers for the publisher's tests, and a naive consumer to judge streams by."""

from collections import Counter
from contextlib import contextmanager

import zmq

from kvevents.codec import decode_batch
from kvevents.endpoints import connect_socket
from kvevents.events import BlockRemoved, BlockStored, KVEventBatch

ANY_PORT = "tcp://127.0.0.1:0"
END = b"\xff" * 8


def stored(hashes, parent=None, *, size=2, medium="GPU", lora_name=None, tokens=None, **fields):
    """A store whose tokens follow from its hashes."""
    tokens = [h for h in hashes for _ in range(size)] if tokens is None else tokens
    return BlockStored(list(hashes), parent, tokens, size, None, medium, lora_name, **fields)


def removed(*hashes, medium="GPU", **fields):
    return BlockRemoved(list(hashes), medium, **fields)


def batch(*events):
    return KVEventBatch(1.5, list(events))


@contextmanager
def peer(kind, endpoint, keys=None, **options):
    with zmq.Context.instance().socket(kind) as sock:
        for name, value in {"linger": 0, "rcvtimeo": 20_000, **options}.items():
            setattr(sock, name, value)
        if keys:
            keys.secure(sock)
        if kind == zmq.SUB:
            sock.subscribe(b"")
        connect_socket(sock, endpoint)
        yield sock


def join(publisher, sub):
    """Publish empty batches until the subscription works. Returns the next sequence number."""
    for last_seq in range(2000):
        publisher.publish(batch())
        if sub.poll(10):
            while int.from_bytes(sub.recv_multipart()[1]) != last_seq:
                pass
            return last_seq + 1
    raise AssertionError("the subscription never arrived")


def ask(dealer, seq):
    dealer.send_multipart([b"", seq.to_bytes(8)])


def answers(dealer):
    while (frames := dealer.recv_multipart())[-2] != END:
        yield int.from_bytes(frames[-2]), frames[-1]


def replay_of(endpoint, seq=0, keys=None):
    with peer(zmq.DEALER, endpoint, keys) as dealer:
        ask(dealer, seq)
        return list(answers(dealer))


def beliefs(payloads):
    """How many copies each (medium, group, whole prefix) has after these batches."""
    names, copies = {}, Counter()
    for event in (event for payload in payloads for event in decode_batch(payload).batch.events):
        if isinstance(event, BlockStored):
            _name_blocks(event, names)
            held = [(event.medium, event.group_idx, h) for h in event.block_hashes]
            if event.parent_block_hash is not None or not all(key in copies for key in held):
                copies.update(held)
        elif isinstance(event, BlockRemoved):
            copies -= Counter((event.medium, event.group_idx, h) for h in event.block_hashes)
        else:
            names, copies = {}, Counter()
    return {(medium, group, h, names.get(h)): n for (medium, group, h), n in copies.items()}


def _name_blocks(event, names):
    size, parent = event.block_size, event.parent_block_hash
    if not size or len(event.token_ids) != size * len(event.block_hashes):
        return
    name = 0 if parent is None else names.get(parent)
    for index, block_hash in enumerate(event.block_hashes if name is not None else ()):
        tokens = tuple(event.token_ids[index * size : (index + 1) * size])
        keys = event.extra_keys[index] if event.extra_keys else None
        name = names.setdefault(block_hash, hash((name, tokens, event.lora_name, repr(keys))))
