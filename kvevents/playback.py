"""Reading recordings as if their messages were arriving, with the same notices and states."""

from collections.abc import Callable, Iterable
from itertools import chain, islice

from kvevents.links import status_of
from kvevents.recording import Recorded
from kvevents.sequencing import Sequencer
from kvevents.sources import Source
from kvevents.streams import Listener, StreamStatus

_MESSAGES_PER_POLL = 64


class Playback:
    """Stands where a `Follower` would, but comes to an end."""

    def __init__(
        self,
        recordings: Iterable[Iterable[Recorded]],
        listen: Callable[[Source], Listener],
        topic: str = "",
    ) -> None:
        self.has_ended = False
        self.message: Recorded | None = None  # the one being delivered
        self._messages = (m for m in chain(*recordings) if m.topic.startswith(topic))
        self._listen = listen
        self._streams: dict[tuple[str, int], tuple[Source, Sequencer]] = {}

    def poll(self) -> None:
        self.has_ended = True
        for message in islice(self._messages, _MESSAGES_PER_POLL):
            self.has_ended, self.message = False, message
            source = message.source()
            if (key := (source.engine, source.rank)) not in self._streams:
                self._streams[key] = source, Sequencer(self._listen(source), None)
            self._streams[key][1].on_live(message.seq, message.topic.encode(), message.payload, 0)

    def status(self) -> list[StreamStatus]:
        return [status_of(*self._streams[key]) for key in sorted(self._streams)]
