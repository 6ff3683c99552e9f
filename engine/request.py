"""One sequence to generate, its progress, and what is reported about it."""

from collections.abc import Collection
from hashlib import sha256
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from kvevents.engine.step import Offer, RemotePrefill, Sampling, Tokens
from kvevents.errors import KVEventsError

FinishReason = Literal["stop", "length"]
GREEDY = Sampling()


class RequestError(KVEventsError, ValueError):
    """The request cannot be served as it stands."""


class RequestOutput(msgspec.Struct, gc=False):
    """What one step added to a request."""

    request_id: str
    token_ids: list[int]
    num_cached_tokens: int
    finish_reason: FinishReason | None = None
    offer: Offer | None = None  # at the end of a request that asked for `remote_decode`


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: ArrayLike,
        max_tokens: int,
        *,
        sampling: Sampling = GREEDY,
        stop_token_ids: Collection[int] = (),
        cache_salt: str | None = None,
        remote_decode: bool = False,
        remote_prefill: RemotePrefill | None = None,
    ) -> None:
        self.id = request_id
        self.prompt = np.ascontiguousarray(prompt, dtype=np.int32)
        self.max_tokens = max_tokens
        self.sampling = sampling
        self.stop_token_ids = stop_token_ids
        self.cache_salt = cache_salt
        self.remote_decode = remote_decode
        self.remote_prefill = remote_prefill

        self.output: list[int] = []
        self.num_prompt_tokens = self.num_tokens = len(self.prompt)
        self.num_computed_tokens = 0  # those of steps still under way included
        self.num_cached_tokens: int | None = None  # the hit on first admission
        self.block_ids: list[int] = []
        self.num_cached_blocks = 0  # how many of block_ids the prefix cache knows
        self._block_hashes: list[bytes] = []

    def tokens(self, start: int, stop: int) -> Tokens:
        split = self.num_prompt_tokens
        if start >= split:
            return self.output[start - split : stop - split]
        if stop <= split:
            return self.prompt[start:stop]
        return np.concatenate((self.prompt[start:], self.output[: stop - split]), dtype=np.int32)

    def block_hashes(self, block_size: int) -> list[bytes]:
        """A digest for each full block, of its tokens, all before them, and the salt."""
        hashes = self._block_hashes
        for start in range(len(hashes) * block_size, self.num_tokens - block_size + 1, block_size):
            digest = sha256(hashes[-1] if hashes else self._root_hash())
            digest.update(np.asarray(self.tokens(start, start + block_size), dtype=np.int32).data)
            hashes.append(digest.digest())
        return hashes

    def reusable_hashes(self, block_size: int) -> list[bytes]:
        """Those that may hit: the last token is always computed, since its logits are needed."""
        return self.block_hashes(block_size)[: max(self.num_tokens - 1, 0) // block_size]

    def append(self, token_ids: list[int]) -> RequestOutput:
        self.output += token_ids
        self.num_tokens += len(token_ids)
        self.num_computed_tokens += len(token_ids) - 1  # scheduling counted the first step
        output = RequestOutput(self.id, token_ids, self.num_cached_tokens or 0)
        if token_ids[-1] in self.stop_token_ids:
            output.finish_reason = "stop"
        elif len(self.output) >= self.max_tokens:
            output.finish_reason = "length"
        return output

    def _root_hash(self) -> bytes:
        # Hashed twice, so that no salt can spell out another prompt's block and join its chain.
        return sha256(sha256((self.cache_salt or "").encode()).digest()).digest()
