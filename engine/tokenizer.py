"""What the engine needs of a tokenizer, and a built-in one for simulating without a model."""

import codecs
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from kvevents.chat import TokenIds
from kvevents.messages import PromptError, conversation_of


class Tokenizer(Protocol):
    def encode_chat(self, body: Mapping[str, Any]) -> TokenIds: ...
    def encode_completion(self, body: Mapping[str, Any]) -> TokenIds: ...
    def decode_stream(self, skip_special_tokens: bool = True) -> Callable[[int], str]: ...


class ByteTokenizer:
    """One token for each byte of UTF-8. A chat's next turn extends its last prompt and reply."""

    def encode_chat(self, body: Mapping[str, Any]) -> TokenIds:
        try:
            turns = [f"<|{m['role']}|>\n{m['content']}\n" for m in conversation_of(body)]
        except (AttributeError, KeyError, TypeError) as error:
            raise PromptError("invalid", "each message needs a `role` and its text") from error
        return self.encode_completion({"prompt": "".join(turns) + "<|assistant|>\n"})

    def encode_completion(self, body: Mapping[str, Any]) -> TokenIds:
        return np.frombuffer(body["prompt"].encode(), np.uint8).astype(np.int64)

    def decode_stream(self, skip_special_tokens: bool = True) -> Callable[[int], str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token_id: decoder.decode(bytes([token_id]))
