"""What a request body may say. Unknown fields are ignored, as vLLM ignores them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvevents.endpoints import split_tcp
from kvevents.engine.request import RequestError
from kvevents.engine.step import Offer, RemotePrefill, Shard

MAX_CHOICES = 128
MAX_STOPS = 64

_Count = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# Ignoring these would give an answer other than the one asked for. Each has its harmless values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TransferParams(msgspec.Struct):
    """vLLM's `kv_transfer_params`, plus `remote_shards`: how the other engine is split."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_engine_id: str | None = None
    remote_request_id: Annotated[str, Meta(max_length=256)] | None = None  # the secret handle
    remote_block_ids: Any = None
    remote_host: str | None = None
    remote_port: int | None = None
    tp_size: int = 1
    # The first has no endpoint of its own: it is at remote_host and remote_port.
    remote_shards: Annotated[list[Shard], Meta(max_length=1024)] = []

    @classmethod
    def of_offer(
        cls, offer: Offer, engine_id: str, shards: list[Shard], tp_size: int
    ) -> "TransferParams":
        first, *others = shards
        host, port = split_tcp(first.endpoint) or (None, None)
        return cls(
            do_remote_prefill=True,
            remote_engine_id=engine_id,
            remote_request_id=offer.handle,
            remote_block_ids=offer.block_ids,
            remote_host=host,
            remote_port=port,
            tp_size=tp_size,
            remote_shards=[Shard(first.layers, first.heads), *others],
        )

    def source(self) -> RemotePrefill | None:
        if not self.do_remote_prefill:
            return None
        if not self.remote_request_id:
            raise RequestError("pass on the prefill engine's `kv_transfer_params` unchanged")
        first = f"tcp://{self.remote_host}:{self.remote_port}"
        shards = [Shard(s.layers, s.heads, s.endpoint or first) for s in self.remote_shards]
        if not all(split_tcp(shard.endpoint) for shard in shards):
            raise RequestError("`remote_shards` may name only tcp endpoints")
        return RemotePrefill(self.remote_request_id, shards)


class Options(msgspec.Struct):
    """The fields that completions and chats have in common. A null counts as absent."""

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: int = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    kv_transfer_params: TransferParams = msgspec.field(default_factory=TransferParams)


def parse_body(data: bytes) -> dict[str, Any]:
    """Raises RequestError."""
    try:
        body = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from error
    return {name: value for name, value in body.items() if value is not None}


def parse_options(body: dict[str, Any]) -> Options:
    """Raises RequestError."""
    for name, harmless in _UNSUPPORTED.items():
        if name in body and body[name] not in harmless:
            raise RequestError(f"`{name}` is not supported by this engine")
    try:
        options = msgspec.convert(body, Options)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from error
    if options.n > 1 and options.temperature == 0:
        raise RequestError("`n` must be 1 with greedy sampling; set a `temperature` above 0")
    if options.min_tokens > 0 and not options.ignore_eos:
        raise RequestError("`min_tokens` is not supported by this engine; use `ignore_eos`")
    return options
