"""From a request's text to the tokens that the engine will cache for it."""

import asyncio
import contextlib
import logging
import threading
import time
from array import array
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from kvevents.chat import ChatTokenizer, PromptError, TokenIds, TokenizerError
from kvevents.router.prompts import Kind, Prompt, kind_of, prompt_of

if TYPE_CHECKING:
    import aiohttp

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_S = 0.05
_TIMEOUT_S_PER_BYTE = 1e-6  # several times what vLLM's /tokenize takes
_CHECK_TIMEOUT_S = 10
_NUM_FIRST_CHECKS = 3  # of each kind of prompt
_CHECK_EVERY = 500
_MAX_TIMEOUTS = 3  # in a row, before /tokenize is left alone for a while
_REST_S = 2

_QUESTION = [{"role": "user", "content": "Naïve question: is 1234 × 5 > 6000?\n\n  谢谢 🙂"}]  # noqa: RUF001
_TOOL = {"name": "multiply", "description": "a * b", "parameters": {"type": "object"}}
_PROBES: list[Prompt] = [
    {"prompt": _QUESTION[0]["content"], "add_special_tokens": True},
    {"messages": _QUESTION},
    {"messages": _QUESTION, "tools": [{"type": "function", "function": _TOOL}]},
]


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class PromptTokenizer:
    """Tokenizes one model's requests, for use on one event loop.

    It works locally where it can, else through an engine's `/tokenize`. Local output is compared
    with the engine's, and a kind of prompt on which they differ goes to the engine from then on.
    `timeout_s` is how long a short prompt waits for an engine; a long one gets 1 ms more per kB.
    """

    def __init__(
        self,
        local: ChatTokenizer | None = None,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.local = local
        self.mismatched: set[Kind] = set()
        self.fallbacks: Counter[str] = Counter()  # requests left without tokens, by reason
        self._model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout_s = timeout_s
        self.urls: list[str] = []
        self._num_asked = 0
        self._num_timeouts = 0
        self._resting_until = 0.0
        self._num_encoded: Counter[Kind] = Counter()
        self._sample: asyncio.Task[None] | None = None
        self._session: aiohttp.ClientSession | None = None
        self._threads = ThreadPoolExecutor(2, "kvevents-tokenize")

    async def token_ids(
        self, body: Mapping[str, Any], num_bytes: int | None = None
    ) -> TokenIds | None:
        """The prompt of a completion, chat or responses body; None if it must go by load.

        `num_bytes` is the body's size as JSON, which a caller that knows it can save us finding.
        """
        try:
            prompt = prompt_of(body)
            if isinstance(prompt.get("prompt"), list):
                return _checked_ids(prompt["prompt"])
            if num_bytes is None:
                num_bytes = len(_encode(prompt))
            if self.local is not None and kind_of(prompt) not in self.mismatched:
                return await self._tokenize_here(self.local, prompt, num_bytes)
            return await self._tokenize_remotely(prompt, num_bytes)
        except PromptError as error:
            self.fallbacks[error.reason] += 1
            return None

    async def add_engine(self, url: str) -> None:
        """Use this engine's `/tokenize` from now on, and compare the local tokenizer with it."""
        if url not in self.urls:
            self.urls.append(url)
        await self._probe(url)

    def remove_engine(self, url: str) -> None:
        if url in self.urls:
            self.urls.remove(url)

    async def find_local(self, name: str) -> None:
        """Load the tokenizer that an engine names, if it is at hand. Meanwhile, engines do."""
        loaded: Future[ChatTokenizer] = Future()
        loaded.set_running_or_notify_cancel()
        # Not the executor: a download that hangs must not hold up the process's exit.
        threading.Thread(target=_find, args=(name, loaded), daemon=True).start()
        try:
            self.local = await asyncio.wrap_future(loaded)
        except TokenizerError as error:
            logger.info("using the engines' /tokenize, which is slower: %s", error)
        if self.urls:
            await self._probe(self.urls[0])

    async def close(self) -> None:
        if self._sample is not None:
            self._sample.cancel()
        if self._session is not None:
            await self._session.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()

    async def _tokenize_here(self, local: ChatTokenizer, prompt: Prompt, size: int) -> TokenIds:
        try:
            if size <= local.quick_bytes:
                token_ids = _tokenize(local, prompt)
            else:
                loop = asyncio.get_running_loop()
                token_ids = await loop.run_in_executor(self._threads, _tokenize, local, prompt)
        except PromptError:
            if not self.urls:
                raise
            # The engine may have a template of its own, which accepts what ours refuses.
            return await self._tokenize_remotely(prompt, size)
        kind = kind_of(prompt)
        count = self._num_encoded[kind] = self._num_encoded[kind] + 1
        is_due = count <= _NUM_FIRST_CHECKS or count % _CHECK_EVERY == 0
        if is_due and self.urls and (self._sample is None or self._sample.done()):
            self._sample = asyncio.create_task(self._compare(self._next_url(), prompt, token_ids))
        return token_ids

    async def _tokenize_remotely(self, prompt: Prompt, size: int) -> TokenIds:
        if not self.urls:
            raise PromptError("no_tokenizer", "there is neither a tokenizer nor an engine to ask")
        if time.monotonic() < self._resting_until:
            raise PromptError("timeout", "/tokenize keeps timing out")
        try:
            timeout_s = self._timeout_s + size * _TIMEOUT_S_PER_BYTE
            token_ids = await self._ask(self._next_url(), prompt, timeout_s)
        except PromptError as error:
            self._num_timeouts += error.reason == "timeout"
            if error.reason == "timeout" and self._num_timeouts >= _MAX_TIMEOUTS:
                self._resting_until = time.monotonic() + _REST_S
            raise
        self._num_timeouts = 0
        return token_ids

    async def _probe(self, url: str) -> None:
        if self.local is not None:
            for probe in _PROBES:
                with contextlib.suppress(PromptError):
                    await self._compare(url, probe, _tokenize(self.local, probe))

    async def _compare(self, url: str, prompt: Prompt, ours: TokenIds) -> None:
        try:
            theirs = await self._ask(url, prompt, _CHECK_TIMEOUT_S)
        except PromptError:
            return
        kind = kind_of(prompt)
        if kind not in self.mismatched and not np.array_equal(ours, theirs):
            self.mismatched.add(kind)
            logger.warning(
                "tokenizer_mismatch: %s tokenizes %s prompts differently, so its /tokenize is "
                "used for them; give the tokenizer and chat template that the engine uses",
                url,
                kind,
            )

    async def _ask(self, url: str, prompt: Prompt, timeout_s: float) -> TokenIds:
        import aiohttp

        if self._session is None:
            headers = self._headers | {"Content-Type": "application/json"}
            self._session = aiohttp.ClientSession(headers=headers)
        data = _encode(prompt | {"model": self._model} if self._model else prompt)
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.post(f"{url}/tokenize", data=data, allow_redirects=False) as answer,
            ):
                if answer.status != 200:
                    reason = "no_tokenizer" if answer.status in (404, 405, 501) else "refused"
                    raise PromptError(reason, f"{url}/tokenize gave status {answer.status}")
                return _checked_ids(
                    msgspec.json.decode(await answer.read(), type=_Tokenized).tokens
                )
        except TimeoutError as error:
            raise PromptError("timeout", f"{url}/tokenize did not answer in time") from error
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            raise PromptError("unreachable", f"{url}/tokenize failed: {error}") from error

    def _next_url(self) -> str:
        self._num_asked += 1
        return self.urls[self._num_asked % len(self.urls)]


def _tokenize(local: ChatTokenizer, prompt: Prompt) -> TokenIds:
    return local.encode_completion(prompt) if "prompt" in prompt else local.encode_chat(prompt)


def _encode(prompt: Prompt) -> bytes:
    try:
        return msgspec.json.encode(prompt)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise PromptError("invalid", "the prompt cannot be written as JSON") from error


def _checked_ids(values: list[Any]) -> TokenIds:
    try:
        return np.frombuffer(array("I", values), np.uint32).astype(np.int64)
    except (TypeError, OverflowError) as error:
        raise PromptError("invalid", "token ids must be integers from 0 to 2**32") from error


def _find(name: str, loaded: Future[ChatTokenizer]) -> None:
    """Look on this machine first. Only what is shaped like `owner/model` is asked of the hub."""
    try:
        try:
            loaded.set_result(ChatTokenizer.load(name, download=False))
        except TokenizerError:
            if Path(name).exists():
                raise
            if name.count("/") != 1 or name.startswith(("/", ".")):
                raise TokenizerError(f"{name!r} is not on this machine; try --tokenizer") from None
            loaded.set_result(ChatTokenizer.load(name))
    except TokenizerError as error:
        loaded.set_exception(error)
