"""A LiteLLM callback that narrows a model group to the deployment that holds the prefix."""

import asyncio
import time
import uuid
import weakref
from collections.abc import Coroutine, Mapping
from contextvars import ContextVar
from typing import Any

from litellm.integrations.custom_logger import CustomLogger

from kvevents.chat import ChatTokenizer
from kvevents.router import Placement
from kvevents.router.adapters.bookings import BOOKING_TTL_S, Bookings, Query
from kvevents.router.tokenizing import DEFAULT_TIMEOUT_S, PromptTokenizer
from kvevents.web import base_url

_RANK_HEADER = "x-data-parallel-rank"
_FORGET_AFTER_S = 3600  # LiteLLM does not say when a deployment is deleted.

Deployment = dict[str, Any]


class CacheAwareFilter(CustomLogger):  # type: ignore[misc]
    """Acts on groups whose deployments are all `hosted_vllm/`, or set `model_info.kvevents`."""

    def __init__(
        self,
        tokenizer: str | None = None,
        booking_ttl_s: float = BOOKING_TTL_S,
        tokenize_timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        super().__init__()
        self._tokenize_timeout_s = tokenize_timeout_s
        # LiteLLM reports ends to only one of the callbacks whose public attributes are equal.
        self.instance_id = uuid.uuid4().hex
        self.bookings = Bookings(booking_ttl_s)
        # A call has no id yet when it is filtered. In a list, so that taking the placement out
        # also takes it from any copy of the context.
        self._chosen: ContextVar[list[Placement]] = ContextVar("kvevents_chosen")
        self._calls: dict[str, Placement] = {}  # dropping a placement releases it
        self._local = ChatTokenizer.load(tokenizer) if tokenizer else None
        self._tokenizers: dict[str, PromptTokenizer] = {}  # by model group
        self._last_offered: dict[str, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def async_filter_deployments(
        self,
        model: str,
        healthy_deployments: list[Deployment],
        messages: list[Any] | None,
        request_kwargs: dict[str, Any] | None = None,
        parent_otel_span: Any = None,
    ) -> list[Deployment]:
        deployments = healthy_deployments
        if request_kwargs is None or not deployments or not all(map(_is_engine, deployments)):
            return deployments
        offered = {_url_of(each["litellm_params"]): each for each in deployments}
        tokenizer = self._follow(model, offered)
        body = request_kwargs | (request_kwargs.get("extra_body") or {})
        lora_name = deployments[0].get("model_info", {}).get("lora_name")
        query = Query(await tokenizer.token_ids(body), lora_name, body.get("cache_salt"))
        placement = self.bookings.place(offered, query)
        self._chosen.set([placement])
        return [offered[placement.engine]]

    async def async_pre_call_deployment_hook(
        self, kwargs: dict[str, Any], call_type: Any
    ) -> dict[str, Any] | None:
        """Keep the placement for as long as the call lasts, and pin the rank."""
        chosen = self._chosen.get(None)
        placement = chosen.pop() if chosen else None
        if placement is None or placement.engine != _url_of(kwargs):
            return None
        call_id = kwargs["litellm_call_id"]
        self._calls[call_id] = placement
        # No hook reports a cancelled call or a closed stream, but this object goes with them.
        weakref.finalize(kwargs["litellm_logging_obj"], self._drop, call_id)
        if not placement.has_events:  # its ranks are unknown, so it spreads requests itself
            return None
        given = kwargs.get("extra_headers") or {}
        headers = {name: value for name, value in given.items() if name.lower() != _RANK_HEADER}
        return kwargs | {"extra_headers": headers | {_RANK_HEADER: str(placement.rank)}}

    async def async_log_success_event(
        self, kwargs: dict[str, Any], response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        if placement := self._calls.pop(kwargs["litellm_call_id"], None):
            placement.served()
            placement.release()

    async def async_log_failure_event(
        self, kwargs: dict[str, Any], response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        self._drop(kwargs.get("litellm_call_id", ""))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for tokenizer in self._tokenizers.values():
            await tokenizer.close()
        self.bookings.router.close()

    def _drop(self, call_id: str) -> None:
        self._calls.pop(call_id, None)

    def _follow(self, group: str, offered: dict[str, Deployment]) -> PromptTokenizer:
        now = time.monotonic()
        for url, deployment in offered.items():
            params = deployment["litellm_params"]
            if group not in self._tokenizers:
                self._tokenizers[group] = self._new_tokenizer(params)
            self.bookings.follow(url, url=url, api_key=params.get("api_key"))
            self._last_offered[url] = now
            if url not in self._tokenizers[group].urls:
                self._start(self._tokenizers[group].add_engine(url))
        for url in set(self._tokenizers[group].urls) - offered.keys():
            self._tokenizers[group].remove_engine(url)
        for url in [url for url, at in self._last_offered.items() if now - at > _FORGET_AFTER_S]:
            del self._last_offered[url]
            self.bookings.forget(url)
        return self._tokenizers[group]

    def _new_tokenizer(self, params: Mapping[str, Any]) -> PromptTokenizer:
        served_name = params["model"].partition("/")[2]
        tokenizer = PromptTokenizer(
            self._local,
            model=served_name,
            api_key=params.get("api_key"),
            timeout_s=self._tokenize_timeout_s,
        )
        if self._local is None:
            self._start(tokenizer.find_local(served_name))
        return tokenizer

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _is_engine(deployment: Deployment) -> bool:
    params = deployment["litellm_params"]
    is_vllm = params["model"].startswith("hosted_vllm/")
    return bool(
        params.get("api_base") and deployment.get("model_info", {}).get("kvevents", is_vllm)
    )


def _url_of(params: Mapping[str, Any]) -> str:
    return base_url(str(params.get("api_base")))
