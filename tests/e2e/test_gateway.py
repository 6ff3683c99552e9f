"""`kvevents gateway` and engines as processes, driven by the `openai` client."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

import aiohttp
import openai
import pytest

from tests.engine.models import write_tiny
from tests.engines import EngineProcess
from tests.gateways import GatewayProcess
from tests.support import eventually, free_port, wait_until
from tests.vocabulary import TEMPLATE, write_tokenizer

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@contextmanager
def together(*processes):
    with ExitStack() as stack:
        for each in processes:
            stack.callback(each.process.kill)
        yield [stack.enter_context(each) for each in processes]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engines(model):
    options = {"simulate": True, "model": model, "served_model_name": "m", "speedup": 20}
    with together(*(EngineProcess(dp_size=2, **options) for _ in range(2))) as engines:
        yield engines


def words(rng, count):
    return " ".join(f"{rng.getrandbits(24):x}" for _ in range(count))


def chat(gateway, messages, stream):
    """The reply, the usage and the response's headers."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    raw = gateway.client.chat.completions.with_raw_response.create(
        model="m", messages=messages, max_tokens=8, **options
    )
    if not stream:
        return raw.parse().choices[0].message.content, raw.parse().usage, raw.headers
    chunks = list(raw.parse())
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return text, chunks[-1].usage, raw.headers


def check_second_turns(gateway, seed):
    rng = random.Random(seed)
    ranks = set()
    for number in range(8):
        messages = [{"role": "user", "content": words(rng, 60)}]
        blocks_before = gateway.total("cached_blocks")
        reply, first, headers = chat(gateway, messages, stream=number % 2)
        num_blocks = (first.total_tokens - 1) // 16
        wait_until(lambda goal=blocks_before + num_blocks: gateway.total("cached_blocks") >= goal)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "And?"}]
        _, second, headers = chat(gateway, messages, stream=number % 2)
        cached_tokens = second.prompt_tokens_details.cached_tokens
        assert cached_tokens >= first.prompt_tokens // 16 * 16
        assert cached_tokens == int(headers["x-kvevents-cached-tokens"])
        num_blocks = (second.total_tokens - 1) // 16
        wait_until(lambda goal=blocks_before + num_blocks: gateway.total("cached_blocks") >= goal)
        ranks.add((headers["x-kvevents-engine"], headers["x-kvevents-rank"]))
    assert len(ranks) > 1
    assert gateway.total("delivered_tokens") == gateway.total("predicted_tokens")


def test_every_second_turn_finds_its_cache(engines):
    with GatewayProcess(*engines) as gateway:
        check_second_turns(gateway, seed=1)
        assert [model.id for model in gateway.client.models.list()] == ["m"]
        status = gateway.status()
    assert status["tokenizers"] == [{"model": "m", "source": "local", "reason": None}]
    assert (status["warnings"], status["fallbacks"]) == ([], {})


def test_a_wrong_template_is_named_and_costs_no_hits(engines, tmp_path):
    wrong = write_tokenizer(tmp_path, TEMPLATE.replace(": ", " says "))
    with GatewayProcess(*engines, options=["--tokenizer", wrong]) as gateway:
        check_second_turns(gateway, seed=2)
        assert gateway.status()["diagnoses"][0]["code"] == "tokenizer_mismatch"


def test_prefill_and_decode_give_a_single_engines_output(tmp_path):
    """With real weights, so that the output depends on the blocks that were handed over."""
    model = write_tiny("llama", tmp_path)
    options = {"model": model, "served_model_name": "m", "kv_transfer": "tcp://127.0.0.1:0"}
    with together(EngineProcess(**options), EngineProcess(**options)) as (prefill, decode):
        roles = ["--prefill", prefill.url, "--decode", decode.url]
        with GatewayProcess(options=roles) as gateway:
            for stream in (False, True):
                prompt = random.Random(stream).choices(range(256), k=200)
                body = {"model": "m", "prompt": prompt, "max_tokens": 20, "temperature": 0}
                streaming = {"stream": True, "stream_options": {"include_usage": True}}
                answer = gateway.client.completions.create(**body, **streaming if stream else {})
                chunks = list(answer) if stream else [answer]
                text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
                alone = prefill.call("/v1/completions", body | {"cache_salt": "afresh"})
                assert text == alone["choices"][0]["text"]
                assert chunks[-1].usage.prompt_tokens_details.cached_tokens >= 192
            assert gateway.status()["fallbacks"] == {}
        assert decode.metric("generation_tokens_total") == 40


async def post(session, gateway, body):
    async with session.post(f"{gateway.url}/v1/completions", json=body) as response:
        assert response.status == 200, await response.text()
        try:
            return await response.text()
        except aiohttp.ClientPayloadError:
            return None  # It had begun: the status came with the first token.


async def test_killing_an_engine_loses_no_request_that_had_not_begun_its_answer():
    pair = [EngineProcess(dp_size=2, speedup=1) for _ in range(2)]
    with together(*pair) as (doomed, _), GatewayProcess(*pair) as gateway:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            bodies = [
                {"prompt": [number] * 300, "max_tokens": 150, "stream": number % 2 == 0}
                for number in range(200)
            ]
            before = [asyncio.create_task(post(session, gateway, body)) for body in bodies[:100]]
            await eventually(lambda: doomed.metric("num_requests_running") >= 20)
            doomed.process.kill()
            doomed.process.wait()
            after = await asyncio.gather(*(post(session, gateway, body) for body in bodies[100:]))
            assert all(after)
            assert all((await asyncio.gather(*before))[1::2])
        with urlopen(f"{gateway.admin_url}/metrics") as response:
            assert b"kvevents_retries_total 0.0" not in response.read()
        wait_until(lambda: gateway.total("in_flight") == 0)


def test_sigterm_lets_answers_finish(engines):
    with GatewayProcess(*engines) as gateway:
        body = {"model": "m", "prompt": "Hello", "max_tokens": 500, "stream": True}
        stream = gateway.client.completions.create(**body)
        for engine in engines:
            engine.process.send_signal(signal.SIGSTOP)
        try:
            gateway.process.terminate()
            wait_until(lambda: not gateway.is_listening())
        finally:
            for engine in engines:
                engine.process.send_signal(signal.SIGCONT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.process.wait(20) == 0


async def run_conversations(gateways, seed):
    """Each turn goes through any of the gateways. Returns the hit rate and each rank's share."""
    usages, ranks = [], []

    async def converse(session, number):
        rng = random.Random(f"{seed} {number}")
        prompt = [seed * 100 + number % 6] * 512
        for _ in range(5):
            prompt += rng.choices(range(50_000), k=300)
            body = {"prompt": prompt, "max_tokens": 16}
            async with session.post(f"{rng.choice(gateways).url}/v1/completions", json=body) as r:
                usages.append((await r.json())["usage"])
                ranks.append((r.headers["x-kvevents-engine"], r.headers["x-kvevents-rank"]))

    async def user(session, first):
        for number in range(first, 72, 12):
            await converse(session, number)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(user(session, first) for first in range(12)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    shares = [ranks.count(rank) / len(ranks) for rank in set(ranks)]
    return cached / sum(usage["prompt_tokens"] for usage in usages), shares


async def test_three_replicas_hit_nearly_as_often_as_one():
    pair = [EngineProcess(dp_size=2, speedup=4, num_blocks=2048) for _ in range(2)]
    options = ["--poll-interval=0.25"]  # to match the engines' speed
    with (
        together(*pair),
        together(*(GatewayProcess(*pair, options=options) for _ in range(3))) as replicas,
    ):
        alone, _ = await run_conversations(replicas[:1], seed=1)
        shared, shares = await run_conversations(replicas, seed=2)
    assert alone > 0.7
    assert shared > alone - 0.03
    assert len(shares) == 4
    assert max(shares) < 0.5


def test_the_asgi_example_finds_the_cache(engines):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "examples.asgi_app:app", f"--port={port}"]
    environment = os.environ | {"ENGINES": ",".join(engine.url for engine in engines)}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def hit(messages):
        try:
            answer = client.chat.completions.create(model="m", messages=messages, max_tokens=1)
        except openai.APIConnectionError:
            return 0
        return answer.usage.prompt_tokens_details.cached_tokens

    def new_prompts_hit_on_their_second_try(rng=random.Random(3)):  # noqa: B008
        chats = [[{"role": "user", "content": words(rng, 60)}] for _ in range(5)]
        return not any(map(hit, chats)) and all(map(hit, chats))

    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) as app:
        try:
            wait_until(new_prompts_hit_on_their_second_try, 60)
        finally:
            app.terminate()
