"""Sending one prompt twice, and following it from tokens through events to a cache hit."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from kvevents.cli.diagnosis.engine import Engine
from kvevents.cli.diagnosis.findings import Finding, fail, ok
from kvevents.errors import KVEventsError
from kvevents.events import BlockStored
from kvevents.router import Router
from kvevents.streams import State
from kvevents.subscriber import Received, Subscriber

MAX_PROMPT_CHARS = 2400
SETTLE_S = 2.0  # for events to trail an answer
JOIN_S = 10.0


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int] | None = None


class _Completion(msgspec.Struct):
    usage: _Usage
    choices: list[_Choice] = []
    prompt_token_ids: list[int] | None = None

    @property
    def served(self) -> list[int] | None:
        return self.prompt_token_ids or (self.choices[0].prompt_token_ids if self.choices else None)

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details
        return details.cached_tokens if details else None


class Probe:
    """`tokenizer` and `block_size` are what the user's router believes, if they are given."""

    def __init__(self, engine: Engine, tokenizer: str | None, block_size: int | None) -> None:
        self._engine, self._tokenizer, self._block_size = engine, tokenizer, block_size
        self._source = engine.sources[0]
        self._subject = f"probe of {engine.url}"
        self._path = "/v1/chat/completions"
        self._body = self._new_chat()

    def run(self) -> Iterator[Finding]:
        source = self._source
        with Router() as router, Subscriber() as subscriber:
            assert source.events is not None
            events = {source.rank: source.events}
            replay = {source.rank: source.replay} if source.replay else None
            router.add_engine("probed", events=events, replay=replay, keys=source.keys)
            subscriber.add_engine(events, keys=source.keys, from_seq=None)
            _wait(lambda: subscriber.status()[0].connected, SETTLE_S)
            if not subscriber.status()[0].connected:
                raise KVEventsError(
                    f"cannot read {source.events} from here; open the port, or pass --keys"
                )
            _wait(lambda: router.status()[0].state in (State.LIVE, State.PARTIAL), JOIN_S)
            first = self._send()
            routed = self._routed_tokens() or first.served
            if routed is None:
                raise KVEventsError("the engine has no /tokenize; pass --tokenizer")
            stores = _stores_of(first.served or routed, subscriber)
            _wait(lambda: router.status()[0].last_seq == subscriber.status()[0].last_seq, 0.5)
            predicted = router.match(routed).get(("probed", source.rank), 0)
            second = self._send()
        findings = [self._compare_tokens(routed, first), *self._compare_events(stores, first)]
        yield from findings
        yield self._compare_hits(predicted, second, any(f.level == "fail" for f in findings))

    def _new_chat(self) -> dict[str, Any]:
        models: _Models | None = self._engine.request("/v1/models").json(_Models)
        if not models or not models.data:
            raise KVEventsError("/v1/models lists no model; a key may be needed (--api-key)")
        model = models.data[0]
        # No tokenizer makes more than a token of each character; half is left for the template.
        num_chars = min(MAX_PROMPT_CHARS, (model.max_model_len or 2048) // 2)
        text = " ".join(str(random.randrange(100, 1000)) for _ in range(num_chars // 4))
        return {"model": model.id, "messages": [{"role": "user", "content": text}]}

    def _send(self) -> _Completion:
        rank = self._source.rank if len(self._engine.sources) > 1 else None
        request = self._body | {"max_tokens": 1, "return_token_ids": True}
        answer = self._engine.request(self._path, request, rank)
        if answer.status in (400, 404) and "messages" in self._body:  # a model with no template
            self._body["prompt"] = self._body.pop("messages")[0]["content"]
            self._path = "/v1/completions"
            return self._send()
        completion: _Completion | None = answer.json(_Completion)
        if completion is None:
            said = answer.body[:200].decode(errors="replace")
            raise KVEventsError(f"{self._path} answered with status {answer.status}: {said}")
        return completion

    def _routed_tokens(self) -> list[int] | None:
        """The tokens by which a router would place the request."""
        if self._tokenizer is None:
            answer: _Tokens | None = self._engine.request("/tokenize", self._body).json(_Tokens)
            return answer.tokens if answer else None
        from kvevents.chat import ChatTokenizer

        tokenizer = ChatTokenizer.load(self._tokenizer)
        encode = tokenizer.encode_chat if "messages" in self._body else tokenizer.encode_completion
        return list(map(int, encode(self._body)))

    def _compare_tokens(self, routed: list[int], answer: _Completion) -> Finding:
        served, num_served = answer.served or routed, answer.usage.prompt_tokens
        origin = self._tokenizer or "/tokenize"
        if served == routed and num_served == len(routed):
            return ok("tokens", self._subject, f"{origin} gives the {num_served} tokens served")
        cause = (
            f"template mismatch: {origin} gives {len(routed)} tokens, and {num_served} are served"
        )
        with suppress(StopIteration):
            pairs = enumerate(zip(routed, served, strict=False))
            cause += f"; they part at token {next(i for i, (a, b) in pairs if a != b)}"
        fix = "give the router the engine's own tokenizer, chat template and template arguments"
        return fail("template-mismatch", self._subject, cause, fix)

    def _compare_events(self, stores: list[BlockStored], answer: _Completion) -> Iterator[Finding]:
        if not stores:
            cause = f"no event announced the prompt's {answer.usage.prompt_tokens} tokens"
            fix = "enable prefix caching; check the block size, and whose sockets these are"
            yield fail("no-events", self._subject, cause, fix)
            return
        size = max(store.block_size for store in stores)
        yield ok("events", self._subject, f"events announce the prompt, in blocks of {size}")
        believed = self._block_size or self._engine.block_size
        if believed not in (None, size):
            who = "the router is set to" if self._block_size else "the engine advertises"
            cause = f"block size mismatch: {who} {believed}, but events use {size}"
            fix = f"set the router's block size to {size}; kvevents takes it from the events"
            yield fail("block-size-mismatch", self._subject, cause, fix)
        if any(any(store.extra_keys or ()) or store.lora_name for store in stores):
            cause = (
                "salt mismatch: the blocks have a salt or adapter that the request did not ask for"
            )
            fix = "have whatever adds it do so in front of the router, not behind"
            yield fail("salt-mismatch", self._subject, cause, fix)

    def _compare_hits(self, predicted: int, answer: _Completion, is_explained: bool) -> Finding:
        if (delivered := answer.cached_tokens) is None:
            cause = f"{predicted} cached tokens predicted; the engine does not report its hits"
            fix = "start it with --enable-prompt-tokens-details (SGLang: --enable-cache-report)"
            return Finding("note", "hits-unreported", self._subject, cause, fix)
        cause = f"sent again: {predicted} cached tokens predicted, {delivered} delivered"
        if predicted == delivered > 0:
            return ok("hits", self._subject, cause)
        if is_explained:
            return Finding("note", "hits-differ", self._subject, cause)
        if predicted < delivered:
            fix = "the prompt's start was cached before replay begins: see `kvevents relay`"
            return fail("hits-unseen", self._subject, cause, fix)
        if delivered:
            fix = "speculative decoding gives up a block; more means eviction under load"
            return Finding("warn", "hits-short", self._subject, cause, fix)
        fix = "look for a salt that changes with each request, or a balancer that ignores the rank"
        return fail("hits-undelivered", self._subject, cause, fix)


def _wait(condition: Callable[[], object], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _stores_of(tokens: list[int], subscriber: Subscriber) -> list[BlockStored]:
    """The stores that hold part of the prompt, among those of any other traffic."""
    stores, prompt = [], f" {' '.join(map(str, tokens))} "
    deadline = time.monotonic() + SETTLE_S
    while (left_s := deadline - time.monotonic()) > 0:
        item = subscriber.get(left_s)
        for event in item.batch.events if isinstance(item, Received) else ():
            if isinstance(event, BlockStored) and event.token_ids:
                start: list[Any] = event.token_ids[: max(event.block_size, len(tokens) // 2)]
                firsts = (token if isinstance(token, int) else token[0] for token in start)
                if f" {' '.join(map(str, firsts))} " in prompt:
                    stores.append(event)
                    deadline = min(deadline, time.monotonic() + 0.2)
    return stores
