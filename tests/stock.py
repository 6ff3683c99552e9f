"""A publisher that behaves like a stock one, faults included, and events to send through it."""

import threading
import time
from collections import deque

import msgspec
import zmq

from tests.support import free_endpoint, wait_until

END = b"\xff" * 8


def stored(hashes, tokens, parent=None, block_size=None, **fields):
    tokens = list(tokens)
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": len(tokens) // len(hashes) if block_size is None else block_size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    } | fields


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU"} | fields


CLEARED = {"type": "AllBlocksCleared"}


def payload(*events, rank=None):
    return msgspec.msgpack.encode([time.time(), events, rank])


def document(number, length=64):
    """Tokens that no other document has."""
    return list(range(10_000 * number, 10_000 * number + length))


def store_document(number, num_blocks=4, block_size=16, **fields):
    hashes = range(1000 * number, 1000 * number + num_blocks)
    return stored(hashes, document(number, num_blocks * block_size), **fields)


def remove_document(number, num_blocks=4):
    return removed(*reversed(range(1000 * number, 1000 * number + num_blocks)))


class StockPublisher:
    def __init__(
        self, events=None, replay=None, *, topic=b"", buffer_steps=10_000, connect=False, **faults
    ):
        self.events, self.replay = events or free_endpoint(), replay or free_endpoint()
        self.topic, self.seq = topic, 0
        self.buffer = deque(maxlen=buffer_steps)
        self.reply_has_topic = faults.pop("reply_has_topic", True)
        self.drops_reply = faults.pop("drops_reply", lambda seq: False)
        self.sends_marker = faults.pop("sends_marker", True)
        self.clients, self.cut_off = set(), set()  # of replay; the latter get no answer
        self.answers = threading.Event()
        if faults.pop("answers", True):
            self.answers.set()
        assert not faults
        self._context = zmq.Context()
        self._live = self._context.socket(zmq.XPUB)
        self._live.xpub_verbose, self._live.sndhwm = True, 100_000
        (self._live.connect if connect else self._live.bind)(self.events)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.bind(self.replay)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def await_subscriber(self, leaving=False):
        wait_until(lambda: self._live.poll(10) and self._live.recv()[0] == (not leaving))

    def publish(self, *events, live=True, rank=None):
        self.send(payload(*events, rank=rank), live=live)

    def send(self, data, seq=None, live=True):
        seq = self.seq if seq is None else seq
        self.seq = seq + 1
        self.buffer.append((seq, data))
        if live:
            self.send_frames(self.topic, seq.to_bytes(8), data)

    def send_frames(self, *frames):
        self._live.send_multipart(frames)

    def close(self):
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join()
            self._context.destroy(linger=2000)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _serve(self):
        while not self._closing.is_set():
            if not (self._router.poll(10) and self.answers.wait(0.01)):
                continue
            client, _, start = self._router.recv_multipart()
            self.clients.add(client)
            if client in self.cut_off:
                continue
            head = [client, b"", self.topic] if self.reply_has_topic else [client, b""]
            for seq, data in list(self.buffer):
                if seq >= int.from_bytes(start) and not self.drops_reply(seq):
                    self._router.send_multipart([*head, seq.to_bytes(8), data])
            if self.sends_marker:
                self._router.send_multipart([*head, END, b""])
