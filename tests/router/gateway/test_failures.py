import asyncio
import json
import random
import socket

import aiohttp
import pytest
from aiohttp import web

from tests.router.gateway.support import completion, placed, prompt
from tests.support import eventually, free_port


async def send_raw(served, body, receive_buffer=None):
    """A client that does nothing by itself, not even read."""
    sock = socket.socket()
    if receive_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    sock.connect(("127.0.0.1", served.port))
    reader, writer = await asyncio.open_connection(sock=sock)
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(data)
    writer.write(head + data)
    return reader, writer


async def test_hang_ups_while_tokenizing_before_headers_and_mid_stream_leave_nothing(stage):
    engine = await stage.engine(ranks=2)
    tokenizing = []

    async def hang(body):
        tokenizing.append(body)
        try:
            await asyncio.Future()
        finally:
            tokenizing.remove(body)

    engine.tokenize = hang
    engine.gate.clear()
    served = await stage.gateway(engine)
    bodies = [{"prompt": "text"}] * 50
    bodies += [completion(seed, stream=seed % 2 == 0) for seed in range(450)]
    clients = [await send_raw(served, body) for body in bodies]
    await eventually(lambda: (len(tokenizing), engine.num_running) == (50, 450))
    assert served.bookings() == 450
    for _, writer in clients:
        writer.close()
    await eventually(lambda: not (tokenizing or engine.num_running or served.bookings()))
    assert (await served.status())["in_flight"] == 0


async def test_a_thousand_streams_with_random_hang_ups_leave_no_booking(stage):
    engines = await stage.engines(2, ranks=2)
    served = await stage.gateway(*engines)
    rng = random.Random(0)

    async def tick(request, seen):
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(b"data: 0\n\n")
        await all_open.wait()
        for _ in range(4):
            await asyncio.sleep(rng.random() * 0.02)
            await stream.write(b"data: 1\n\n")
        return stream

    async def client(seed):
        async with served.open(completion(seed % 300, stream=True)) as response:
            for _ in range(rng.randrange(1, 8)):
                await response.content.readuntil(b"\n\n")
                await all_open.wait()

    all_open = asyncio.Event()
    for engine in engines:
        engine.answer = tick
    clients = asyncio.gather(*map(client, range(1000)))
    await eventually(lambda: sum(engine.num_running for engine in engines) == 1000, 60)
    assert served.bookings() == 1000
    all_open.set()
    await clients
    await eventually(lambda: not served.bookings() and not any(e.num_running for e in engines))


async def test_counts_stay_exact_across_health_checks_and_a_remove_and_re_add(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    engine.gate.clear()
    paths = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
    streams = [await served.open(completion(stream=True), path) for path in paths]

    async def reaches(state):
        await served.sees(engine, state)
        assert served.bookings() == (await served.status())["in_flight"] == 4

    engine.health = 503
    await reaches("ejected")
    engine.health = 200
    await reaches("ready")
    await served.admin("DELETE", "/engines", {"url": engine.url})
    await reaches("leaving")
    await served.admin("POST", "/engines", {"url": engine.url})
    await reaches("ready")
    engine.gate.set()
    for stream in streams:
        assert (await stream.read()).endswith(b"[DONE]\n\n")
    assert served.bookings() == 0


async def refuse(request, seen):
    return web.json_response({"error": "engine is dead"}, status=500)


async def drop_after_headers(request, seen):
    stream = web.StreamResponse()
    await stream.prepare(request)
    request.transport.close()
    return stream


async def fail_in_stream(request, seen):
    stream = web.StreamResponse()
    await stream.prepare(request)
    await stream.write(b'data: {"error": {"message": "dead", "code": 500}}\n\n')
    return stream


async def talk_nonsense(request, seen):
    request.transport.write(b"nonsense\r\n")
    await asyncio.Future()


@pytest.mark.parametrize("failure", [refuse, drop_after_headers, fail_in_stream, talk_nonsense])
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(stage, failure):
    broken, sound = await stage.engine(ranks=4), await stage.engine()
    broken.answer = failure
    broken.store(prompt(1))
    served = await stage.gateway(broken, sound)
    await served.knows(prompt(1), broken)
    response = await served.post(completion(1, stream=True))
    assert broken.seen
    assert placed(response)[0] == sound.url
    assert (await response.text()).endswith("[DONE]\n\n")
    assert served.bookings() == 0


async def test_when_every_attempt_fails_the_client_sees_the_engines_error(stage):
    engine = await stage.engine(ranks=8)
    engine.answer = refuse
    served = await stage.gateway(engine)
    response = await served.post(completion())
    assert (response.status, await response.json()) == (500, {"error": "engine is dead"})
    assert len(engine.seen) == len({seen.rank for seen in engine.seen}) == 3


async def test_a_stream_that_breaks_off_does_not_look_complete(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    engine.gate.clear()
    response = await served.open(completion(stream=True))
    await engine.kill()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    assert served.bookings() == 0


async def test_an_engine_is_ejected_while_down_and_readmitted(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    await engine.kill()
    assert (await served.post(completion())).status == 503
    await served.sees(engine, "ejected")
    assert (await served.post(completion())).status == 503
    assert (await served.session.get(f"{served.url}/ready")).status == 503
    engine.model = "another"
    await engine.start()
    await served.sees(engine, "ready")
    assert (await served.post(completion(model="another"))).ok
    assert list(served.gateway.fleet.routes) == ["another"]


async def test_an_engine_that_starts_late_joins(stage):
    port = free_port()
    served = await stage.gateway(f"http://127.0.0.1:{port}")
    response = await served.post(completion())
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    await served.sees(await stage.engine(port=port), "ready")
    assert (await served.post(completion())).ok


async def test_requests_on_a_frozen_engine_move_to_another(stage):
    frozen, sound = await stage.engines(2)
    frozen.store(prompt(1))
    served = await stage.gateway(frozen, sound, health_timeout_s=0.2)
    await served.knows(prompt(1), frozen)
    frozen.gate.clear()
    waiting = asyncio.create_task(served.post(completion(1)))
    await eventually(lambda: frozen.num_running)
    frozen.health = None
    assert placed(await waiting)[0] == sound.url
    await served.sees(frozen, "ejected")


@pytest.mark.parametrize("limit", [{"max_requests": 2}, {"max_held_bytes": 700}])
async def test_requests_past_a_limit_are_shed(stage, limit):
    engine = await stage.engine()
    served = await stage.gateway(engine, **limit)
    engine.gate.clear()
    held = [await served.open(completion(stream=True)) for _ in range(2)]
    assert (await served.post(completion())).status == 429
    engine.gate.set()
    for response in held:
        await response.read()
    assert (await served.post(completion())).ok


class Flood:
    """Answers with 64 MB, as fast as it is let."""

    size = 2**26
    num_sent = 0

    async def __call__(self, request, seen):
        stream = web.StreamResponse()
        await stream.prepare(request)
        while self.num_sent < self.size:
            await stream.write(bytes(2**16))
            self.num_sent += 2**16
        return stream


async def test_a_client_that_stops_reading_holds_the_engine_back_and_is_cut_off(stage):
    engine = await stage.engine()
    engine.answer = flood = Flood()
    served = await stage.gateway(engine, client_timeout_s=0.2)
    _, writer = await send_raw(served, completion(stream=True), receive_buffer=4096)
    await eventually(lambda: flood.num_sent and not engine.num_running and not served.bookings())
    assert flood.num_sent < flood.size / 2
    writer.close()


async def test_a_client_that_falls_behind_and_catches_up_loses_nothing(stage):
    engine = await stage.engine()
    engine.answer = flood = Flood()
    served = await stage.gateway(engine)
    response = await served.open(completion(stream=True))
    await eventually(lambda: flood.num_sent > 2**20)
    assert sum([len(part) async for part in response.content.iter_any()]) == flood.size


async def test_a_body_that_never_arrives_is_given_up_on(stage):
    served = await stage.gateway(await stage.engine(), client_timeout_s=0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()
