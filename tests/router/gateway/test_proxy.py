import asyncio
import gzip
import json
import random

import pytest
from aiohttp import ClientSession, FormData, HttpVersion10, web
from yarl import URL

from tests.router.gateway.support import completion, placed, predicted, prompt
from tests.support import free_port
from tests.vocabulary import write_tokenizer


async def test_a_request_goes_to_the_rank_that_holds_its_prefix(stage):
    engines = await stage.engines(2, ranks=2)
    engines[1].store(prompt(1), rank=1)
    served = await stage.gateway(*engines)
    await served.knows(prompt(1), engines[1], 1)
    response = await served.post(completion(1))
    assert (placed(response), predicted(response)) == ((engines[1].url, 1), 40)
    assert [seen.rank for seen in engines[1].seen] == [1]


async def test_ranks_on_another_host_are_followed_and_silent_ones_are_shown(stage):
    engine = await stage.engine(ranks=2)
    engine.ranks = 4
    engine.publishers += [engine.publisher(rank, "127.0.0.2") for rank in (2, 3)]
    engine.store(prompt(1), rank=3)
    served = await stage.gateway(engine)
    await served.knows(prompt(1), engine, 3)
    await served.post(completion(1))
    assert engine.seen[0].headers["X-data-parallel-rank"] == "3"
    ranks = (await served.status())["ranks"]
    assert [(rank["rank"], rank["cached_blocks"]) for rank in ranks] == list(
        enumerate([0, 0, 0, 10])
    )


async def test_bodies_and_headers_pass_unchanged(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    body = b'{ "prompt" : [1,  2], "unknown": 1.50, "text": "\\u00e9" }'
    headers = {"Authorization": "Bearer k", "X-Request-Id": "7", "Content-Type": "application/json"}
    response = await served.post(None, "/v1/completions?a=%20b", data=body, headers=headers)
    [seen] = engine.seen
    assert (seen.path, seen.body) == ("/v1/completions?a=%20b", body)
    assert all(seen.headers[name] == value for name, value in headers.items())
    assert await response.json() == {"choices": [{"text": "hi"}], "usage": None}


@pytest.mark.parametrize("options", [{}, {"version": HttpVersion10}])
async def test_a_stream_is_passed_on_as_it_arrives(stage, options):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    engine.gate.clear()
    async with ClientSession(**options) as session:
        response = await session.post(f"{served.url}/v1/completions", json=completion(stream=True))
        assert response.content_type == "text/event-stream"
        assert (
            await response.content.readuntil(b"\n\n") == b'data: {"choices": [{"text": "hi"}]}\n\n'
        )
        engine.gate.set()
        assert (await response.read()).endswith(b"null}\n\ndata: [DONE]\n\n")


async def test_long_compressed_and_expected_bodies_and_long_answers_arrive_whole(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)

    async def echo(request, seen):
        return web.Response(body=seen.body)

    engine.answer = echo
    body = json.dumps({"input": list(range(500_000))}).encode()
    for options in (
        {"data": gzip.compress(body, 1), "headers": {"Content-Encoding": "gzip"}},
        {"data": b"{}", "expect100": True},
    ):
        response = await served.post(None, "/v1/embeddings", **options)
        assert await response.text() == (body.decode() if "headers" in options else "{}")
    assert (await served.session.head(f"{served.url}/v1/anything")).status == 200


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages"])
@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": [1], "kv_transfer_params": {"remote_host": "x"}, "routed_dp_rank": 1}',
        b'{"prompt": [1], "disagg_prefill_dp_rank": 1}',
        b'{"prompt": [1], "kv_transfer_param\\u0073": {"remote_host": "x"}}',
        b'\xef\xbb\xbf{"prompt": [1], "top_p": NaN, "kv_transfer_params": {"remote_host": "x"}}',
        '{"prompt": [1], "kv_transfer_params": {"remote_host": "x"}}'.encode("utf-16"),
        b'{"prompt": [1], "vllm_xargs": {"kv_transfer_params": "remote_host"}}',
    ],
)
async def test_a_client_cannot_set_the_rank_or_a_transfer(stage, path, body):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    await served.post(None, path, data=body, headers={"X-Data-Parallel-Rank": "7"})
    [seen] = engine.seen
    assert seen.headers.getall("X-data-parallel-rank") == ["0"]
    assert seen.json["prompt"] == [1]
    assert b"remote_host" not in seen.body
    assert b"dp_rank" not in seen.body


async def test_nothing_outside_v1_is_forwarded(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    for path in (
        "/reset_prefix_cache",
        "/v1/../sleep",
        "/v1/%2e%2e/sleep",
        "/v1/..%2fsleep",
        "/v1x",
    ):
        response = await served.session.post(URL(served.url + path, encoded=True))
        assert response.status == 404, path
    assert engine.seen == []


async def test_bad_bodies_get_errors_that_name_the_cause(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine, max_body_bytes=200_000)

    async def endless():
        for _ in range(30):
            yield b" " * 10_000

    for data, status, cause in [
        (b"{", 400, "JSON object"),
        (b"[1]", 400, "JSON object"),
        (b'{"a":' + b"[" * 100_000, 400, "JSON object"),
        (b'{"model": 7}', 400, "`model`"),
        (b" " * 200_001, 413, "200000 bytes"),
        (endless(), 413, "200000 bytes"),
    ]:
        response = await served.post(None, data=data)
        assert response.status == status
        assert cause in (await response.json())["error"]["message"]
    assert engine.seen == []


async def test_what_cannot_be_tokenized_is_served_and_counted_with_its_reason(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for body in (
        {"prompt": "text"},
        {"prompt": [[1], [2]]},
        {"prompt": [1, "x"]},
        {"prompt": [1], "truncate_prompt_tokens": 1},
        {"messages": [image]},
    ):
        assert (await served.post(body)).status == 200
    reasons = ["no_tokenizer", "batch", "invalid", "truncated", "multimodal"]
    assert (await served.status())["fallbacks"] == dict.fromkeys(reasons, 1)


async def test_no_json_body_breaks_the_gateway(stage, tmp_path):
    served = await stage.gateway(await stage.engine(), tokenizer=write_tokenizer(tmp_path))
    rng = random.Random(0)
    names = ["prompt", "messages", "input", "tools", "cache_salt", "chat_template_kwargs", "n"]
    names += ["role", "content", "type", "text", "function", "tool_calls", "reasoning", "\ud800"]
    names += ["vllm_xargs", "kv_transfer_params", "continue_final_message", "echo"]
    atoms = [None, True, 0, -1, 2**32, 10**30, 1.5, float("nan"), "", "text", "user", "\ud800"]

    def fields(depth):
        return {rng.choice(names): value(depth) for _ in range(rng.randrange(4))}

    def value(depth):
        if depth == 0 or (draw := rng.random()) < 0.3:
            return rng.choice(atoms)
        if draw < 0.7:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {"role": "assistant", "content": "text"} | fields(depth - 1)

    for _ in range(1000):
        body = {rng.choice(names[:3]): value(3)} | fields(2)
        assert (await served.post(body)).status == 200, body
    assert sum(rank["requests"] for rank in (await served.status())["ranks"]) > 50
    assert served.bookings() == 0


async def test_several_models_and_adapters_share_one_address(stage):
    plain, tuned = await stage.engine(), await stage.engine(adapters=["tuned"])
    other = await stage.engine(model="other")
    plain.store(prompt(1))
    tuned.store(prompt(1, 8), lora_name="tuned")
    served = await stage.gateway(plain, tuned, other)
    await served.knows(prompt(1), plain, model="m")
    await served.knows(prompt(1), tuned, model="m", lora_name="tuned")
    for model, engine, cached in [("m", plain, 40), ("tuned", tuned, 8), ("other", other, 0)]:
        response = await served.post(completion(1, model=model))
        assert (placed(response)[0], predicted(response)) == (engine.url, cached)
    for seed, name in enumerate(["tuned", "m:tuned"] * 2, start=2):
        assert placed(await served.post(completion(seed, model=name)))[0] == tuned.url
    response = await served.post(completion(1, lora_path="tuned"))
    assert placed(response)[0] == tuned.url
    form = FormData({"model": "other"}, default_to_multipart=True)
    assert placed(await served.post(None, "/v1/audio/transcriptions", data=form))[0] == other.url
    assert (await served.post(completion(model="absent"))).status == 404
    listed = await (await served.session.get(f"{served.url}/v1/models")).json()
    assert sorted(card["id"] for card in listed["data"]) == ["m", "other", "tuned"]


async def test_a_request_for_a_model_that_is_away_reaches_no_other(stage):
    engine, port = await stage.engine(), free_port()
    served = await stage.gateway(engine, f"http://127.0.0.1:{port}")
    assert (await served.post(completion(model="late"))).status == 503
    late = await stage.engine(model="late", port=port)
    await served.sees(late, "ready")
    assert placed(await served.post(completion(model="late")))[0] == late.url
    await served.admin("DELETE", "/engines", {"url": late.url})
    assert (await served.post(completion(model="late"))).status == 503
    assert engine.seen == []


async def test_a_salt_keeps_caches_apart(stage):
    engine = await stage.engine()
    engine.store(prompt(1))
    served = await stage.gateway(engine)
    await served.knows(prompt(1), engine)
    assert predicted(await served.post(completion(1, cache_salt="tenant"))) == 0


async def test_an_engine_without_events_still_gets_prefix_affinity(stage):
    served = await stage.gateway(*await stage.engines(2, ranks=2, events=False))
    bodies = [{"prompt": prompt(seed, 900)} for seed in range(8)]
    first = [placed(response) for response in await asyncio.gather(*map(served.post, bodies))]
    assert len(set(first)) == 4
    assert [placed(await served.post(body)) for body in reversed(bodies)] == first[::-1]


async def test_sockets_can_be_named_for_an_engine_that_does_not_advertise_them(stage):
    engine = await stage.engine()
    engine.store(prompt(1))
    source = await stage.engine(events=False)
    live, replay = engine.publishers[0].endpoint, engine.publishers[0].replay_endpoint
    served = await stage.gateway(f"{source.url}/v1/,events={live.split(':')[-1]},replay={replay}")
    await served.knows(prompt(1), source)


async def test_the_gateways_key_is_never_lent_to_a_client(stage):
    engine = await stage.engine()
    engine.api_key = "secret"
    locked_out = await stage.gateway(engine)
    assert "API key" in (await locked_out.status())["engines"][0]["reason"]
    served = await stage.gateway(engine, api_key="secret")
    refused = await served.post(completion())
    assert refused.status == 401
    assert "x-kvevents-cached-tokens" not in refused.headers
    assert (await served.session.get(f"{served.url}/v1/models")).status == 401
    assert (await served.post(completion(), headers={"Authorization": "Bearer secret"})).ok


async def test_prefill_goes_by_cache_and_hands_over_to_decode(stage):
    prefills, decode = await stage.engines(2), await stage.engine()
    handle = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}

    async def hold_blocks(request, seen):
        return web.json_response({"choices": [], "kv_transfer_params": handle})

    prefills[1].answer = hold_blocks
    prefills[1].store(prompt(1))
    served = await stage.gateway(decode, prefill=prefills)
    await served.knows(prompt(1), prefills[1], model="m (prefill)")
    body = completion(1, stream=True, stream_options={}, max_tokens=9, min_tokens=5)
    response = await served.post(body | {"kv_transfer_params": {"remote_host": "x"}})
    transfer = {"do_remote_decode": True, "do_remote_prefill": False}
    assert prefills[1].seen[0].json == completion(
        1, stream=False, max_tokens=1, kv_transfer_params=transfer
    )
    assert decode.seen[0].json == body | {"kv_transfer_params": handle}
    assert response.headers["x-kvevents-prefill-engine"] == prefills[1].url
    assert (placed(response), predicted(response)) == ((decode.url, 0), 40)

    for engine in prefills:
        await engine.kill()
    assert (await served.post(body)).ok
    assert decode.seen[1].json == body
    assert (await served.status())["fallbacks"] == {"no_prefill": 1}
    assert served.bookings() == 0


@pytest.mark.parametrize(("has_page", "source"), [(True, "local"), (False, "engine")])
async def test_sglang_names_its_tokenizer_on_a_page_of_its_own(stage, tmp_path, has_page, source):
    async def model_info(request, seen):
        assert seen.path == "/model_info"
        return web.json_response({"tokenizer_path": str(tmp_path)} if has_page else {})

    write_tokenizer(tmp_path)
    engine = await stage.engine()
    engine.owner, engine.answer = "sglang", model_info
    status = await (await stage.gateway(engine)).status()
    assert status["engines"][0]["state"] == "ready"
    assert status["tokenizers"][0]["source"] == source
