"""Looking into request bodies without building their prompts, and into answers for their usage."""

import json
import re
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

Fields = dict[str, Raw]

# With these a client could pick a rank, or have an engine connect to a host of its choice.
_RESERVED = frozenset(
    {
        "kv_transfer_params",
        "ec_transfer_params",
        "data_parallel_rank",
        "routed_dp_rank",
        "disagg_prefill_dp_rank",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
    }
)
_PREFILL_PARAMS = {"do_remote_decode": True, "do_remote_prefill": False}
_NOT_FOR_PREFILL = ("stream_options", "min_tokens", "max_completion_tokens")

# Inside a JSON string the closing quote would be escaped, so generated text cannot match.
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d{1,12})')
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?(\d{1,12})')
_FORM_MODEL = re.compile(rb'name="model"\r\n\r\n([^\r]{1,1000})\r\n')

_decode_fields = msgspec.json.Decoder(Fields).decode
_NULL = Raw(b"null")


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None


def fields_of(body: bytes) -> Fields | None:
    """The top-level fields, each still JSON. None if the body is no JSON object."""
    try:
        return _decode_fields(body)
    except (ValueError, RecursionError):
        pass
    # Engines parse with `json`, which also takes a BOM, NaN and half a surrogate pair.
    try:
        items = json.loads(body).items()
        return {name: Raw(json.dumps(value)) for name, value in items if name.isascii()}
    except (ValueError, RecursionError, AttributeError):
        return None


def value_of(fields: Fields, name: str) -> Any:
    """None if the field is absent, or is not strict JSON."""
    try:
        return msgspec.json.decode(fields.get(name, _NULL))
    except (ValueError, RecursionError):
        return None


def model_of_form(body: bytes) -> str | None:
    found = _FORM_MODEL.search(body)
    return found[1].decode(errors="replace") if found else None


def remove_reserved(fields: Fields) -> bool:
    """True if there was something that only the gateway may set."""
    # vLLM merges `vllm_xargs` into the dictionary in which it keeps `kv_transfer_params`.
    extras = fields_of(bytes(fields["vllm_xargs"])) if "vllm_xargs" in fields else None
    if in_extras := extras is not None and _remove_reserved(extras):
        fields["vllm_xargs"] = Raw(msgspec.json.encode(extras))
    return _remove_reserved(fields) or in_extras


def _remove_reserved(fields: Fields) -> bool:
    found = _RESERVED.intersection(fields)
    for name in found:
        del fields[name]
    return bool(found)


def body_of(fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode(fields)


def prefill_body(fields: Fields) -> bytes:
    """The request that has an engine compute the prompt, and hold it for another to fetch."""
    kept = {name: value for name, value in fields.items() if name not in _NOT_FOR_PREFILL}
    return body_of(kept | {"stream": False, "max_tokens": 1, "kv_transfer_params": _PREFILL_PARAMS})


def usage_of(answer: bytes) -> Usage | None:
    """From a whole answer, or from the end of a stream."""
    start = answer.rfind(b'"usage":')
    if start < 0 or (prompt := _PROMPT_TOKENS.search(answer, start)) is None:
        return None
    cached = _CACHED_TOKENS.search(answer, start)
    return Usage(int(prompt[1]), int(cached[1]) if cached else None)
