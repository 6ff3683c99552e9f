"""Plain ZeroMQ peers for the publisher's tests, and the real index to judge streams by."""

from contextlib import contextmanager

import zmq

from kvevents.endpoints import connect_socket
from kvevents.events import BlockRemoved, BlockStored, KVEventBatch
from kvevents.recording import Recording
from kvevents.router.index.view import Parser, View
from tests.support import SHARED

ANY_PORT = "tcp://127.0.0.1:0"
END = b"\xff" * 8
_parser = Parser()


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
    """The blocks and copies that the router's index holds after these batches."""
    view = View(_parser)
    for payload in payloads:
        view.ingest(payload)
    nodes = view.storage.nodes()
    return set(nodes[nodes["copies"] > 0][["key", "hash", "copies"]].tolist())


def payloads_of(path):
    return [message.payload for message in Recording(path)]


def captures():
    return sorted(p for p in SHARED.glob("captures/*.jsonl") if ".requests." not in p.name)
