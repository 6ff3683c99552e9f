"""From a sequence's tokens to the text that its client may see."""

from collections.abc import Callable, Collection, Sequence

import msgspec

from kvevents.engine.request import FinishReason, RequestOutput


class ChoiceDelta(msgspec.Struct):
    """What a choice has gained since its client last read."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or token; None for the model's own end

    def extend(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


class Stops(msgspec.Struct, frozen=True):
    strings: Sequence[str] = ()
    token_ids: Collection[int] = ()
    include_string: bool = False


class Detokenizer:
    """Decodes one choice, holding back whatever could still turn into a stop string."""

    def __init__(self, index: int, decode: Callable[[int], str], stops: Stops) -> None:
        self._index = index
        self._decode = decode
        self._stops = stops
        self._num_held = max(map(len, stops.strings), default=1) - 1
        self._held = ""

    def feed(self, output: RequestOutput) -> ChoiceDelta:
        delta = ChoiceDelta(self._index, "", output.token_ids, output.finish_reason)
        token_ids = output.token_ids
        if output.finish_reason == "stop":  # the token that ends a text is no part of it
            *token_ids, last = token_ids
            delta.stop_reason = last if last in self._stops.token_ids else None
        text = self._held
        for count, token_id in enumerate(token_ids, 1):
            text += self._decode(token_id)
            if found := [(text.find(stop), stop) for stop in self._stops.strings if stop in text]:
                at, stop = min(found)
                end = at + len(stop) if self._stops.include_string else at
                return ChoiceDelta(self._index, text[:end], token_ids[:count], "stop", stop)
        cut = len(text) if output.finish_reason else max(len(text) - self._num_held, 0)
        delta.text, self._held = text[:cut], text[cut:]
        return delta
