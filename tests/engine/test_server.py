import json
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from click.testing import CliRunner

from kvevents import AllBlocksCleared, Received, Subscriber
from kvevents.cli.main import main
from tests.engine.models import NUM_GOLDEN_TOKENS, SMOL
from tests.engines import EngineProcess
from tests.support import SHARED, needs_shared, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello there, how are you on this fine day?"}]


@pytest.fixture(scope="module")
def engine():
    with EngineProcess(dp_size=2, num_blocks=2048, kv_transfer="tcp://127.0.0.1:0") as engine:
        yield engine
        assert engine.stop() == 0
        assert "Traceback" not in engine.log


@pytest.fixture(scope="module")
def smol():
    options = {"served_model_name": "smol", "block_size": 32, "num_blocks": 64, "dtype": "float32"}
    with EngineProcess(model=SMOL, **options) as engine:
        yield engine


def client_of(engine):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", max_retries=0)


def test_a_real_model_says_what_transformers_says(smol, golden):
    chat = client_of(smol).chat.completions
    options = {"model": "smol", "temperature": 0, "max_tokens": NUM_GOLDEN_TOKENS}
    extras = {"ignore_eos": True, "return_token_ids": True}
    for messages, tokens, text in zip(
        golden["chats"], golden["smol"], golden["smol_texts"], strict=True
    ):
        [choice] = chat.create(messages=messages, extra_body=extras, **options).choices
        assert (choice.token_ids, choice.message.content) == (tokens, text)
    answer = chat.create(messages=golden["chats"][1], **options)
    assert answer.usage.prompt_tokens_details.cached_tokens == 32
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )


def test_the_openai_client_streams_three_choices_that_a_seed_repeats(smol, golden):
    chat = client_of(smol).chat.completions
    options = {"model": "smol", "messages": golden["chats"][0], "n": 3, "seed": 1, "stop": " the"}
    options |= {"temperature": 1.2, "top_p": 0.9, "max_tokens": 14}
    whole = chat.create(**options)
    *chunks, last = chat.create(stream=True, stream_options={"include_usage": True}, **options)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    with pytest.raises(openai.BadRequestError, match="from 0 to 49151"):
        client_of(smol).completions.create(model="smol", prompt=[49152])


@needs_shared
def test_cached_tokens_are_vllms_under_eviction():
    lines = (SHARED / "captures" / "vllm-0.32-eviction.requests.jsonl").read_text().splitlines()
    recorded = [line for line in map(json.loads, lines) if line["prompt_token_ids"]]
    with EngineProcess(served_model_name="smol", block_size=32, num_blocks=64) as engine:
        usages = [engine.call(line["path"], line["body"])["usage"] for line in recorded]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert hits == [line["cached_tokens"] for line in recorded]


def test_ranks_and_salts_have_their_own_caches(engine):
    prompt = list(range(1000, 1040))
    assert [engine.cached_tokens(prompt, rank) for rank in (0, 0, 1)] == [0, 32, 0]
    assert [engine.cached_tokens(prompt, 0, cache_salt=salt) for salt in "aab"] == [0, 32, 0]
    assert engine.open("/v1/completions", {"prompt": prompt}, rank=2).status == 400


def test_a_chats_next_turn_hits_its_last_prompt_and_reply(engine):
    body = {"messages": HELLO, "max_tokens": 40, "return_token_ids": True}
    first = engine.call("/v1/chat/completions", body, rank=0)
    assert first["prompt_token_ids"] == engine.call("/tokenize", {"messages": HELLO})["tokens"]
    body["messages"] = [*HELLO, first["choices"][0]["message"], *HELLO]
    usage = engine.call("/v1/chat/completions", body, rank=0)["usage"]
    num_computed = first["usage"]["total_tokens"] - 1
    assert usage["prompt_tokens_details"]["cached_tokens"] == num_computed // 16 * 16


def test_children_end_at_different_times_and_the_parent_with_the_last(engine):
    client = client_of(engine)
    [model] = client.models.list()
    answer = client.completions.create(
        model=model.id, prompt="x", n=3, seed=0, stop=".", max_tokens=99
    )
    assert [choice.text for choice in answer.choices] == [
        "This reply is simulated"[n:] for n in range(3)
    ]
    assert [choice.stop_reason for choice in answer.choices] == ["."] * 3
    assert answer.usage.completion_tokens == 24 + 23 + 22


def test_a_client_that_reads_late_loses_nothing(engine):
    prompt = [2**30] * 15_000  # Each choice's first chunk repeats it, which fills every buffer.
    body = {"prompt": prompt, "n": 100, "seed": 0, "max_tokens": 100, "return_token_ids": True}
    body["stop_token_ids"] = [0]  # which makes the simulation take one token a step
    total = engine.metric("generation_tokens_total") + 100 * 100
    with engine.open("/v1/completions", body | {"stream": True}) as stream:
        wait_until(lambda: engine.metric("generation_tokens_total") >= total)
        parts = [json.loads(line[6:])["choices"][0] for line in stream if b"{" in line]
    assert max(len(part["token_ids"]) for part in parts) > 20
    for choice in engine.call("/v1/completions", body)["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert (own[0]["prompt_token_ids"], own[-1]["finish_reason"]) == (prompt, "length")


def test_a_reset_is_published_at_once_by_every_idle_rank(engine):
    with Subscriber(engine.url) as subscriber:
        wait_until(lambda: engine.call("/reset_prefix_cache", {})["success"])
        cleared = set()
        while len(cleared) < 2:
            item = subscriber.get(timeout_s=10)
            assert item is not None
            if isinstance(item, Received) and item.batch.events == [AllBlocksCleared()]:
                cleared.add(item.rank)


def test_metrics_have_vllms_names(engine):
    before = engine.metric("prefix_cache_hits_total")
    for _ in range(2):
        engine.complete([77] * 20, rank=1)
    assert engine.metric("prefix_cache_hits_total") == before + 16
    info = 'vllm:cache_config_info{block_size="16",enable_prefix_caching="True",engine="1",'
    info += 'kv_cache_size_tokens="32768",num_gpu_blocks="4096"} 1.0'
    assert info in engine.open("/metrics").read().decode()


def test_after_any_mix_of_hang_ups_no_block_stays_referenced(engine):
    def hang_up(seed):
        rng = random.Random(seed)
        body = {"prompt": [seed % 3] * rng.randint(1, 3000), "max_tokens": 25_000}
        body |= {"n": rng.randint(1, 4), "stream": rng.random() < 0.7}
        data = json.dumps(body).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(data)
        with socket.create_connection(("127.0.0.1", engine.port)) as connection:
            connection.sendall((head + data)[: rng.choice([None, None, None, -5])])
            connection.settimeout(rng.uniform(0.001, 0.05))
            try:
                while rng.random() < 0.8:
                    connection.recv(500)
            except TimeoutError:
                pass

    before = engine.metric("generation_tokens_total")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(hang_up, range(120)))
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    wait_until(lambda: not any(map(engine.metric, names)))
    assert 0 < engine.metric("generation_tokens_total") - before < 25_000


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"prompt": "\xff"}', "not a JSON object"),
        pytest.param(b'{"a":' * 100_000, "not a JSON object", id="nested"),
        ({"prompt": None}, "one text or one list"),
        ({"prompt": ["a", "b"]}, "one text or one list"),
        ({"prompt": [1.5]}, "one text or one list"),
        ({"prompt": [2**63]}, "one text or one list"),
        ({"prompt": [-1]}, "token ids must be"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1] * 40_000}, "maximum context length"),
        ({"max_tokens": 10**9}, "maximum context length"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"n": 2, "temperature": 0}, "greedy"),
        ({"n": 10**6}, "$.n"),
        ({"stop": [""]}, "stop"),
        ({"logprobs": 2}, "not supported"),
        ({"kv_transfer_params": {"do_remote_prefill": True}}, "unchanged"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(engine, body, cause):
    body = body if isinstance(body, bytes) else {"prompt": "x"} | body
    response = engine.open("/v1/completions", body)
    error = json.load(response)["error"]
    assert (response.status, error["code"], error["type"]) == (400, 400, "BadRequestError")
    assert cause in error["message"]
    assert engine.complete("x")["choices"][0]["text"] == "T"


@pytest.mark.parametrize("messages", [None, [], "hi", [3], [{}], [{"role": "user", "content": 3}]])
def test_bad_messages_get_a_400(engine, smol, messages):
    for server in engine, smol:
        assert server.open("/v1/chat/completions", {"messages": messages}).status == 400


def test_an_unknown_model_or_path_gets_a_404(engine):
    for path in "/v1/completions", "/v1/nothing":
        assert json.load(engine.open(path, {"model": "other"}))["error"]["code"] == 404


def test_sigterm_ends_open_streams_with_an_error():
    with EngineProcess(speedup=1) as engine:
        stream = engine.open("/v1/completions", {"prompt": "x", "max_tokens": 9999, "stream": True})
        assert engine.stop() == 0
        assert b"shutting down" in stream.read()


def test_simulating_imports_nothing_heavy():
    code = "import sys, kvevents.engine.server.launch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "numba", "ray", "tokenizers", "jinja2"}.isdisjoint(modules)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "--simulate"),
        ("--model {tiny} --speedup 2", 2, "only with --simulate"),
        ("--model {tiny} --tp-size 4", 1, "2 KV heads; choose from 1, 2"),
        ("--model {tiny} --pp-size 4", 1, "3 layers"),
        ("--model {tiny} --max-model-len 2000", 1, "1024 positions"),
        ("--simulate --port {port}", 1, "choose another --host or --port"),
        ("--simulate --events tcp://127.0.0.1:{port}", 1, "in use"),
        ("--simulate --kv-transfer tcp://127.0.0.1:{port}", 1, "in use"),
        ("--simulate --kv-transfer ipc://x", 1, "tcp endpoint"),
    ],
)
def test_the_command_refuses_what_cannot_work(arguments, status, cause, tiny, engine):
    arguments = arguments.format(tiny=tiny["llama"], port=engine.port).split()
    result = CliRunner().invoke(main, ["engine", "--port", "0", *arguments])
    assert result.exit_code == status
    assert cause in result.output
