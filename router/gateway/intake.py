"""Taking a request in: what may be forwarded, and what routing needs to know about it."""

import asyncio
import re
from dataclasses import dataclass

import msgspec
from aiohttp import HttpVersion11, web

from kvevents.chat import TokenIds
from kvevents.router.gateway import bodies
from kvevents.router.gateway.fleet import Fleet
from kvevents.router.gateway.relay import HOP_HEADERS, Refusal
from kvevents.router.gateway.routes import Route
from kvevents.router.gateway.settings import Settings

RANK_HEADER = b"x-data-parallel-rank"
PREFILLED_PATHS = frozenset({"/v1/completions", "/v1/chat/completions"})
PROMPT_PATHS = PREFILLED_PATHS | {"/v1/responses"}

# Bodies arrive decompressed, and answers must too, for their usage to be read.
_NOT_FORWARDED = HOP_HEADERS | {
    RANK_HEADER,
    b"accept-encoding",
    b"content-encoding",
    b"expect",
    b"host",
}
_starts_with_id = re.compile(rb"\[\s*\d").match
# With one of these, what the engine reports as cached says nothing about our view of its cache.
_OWN_LOOKUP = ("prompt_logprobs", "prompt_logprob_token_ids", "echo", "extra_key", "lora_path")
_OVERRIDING_IDS = frozenset({"truncate_prompt_tokens", "prompt_embeds", "messages", "input"})


@dataclass(slots=True)
class Job:
    request: web.BaseRequest
    headers: bytes
    body: bytes
    fields: bodies.Fields
    route: Route
    started_s: float | None  # until its added latency is noted
    token_ids: TokenIds | msgspec.Raw | None = None
    cache_salt: str | None = None
    num_tokens: int | None = None  # known once it has been placed by its tokens

    def usage_is_comparable(self) -> bool:
        return self.fields.keys().isdisjoint(_OWN_LOOKUP) or not any(
            (value := bodies.value_of(self.fields, name)) is not None and value is not False
            for name in _OWN_LOOKUP
        )


def check_path(path: str) -> None:
    """`path` is decoded, so this also sees the dots that an engine would see."""
    if not path.startswith("/v1/") or ".." in re.split(r"[/\\]", path):
        raise Refusal(404, "only /v1/ is served here; status and metrics are on the admin port")


class BodyReader:
    """Keeps each body, and all of them together, within their limits."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held_bytes = 0

    async def read(self, request: web.BaseRequest) -> bytes:
        """The body counts as held until `forget`. Raises Refusal."""
        self._check(request.content_length or 0)
        if "Expect" in request.headers and request.version >= HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        parts, num_bytes = [], 0
        try:
            while not request.content.at_eof():
                part = request.content.read_nowait() or await self._next_part(request)
                parts.append(part)
                num_bytes += len(part)
                self._held_bytes += len(part)
                self._check(num_bytes)
        except BaseException as error:
            self._held_bytes -= num_bytes
            if isinstance(error, web.RequestPayloadError):
                raise Refusal(400, "the body is not encoded as its headers say") from None
            raise
        return b"".join(parts)

    def forget(self, body: bytes) -> None:
        self._held_bytes -= len(body)

    async def _next_part(self, request: web.BaseRequest) -> bytes:
        try:
            async with asyncio.timeout(self._settings.client_timeout_s):
                return await request.content.readany()
        except TimeoutError:
            raise Refusal(408, "the body did not arrive in time") from None

    def _check(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._settings.max_body_bytes):
            raise Refusal(413, f"the body is over the limit of {limit} bytes")
        if self._held_bytes > self._settings.max_held_bytes:
            raise Refusal(429, "the gateway holds as many bytes as it may; try again shortly")


def job_of(request: web.BaseRequest, body: bytes, fleet: Fleet, now_s: float) -> Job:
    fields = bodies.fields_of(body)
    if fields is not None:
        model = bodies.value_of(fields, "model")
        if bodies.remove_reserved(fields):
            body = bodies.body_of(fields)
    elif request.path in PROMPT_PATHS or (body and request.content_type.endswith("json")):
        raise Refusal(400, "the body is not a JSON object")
    else:
        fields, model = {}, bodies.model_of_form(body)
    if not isinstance(model, str | None):
        raise Refusal(400, "`model` must be a string")
    route = fleet.route(model)
    if "lora_path" in fields and route.lora_name is None:  # SGLang's other way to name an adapter
        route = fleet.routes.get(f"{route.pool}:{bodies.value_of(fields, 'lora_path')}", route)
    headers = b"".join(
        [
            b"%b: %b\r\n" % pair
            for pair in request.raw_headers
            if pair[0].lower() not in _NOT_FORWARDED
        ]
    )
    return Job(request, headers, body, fields, route, now_s)


async def find_tokens(job: Job) -> None:
    """Token ids stay JSON for the router to parse: Python ints would cost ten times more."""
    fields = job.fields
    if "cache_salt" in fields and isinstance(salt := bodies.value_of(fields, "cache_salt"), str):
        job.cache_salt = salt
    prompt = fields.get("prompt")
    if prompt is not None and _starts_with_id(prompt) and _OVERRIDING_IDS.isdisjoint(fields):
        job.token_ids = prompt
    else:
        body = {name: bodies.value_of(fields, name) for name in fields}
        job.token_ids = await job.route.tokenizer.token_ids(body, len(job.body))
