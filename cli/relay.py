"""`kvevents relay`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

import click

from kvevents.cli.inputs import Address, Inputs, SilenceReporter, rank_name, takes_inputs
from kvevents.cli.terminal import note, until_stopped
from kvevents.codec import read_envelope
from kvevents.endpoints import check_ranges
from kvevents.events import AllBlocksCleared, KVEventBatch
from kvevents.keys import ServerKeys
from kvevents.publisher import KVEventsConfig, ZmqEventPublisher
from kvevents.sources import Source
from kvevents.streams import Listener, NoticeKind, State
from kvevents.subscriber import Forwarder


@click.command()
@takes_inputs(many=False, files=False)
@click.option(
    "--serve-events", type=Address(), metavar="EP", required=True, help="Where rank 0 is served."
)
@click.option("--serve-replay", type=Address(), metavar="EP", required=True, help="And its replay.")
@click.option(
    "--serve-keys",
    type=click.Path(exists=True, file_okay=False),
    help="Encrypt both with the folder from `kvevents keygen`.",
)
@click.option(
    "--buffer-steps",
    type=click.IntRange(1),
    default=KVEventsConfig.buffer_steps,
    show_default=True,
    help="Batches to keep as they came. Older ones are folded into the snapshot.",
)
def relay(
    inputs: Inputs, serve_events: str, serve_replay: str, serve_keys: str | None, buffer_steps: int
) -> None:
    """Give a stock engine a replay that never expires, never drops, and can be encrypted.

    SOURCE is the engine's endpoint or URL. Start the relay with the engine, and point consumers at
    the relay. While the engine is down, so are the relay's sockets.

    \b
    Examples:
      kvevents relay http://127.0.0.1:8000 \\
          --serve-events tcp://10.0.0.5:7557 --serve-replay tcp://10.0.0.5:8557
      kvevents relay tcp://127.0.0.1:5557 --bind --serve-keys keys \\
          --serve-events tcp://10.0.0.5:7557 --serve-replay tcp://10.0.0.5:8557
    """
    check_ranges(serve_events, serve_replay, inputs.dp_size or 1)
    keys = ServerKeys.load(serve_keys) if serve_keys else None
    ranks: dict[int, _RelayedRank] = {}

    def open_publisher(source: Source) -> ZmqEventPublisher:
        publisher = ZmqEventPublisher(
            source.rank, serve_events, serve_replay, buffer_steps, bind=True, keys=keys
        )
        stack.enter_context(publisher).suspend()
        addresses = f"events on {publisher.endpoint}, replay on {publisher.replay_endpoint}"
        note(f"{addresses}: {rank_name(source.engine, source.rank)}")
        return publisher

    def listen(source: Source) -> Listener:
        if source.events is None:  # the URL has not named its sockets yet
            return Listener()
        if source.rank not in ranks:
            ranks[source.rank] = _RelayedRank(source, open_publisher)
        elif source.bind and not ranks[source.rank].has_relayed:  # the first to dial in
            ranks[source.rank].source = source
        elif source.engine != ranks[source.rank].source.engine:
            note(f"ignoring {source.engine}: a relay serves one engine")
            return Forwarder(source, lambda item: None)
        else:
            ranks[source.rank].on_notice(NoticeKind.RESTART, "its sockets have moved")
        return ranks[source.rank]

    with until_stopped() as stop, ExitStack() as stack, inputs.open(listen, rebuild=True) as feed:
        silence = SilenceReporter(inputs)
        while not stop.is_set():
            for rank in list(ranks.values()):
                rank.publisher  # noqa: B018 (a port in use should not wait for the first batch)
            feed.poll()
            silence.check(feed)


class _RelayedRank(Listener):
    """Passes payloads on untouched, under its own numbers, which go on across restarts."""

    def __init__(
        self, source: Source, open_publisher: Callable[[Source], ZmqEventPublisher]
    ) -> None:
        self.source = source
        self._open_publisher = open_publisher
        self.has_relayed = False

    @cached_property
    def publisher(self) -> ZmqEventPublisher:
        """Opened by the polling thread, so that an error ends the command."""
        return self._open_publisher(self.source)

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        if read_envelope(payload) is None:
            return False
        self.publisher.set_topic(topic)
        self.publisher.publish_payload(payload)
        self.has_relayed = True
        return True

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        if kind not in (NoticeKind.LOST, NoticeKind.RESTART):
            return
        note(f"{rank_name(self.source.engine, self.source.rank)}: {kind}: {detail}")
        if self.has_relayed:
            self.publisher.publish(KVEventBatch(time.time(), [AllBlocksCleared()]))
            self.has_relayed = False

    def on_state(self, state: State) -> None:
        if state is State.UNREACHABLE:
            self.publisher.suspend()
        elif state is not State.CATCHING_UP:
            self.publisher.resume()

    def on_close(self) -> None:
        if "publisher" in vars(self):
            self.publisher.suspend()
