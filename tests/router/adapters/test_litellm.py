"""LiteLLM pins an older tokenizers, so this runs in a venv of its own: see docs/adapters.md."""

import asyncio
import os

import pytest

from tests.engines import EngineProcess
from tests.support import eventually

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # It would fetch one on import.
litellm = pytest.importorskip("litellm")

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def engines():
    first, second = EngineProcess(dp_size=2), EngineProcess(dp_size=2)
    with first, second:
        yield first, second


@pytest.fixture
async def callback(monkeypatch):
    from kvevents.router.adapters.litellm import CacheAwareFilter

    callback = CacheAwareFilter(tokenize_timeout_s=20)
    monkeypatch.setattr(litellm, "callbacks", [callback])
    yield callback
    await callback.close()


@pytest.fixture
def router(engines, callback):
    params = [{"model": "hosted_vllm/simulated", "api_base": f"{e.url}/v1"} for e in engines]
    return litellm.Router([{"model_name": "chat", "litellm_params": each} for each in params])


def total(callback, field):
    return sum(getattr(rank, field) for rank in callback.bookings.router.status())


async def in_flight(callback, wanted):
    await eventually(lambda: total(callback, "in_flight") == wanted)


async def test_a_repeated_chat_returns_to_its_rank(router, callback):
    async def cached_tokens(number):
        messages = [{"role": "user", "content": f"{number} is the number. " * 20}]
        answer = await router.acompletion("chat", messages, max_tokens=2)
        return answer.usage.prompt_tokens_details.cached_tokens

    await cached_tokens(0)
    await eventually(
        lambda: [rank.state for rank in callback.bookings.router.status()] == ["live"] * 4
    )
    assert max(await asyncio.gather(*map(cached_tokens, range(1, 9)))) < 32
    await eventually(lambda: total(callback, "cached_blocks") >= 9 * 20)
    await eventually(lambda: all(rank.cached_blocks for rank in callback.bookings.router.status()))
    assert min([await cached_tokens(number) for number in range(1, 9)]) > 300
    await in_flight(callback, 0)


async def test_a_failed_call_is_released(router, callback):
    with pytest.raises(litellm.BadRequestError):
        await router.acompletion("chat", HELLO, max_tokens=-1)
    await in_flight(callback, 0)


async def test_a_closed_stream_is_released(router, callback):
    stream = await router.acompletion("chat", HELLO, stream=True, **ENDLESS)
    await anext(stream)
    assert total(callback, "in_flight") == 1
    await stream.aclose()
    del stream
    await in_flight(callback, 0)


async def test_calls_that_share_metadata_are_each_booked_until_cancelled(router, callback):
    metadata = {"team": "search"}
    calls = [
        asyncio.create_task(router.acompletion("chat", HELLO, metadata=metadata, **ENDLESS))
        for _ in range(6)
    ]
    await eventually(lambda: len(callback._calls) == 6)
    while calls:
        await in_flight(callback, len(calls))
        calls.pop().cancel()
    await in_flight(callback, 0)


async def test_other_providers_are_left_alone(callback):
    offered = [{"litellm_params": {"model": "azure/x", "api_base": "http://127.0.0.1:1"}}] * 2
    assert await callback.async_filter_deployments("x", offered, [], {}) == offered
    assert callback.bookings.engines == {}
