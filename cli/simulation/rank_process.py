"""One rank of the demo, as a process: requests on stdin, answers on stdout, events on a socket."""

import queue
import signal
import sys
import threading
import time

import msgspec

from kvevents.endpoints import ANY_PORT
from kvevents.engine.request import Request
from kvevents.engine.scheduler import SchedulerConfig
from kvevents.engine.virtual import VirtualRank
from kvevents.events import KVEventBatch
from kvevents.publisher import ZmqEventPublisher


def _say(*fields: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(fields) + b"\n")
    sys.stdout.flush()


def _listen(inbox: queue.SimpleQueue[Request | None]) -> None:
    for line in sys.stdin.buffer:
        inbox.put(Request(*msgspec.json.decode(line)))
    inbox.put(None)


def serve(number: int, num_blocks: int, block_size: int) -> None:
    """Until stdin is closed, so that no rank outlives the demo."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    rank = VirtualRank(SchedulerConfig(num_blocks=num_blocks, block_size=block_size))
    inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    with ZmqEventPublisher(number, ANY_PORT, ANY_PORT) as publisher:
        _say(publisher.endpoint, publisher.replay_endpoint)
        while True:
            try:
                request = inbox.get(timeout=min(60, max(0, rank.due_s - time.monotonic())))
            except queue.Empty:
                if rank.scheduler.has_requests:
                    _step(rank, publisher)
                continue
            if request is None:
                return
            rank.add(request, min(time.monotonic(), rank.due_s))


def _step(rank: VirtualRank, publisher: ZmqEventPublisher) -> None:
    outputs, events = rank.advance(tokens_as_arrays=False)
    if events:
        publisher.publish(KVEventBatch(time.time(), events))
    for output in outputs:
        _say(output.request_id, output.num_cached_tokens, output.finish_reason is not None)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
