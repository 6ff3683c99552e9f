"""The served model as requests meet it: its name, tokenizer and limits."""

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from kvevents.chat import TokenIds
from kvevents.engine.outputs import Detokenizer, Stops
from kvevents.engine.request import Request, RequestError
from kvevents.engine.server.schemas import Options
from kvevents.engine.step import Sampling
from kvevents.engine.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    root: str | None  # where a gateway finds the tokenizer
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    default_chat_tokens: int
    eos_token_ids: frozenset[int] = frozenset()

    def tokenize(self, body: dict[str, Any], is_chat: bool) -> TokenIds:
        """Raises RequestError or PromptError."""
        if is_chat:
            return self.tokenizer.encode_chat(body)
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return self.tokenizer.encode_completion(body | {"prompt": prompt})
        try:
            return np.array(msgspec.convert(prompt, list[int]), dtype=np.int64)
        except (msgspec.ValidationError, OverflowError) as error:
            raise RequestError("`prompt` must be one text or one list of token ids") from error

    def children(
        self, request_id: str, prompt: TokenIds, options: Options, is_chat: bool, can_transfer: bool
    ) -> dict[Request, Detokenizer]:
        """One sequence for each choice. Raises RequestError."""
        if not len(prompt):
            raise RequestError("the prompt is empty")
        if prompt.min() < 0 or prompt.max() >= self.vocab_size:
            raise RequestError(f"token ids must be from 0 to {self.vocab_size - 1}")
        max_tokens = self._max_tokens(len(prompt), options, is_chat)
        strings = [options.stop] if isinstance(options.stop, str) else options.stop
        stops = Stops(strings, options.stop_token_ids, options.include_stop_str_in_output)
        ends = {*options.stop_token_ids, *(() if options.ignore_eos else self.eos_token_ids)}
        seed = secrets.randbits(63) if options.seed is None else options.seed
        transfer = options.kv_transfer_params
        source = transfer.source() if can_transfer else None
        shared_prompt = prompt.astype(np.int32)
        children = {}
        for index in range(options.n):
            sampling = Sampling(
                options.temperature, options.top_p, max(options.top_k, 0), (seed + index) % 2**63
            )
            request = Request(
                f"{request_id}-{index}",
                shared_prompt,
                max_tokens,
                sampling=sampling,
                stop_token_ids=ends,
                cache_salt=options.cache_salt,
                remote_decode=can_transfer and transfer.do_remote_decode and index == 0,
                remote_prefill=source,
            )
            decode = self.tokenizer.decode_stream(options.skip_special_tokens)
            children[request] = Detokenizer(index, decode, stops)
        return children

    def _max_tokens(self, num_prompt_tokens: int, options: Options, is_chat: bool) -> int:
        room = self.max_model_len - num_prompt_tokens
        asked = options.max_completion_tokens or options.max_tokens
        if (asked or 1) > room:
            raise RequestError(
                f"this model's maximum context length is {self.max_model_len} tokens, but the "
                f"request has {num_prompt_tokens} of prompt and asks for {asked or 1} more"
            )
        default = self.default_chat_tokens if is_chat else DEFAULT_COMPLETION_TOKENS
        return asked or min(default, room)
