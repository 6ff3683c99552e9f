"""Answers in OpenAI's shapes, with vLLM's additions."""

import time
from typing import Any

import msgspec

from kvevents.chat import TokenIds
from kvevents.engine.fanout import Generation
from kvevents.engine.outputs import ChoiceDelta
from kvevents.engine.server.schemas import Options

Json = dict[str, Any]
END_OF_STREAM = b"data: [DONE]\n\n"


def error_body(message: str, status: int) -> Json:
    kinds = {404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}
    kind = kinds.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def server_sent(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class Reply:
    """Writes out one generation, whole or in chunks."""

    def __init__(
        self,
        request_id: str,
        model: str,
        prompt: TokenIds,
        options: Options,
        is_chat: bool,
        generation: Generation,
    ) -> None:
        kind = "chat.completion.chunk" if options.stream else "chat.completion"
        self._head: Json = {
            "id": request_id,
            "object": kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt = prompt
        self._options = options
        self._is_chat = is_chat
        self._generation = generation
        self._begun: set[int] = set()

    def body(self, deltas: list[ChoiceDelta]) -> Json:
        """The whole answer, or one chunk of a stream."""
        body = dict(self._head)
        if self._is_chat and self._options.return_token_ids and not self._begun:
            body["prompt_token_ids"] = self._prompt.tolist()
        body["choices"] = [self._choice(delta) for delta in deltas]
        if not self._options.stream or self._options.stream_options.continuous_usage_stats:
            body["usage"] = self._usage()
        return body

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def _choice(self, delta: ChoiceDelta) -> Json:
        is_first = delta.index not in self._begun
        self._begun.add(delta.index)
        choice: Json = {"index": delta.index}
        if self._is_chat:
            role = {"role": "assistant"} if is_first else {}
            choice["delta" if self._options.stream else "message"] = role | {"content": delta.text}
        else:
            choice["text"] = delta.text
        choice.update(
            logprobs=None, finish_reason=delta.finish_reason, stop_reason=delta.stop_reason
        )
        if self._options.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if is_first and not self._is_chat:
                choice["prompt_token_ids"] = self._prompt.tolist()
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "total_tokens": len(self._prompt) + self._generation.num_output_tokens,
            "completion_tokens": self._generation.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._generation.num_cached_tokens},
        }
