import asyncio
import threading

import pytest

from kvevents.chat import ChatTokenizer
from kvevents.router.prompts import prompt_of
from kvevents.router.tokenizing import PromptTokenizer
from tests.router.gateway.support import ScriptedEngine
from tests.support import eventually
from tests.vocabulary import TEMPLATE, write_tokenizer

CHAT = {"messages": [{"role": "user", "content": "hello"}]}
TOOL = {"name": "f", "description": "d", "parameters": {}}
WITH_TOOLS = CHAT | {"tools": [{"type": "function", "function": TOOL}]}


@pytest.fixture
def load(tmp_path):
    return lambda template=TEMPLATE: ChatTokenizer.load(write_tokenizer(tmp_path, template))


@pytest.fixture
async def engine(load):
    """Its /tokenize follows TEMPLATE, and notes what it is asked."""
    engine, tokenizer = ScriptedEngine(events=False), load()
    engine.asked = []

    async def tokenize(body):
        engine.asked.append(body)
        encode = tokenizer.encode_chat if "messages" in body else tokenizer.encode_completion
        return encode(body).tolist()

    engine.tokenize = tokenize
    await engine.start()
    yield engine
    await engine.close()


async def text_of(tokenizer, body, vocabulary):
    return vocabulary.decode((await tokenizer.token_ids(body)).tolist(), skip_special_tokens=False)


@pytest.mark.parametrize(
    "body",
    [
        CHAT,
        WITH_TOOLS,
        CHAT | {"reasoning_effort": "none"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]},
        {"input": "hello", "instructions": "be brief"},
        {"prompt": "hello"},
        {"prompt": ["hello"]},
    ],
)
async def test_local_and_remote_tokens_agree(load, engine, body):
    async with PromptTokenizer(load()) as here, PromptTokenizer(timeout_s=10) as there:
        await there.add_engine(engine.url)
        assert (await here.token_ids(body)).tolist() == (await there.token_ids(body)).tolist()


async def test_a_responses_body_is_read_as_the_chat_it_stands_for(load):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "so"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "7"},
    ]
    body = {"instructions": "be brief", "input": items, "tools": [{"type": "function", **TOOL}]}
    async with PromptTokenizer(load()) as tokenizer:
        text = await text_of(tokenizer, body, tokenizer.local)
    assert text.startswith('<s>[{"type": "function", "function": {"name": "f"')
    assert text.endswith(
        '<s>system: be brief</s><s>user: hi</s><s>assistant: so{"name": "f", "arguments": {}}</s>'
        "<s>tool: 7</s><s>assistant: "
    )


def test_tokenize_is_asked_in_the_spelling_that_it_knows():
    given = {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]}
    [asked] = prompt_of({"messages": [given | {"reasoning_content": "b"}]})["messages"]
    assert (asked["content"], asked["reasoning"]) == ([{"type": "text", "text": "a"}], "b")


async def test_a_tokenizer_that_agrees_is_only_sampled(load, engine):
    async with PromptTokenizer(load()) as tokenizer:
        await tokenizer.add_engine(engine.url)
        for _ in range(400):
            await tokenizer.token_ids(CHAT)
            await asyncio.sleep(0)
        assert not tokenizer.mismatched
    assert 3 <= len(engine.asked) <= 6


async def test_only_the_kind_of_prompt_that_differs_goes_to_the_engine(load, engine, caplog):
    async with PromptTokenizer(load(TEMPLATE.replace("| tojson", "")), timeout_s=10) as tokenizer:
        await tokenizer.add_engine(engine.url)
        assert tokenizer.mismatched == {"tools"}
        assert await text_of(tokenizer, WITH_TOOLS, load()) == load().render_chat(WITH_TOOLS)
    assert caplog.text.count("tokenizer_mismatch") == 1


async def test_a_difference_that_only_real_requests_show_is_found_by_the_sample(load, engine):
    body = CHAT | {"chat_template_kwargs": {"enable_thinking": False}}
    async with PromptTokenizer(
        load(TEMPLATE.replace("no thinking", "")), timeout_s=10
    ) as tokenizer:
        await tokenizer.add_engine(engine.url)
        assert not tokenizer.mismatched
        await tokenizer.token_ids(body)
        await eventually(lambda: tokenizer.mismatched)
        assert (await text_of(tokenizer, body, load())).endswith("(no thinking)")


async def test_an_engine_that_hangs_costs_a_few_deadlines_and_then_none(engine):
    async def hang(body):
        engine.asked.append(body)
        await asyncio.Future()

    engine.tokenize = hang
    async with PromptTokenizer(timeout_s=0.01) as tokenizer:
        await tokenizer.add_engine(engine.url)
        assert [await tokenizer.token_ids(CHAT) for _ in range(50)] == [None] * 50
        assert tokenizer.fallbacks == {"timeout": 50}
    assert len(engine.asked) <= 4


async def test_a_long_prompt_does_not_hold_up_a_short_one(load):
    local, short_is_done = load(), threading.Event()
    encode = local.encode

    def encode_long_last(text, add_special_tokens):
        assert len(text) < 1000 or short_is_done.wait(10)
        return encode(text, add_special_tokens)

    local.encode = encode_long_last
    async with PromptTokenizer(local) as tokenizer:
        long = asyncio.create_task(tokenizer.token_ids({"prompt": "x" * 100_000}))
        await asyncio.sleep(0)
        assert len(await tokenizer.token_ids({"prompt": "short"})) == 5
        short_is_done.set()
        assert len(await long) == 100_000


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({}, "invalid"),
        ({"prompt": []}, "invalid"),
        ({"prompt": [-1]}, "invalid"),
        ({"prompt": 7}, "invalid"),
        ({"prompt": "\ud800"}, "invalid"),
        ({"messages": [None]}, "invalid"),
        ({"input": [{"type": "item_reference"}]}, "unknown_item"),
        ({"input": "and?", "previous_response_id": "1"}, "stored_conversation"),
        ({"messages": [], "input_ids": [1, 2]}, "own_tokens"),
    ],
)
async def test_a_body_without_tokens_is_counted_with_its_reason(load, body, reason):
    async with PromptTokenizer(load()) as tokenizer:
        assert await tokenizer.token_ids(body) is None
        assert tokenizer.fallbacks == {reason: 1}


async def test_the_tokenizer_that_an_engine_names_is_used_if_it_is_at_hand(tmp_path):
    async with PromptTokenizer() as tokenizer:
        await tokenizer.find_local(str(tmp_path / "absent"))
        assert tokenizer.local is None
        await tokenizer.find_local(write_tokenizer(tmp_path))
        assert len(await tokenizer.token_ids({"prompt": "hello"})) == 5
