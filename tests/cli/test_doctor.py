import asyncio
import json
import shutil
import subprocess
import sys

import pytest
import zmq

from kvevents.cli.admin import gateway_status
from kvevents.endpoints import offset_endpoint
from kvevents.keys import create_key_pair
from kvevents.publisher import ZmqEventPublisher
from kvevents.web import fetch
from tests.cli.commands import Running, http_server, pages, run, traffic
from tests.engines import EngineProcess
from tests.router.gateway.support import Stage
from tests.stock import CLEARED, StockPublisher, store_document
from tests.support import free_endpoint, free_port, wait_until
from tests.wire.publishing import ANY_PORT, batch, peer, stored


def diagnose(*arguments):
    """The codes of the findings, by level."""
    result = run("doctor", *arguments, "--wait", 0.3, "--json", status=None)
    report, codes = json.loads(result.stdout), {"ok": [], "note": [], "warn": [], "fail": []}
    for finding in report["findings"]:
        codes[finding["level"]].append(finding["code"])
    assert result.exit_code == bool(codes["fail"]) == (not report["healthy"])
    return codes


def faults(*arguments):
    return diagnose(*arguments)["fail"]


def both(engine):
    return engine.events, "--replay", engine.replay


def advertising(*ranks, **more):
    found = {rank: {"endpoint": e, "replay_endpoint": r} for rank, (e, r) in enumerate(ranks)}
    return pages({"/kv_event_sources": found, **more})


@pytest.fixture
def engine():
    with StockPublisher(topic=b"kv-events") as engine:
        engine.publish(store_document(1), rank=0)
        yield engine


def test_an_idle_engine_is_healthy_and_so_is_a_busy_one(engine):
    assert diagnose(*both(engine))["ok"] == ["idle", "replay", "dialect"]
    with traffic(lambda: engine.publish(CLEARED)):
        codes = diagnose(*both(engine))
    assert codes == {"ok": ["live", "replay", "dialect"], "note": [], "warn": [], "fail": []}


def test_nothing_listening_is_told_with_its_fix():
    endpoint = free_endpoint()
    with peer(zmq.SUB, endpoint):  # a consumer that dials the port is not an engine that does
        shown = run("doctor", endpoint, status=1).stdout
    assert "nothing is listening" in shown and "--kv-events-config" in shown
    assert faults(endpoint.replace("tcp", "http")) == ["nothing-listening"]


def test_an_engine_that_connects_instead_of_binding():
    with StockPublisher(connect=True) as engine:
        assert faults(engine.events) == ["engine-connects"]
        with traffic(lambda: engine.publish(CLEARED)):
            run("doctor", engine.events, "--bind", "--wait", 0.8)
    assert faults(engine.events, "--bind") == ["nobody-connects"]


def test_swapped_ports(engine):
    assert faults(engine.replay, "--replay", engine.events) == ["ports-swapped"]
    assert faults(engine.replay) == ["ports-swapped"]


def test_an_http_port_given_as_an_endpoint():
    with pages({}) as url:
        assert faults(url.replace("http", "tcp")) == ["not-zeromq"]


def test_ranges_that_overlap():
    live = free_endpoint(3)
    with StockPublisher(live, offset_endpoint(live, 1)) as engine:  # rank 1 could not start
        assert faults(*both(engine), "--dp-size", 2) == ["ranges-overlap"]
        with advertising((live, engine.replay), (engine.replay, offset_endpoint(live, 2))) as url:
            assert "ranges-overlap" in faults(url)


def test_a_missing_rank():
    with StockPublisher(free_endpoint(2)) as engine:
        assert faults(engine.events, "--dp-size", 2) == ["missing-rank"]
        metrics = b'vllm:num_requests_running{engine="1",model_name="m"} 0.0\n'
        with advertising((engine.events, engine.replay), **{"/metrics": metrics}) as url:
            assert faults(url) == ["missing-rank"]


def test_a_wrong_rank_tag(engine):
    engine.publish(CLEARED, rank=3)
    assert faults(*both(engine)) == ["wrong-rank"]


def test_a_topic_filter_that_drops_everything(engine):
    assert faults(*both(engine), "--topic", "kv@") == ["topic-mismatch"]
    assert faults(*both(engine), "--topic", "kv") == []
    assert "topic-unchecked" in diagnose(engine.events, "--topic", "kv@")["note"]


def test_events_or_replay_switched_off(engine):
    for answers in {"/kv_event_sources": {}}, {"/server_info": {"kv_events": None}}, {}:
        with pages(answers) as url:
            assert faults(url) == ["events-off"]
    with advertising((engine.events, None)) as url:
        assert faults(url) == ["replay-off"]
    assert faults(engine.events, "--replay", free_endpoint()) == ["replay-off"]


def test_keys_that_are_needed_refused_or_unused(tmp_path, engine):
    for name in "server", "client":
        create_key_pair(tmp_path, name)
    with ZmqEventPublisher(0, ANY_PORT, ANY_PORT, keys=tmp_path) as publisher:
        arguments = publisher.endpoint, "--replay", publisher.replay_endpoint
        assert faults(*arguments) == ["key-needed"]
        assert faults(*arguments, "--keys", tmp_path) == []
        _, stranger = create_key_pair(tmp_path, "stranger")
        assert faults(*arguments, "--keys", stranger) == ["key-refused"]
    assert faults(*both(engine), "--keys", tmp_path) == ["key-unused"] * 2


@pytest.mark.parametrize(("compact", "found"), [(False, ["history-expired"]), (True, [])])
def test_history_has_expired_unless_a_snapshot_stands_in(compact, found):
    with ZmqEventPublisher(0, ANY_PORT, ANY_PORT, 2, compact=compact) as publisher:
        for number in range(9):
            publisher.publish(batch(stored([number])))
        assert faults(publisher.endpoint, "--replay", publisher.replay_endpoint) == found


def test_a_replay_that_drops_batches_or_is_stuck_or_another_ranks(engine):
    dropped = {2}
    engine.drops_reply = lambda seq: seq in dropped and not dropped.remove(seq)
    for number in range(5):
        engine.publish(store_document(number))
    assert faults(*both(engine)) == ["replay-drops"]
    with StockPublisher() as other, traffic(lambda: other.publish(CLEARED)):
        assert faults(other.events, "--replay", engine.replay) == ["replay-mismatch"]
    engine.answers.clear()
    assert faults(*both(engine)) == ["replay-silent"]


def test_an_unknown_dialect(engine):
    with traffic(lambda: engine.send_frames(b'{"event": "stored"}')):
        assert faults(engine.events) == ["unknown-dialect"]
    engine.publish({"kind": "stored"})
    assert faults(*both(engine)) == ["unknown-dialect"]


def test_an_engine_that_advertises_all_interfaces_is_warned_of(engine):
    with advertising((engine.events.replace("127.0.0.1", "*"), engine.replay)) as url:
        assert "exposed" in diagnose(url)["warn"]


def test_a_port_that_is_open_on_all_interfaces_is_warned_of():
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace, so that nothing is really exposed")
    script = (
        "import kvevents, kvevents.cli.main as cli\n"
        "with kvevents.ZmqEventPublisher(0, 'tcp://*:5557'):\n"
        "    cli.main(['doctor', 'tcp://*:5557', '--wait', '0.3'])"
    )
    shown = subprocess.check_output([*isolated, sys.executable, "-c", script], text=True)
    assert "prompts are exposed" in shown


@pytest.fixture(scope="module")
def served():
    with EngineProcess(dp_size=2) as engine:
        yield engine


def behind_proxy(engine, change):
    """The engine, behind something that changes each completion request."""

    def answer(path, body):
        with engine.open(path, change(body) if "completions" in path else body, 0) as response:
            return response.read() if response.status == 200 else None

    return http_server(answer)


def test_a_probe_follows_a_prompt_to_its_hit_and_checks_the_block_size(served):
    codes = diagnose(served.url, "--probe", "--block-size", 64)
    assert codes["ok"][-3:] == ["tokens", "events", "hits"]
    assert codes["fail"] == ["block-size-mismatch"]


def test_a_probe_exposes_another_template(served):
    system = {"role": "system", "content": "Answer in rhyme."}
    with behind_proxy(served, lambda body: body | {"messages": [system, *body["messages"]]}) as url:
        assert faults(url, "--probe") == ["template-mismatch"]


def test_a_probe_exposes_a_salt(served):
    with behind_proxy(served, lambda body: body | {"cache_salt": "pepper"}) as url:
        assert faults(url, "--probe") == ["salt-mismatch"]
        assert "pepper" not in run("doctor", url, "--probe", "--wait", 0.1, status=1).output


def test_a_gateway_is_healthy_but_for_its_dead_engine_and_top_shows_its_hits(served):
    port, dead = free_port(2), f"http://127.0.0.1:{free_port()}"
    admin = f"http://127.0.0.1:{port + 1}"

    def num_blocks():
        return sum(rank.cached_blocks for rank in gateway_status(admin).ranks)

    with Running("gateway", "--engine", served.url, "--engine", dead, "--port", port):
        wait_until(lambda: diagnose(admin)["ok"] == ["live", "live"], 60)
        assert faults(admin) == ["engine-down"]
        request = {"model": "simulated", "prompt": list(range(1, 162)), "max_tokens": 1}
        before = num_blocks()
        for _ in range(2):
            assert fetch(f"http://127.0.0.1:{port}/v1/completions", post=request).status == 200
            wait_until(lambda: num_blocks() > before)
        shown = run("top", admin, "--interval", 0.1).stdout
    assert "hit rate 50% predicted, 50% delivered" in shown


def test_a_gateways_own_diagnoses_and_the_cause_of_a_broken_link_are_passed_on(engine):
    rank = {"engine": "a", "rank": 0, "state": "unreachable", "events": engine.replay}
    diagnoses = [
        {"code": "wrong_tokens", "is_fault": True, "message": ""},
        {"code": "cold_workload", "is_fault": False, "message": ""},
    ]
    with pages({"/status": {"ranks": [rank], "diagnoses": diagnoses}}) as url:
        codes = diagnose(url)
    assert codes["fail"] == ["rank-unreachable", "ports-swapped", "wrong-tokens"]
    assert codes["note"] == ["cold-workload"]


async def test_a_gateways_client_port_and_its_engine_without_sockets():
    async with Stage() as stage:
        served = await stage.gateway(await stage.engine(events=False))
        assert await asyncio.to_thread(faults, f"{served.url}/v1") == ["client-port"]
        top = await asyncio.to_thread(run, "top", served.url, status=1)
        assert "give its admin port" in top.stderr
        doctor = await asyncio.to_thread(run, "doctor", served.admin_url, status=1)
        assert "--engine URL,events=PORT" in doctor.stdout


def test_a_probe_uses_the_sockets_that_only_the_gateway_knows():
    def older(path, body):
        answer = fetch(real.url + path, post=body)
        return answer.body if answer.status == 200 and path != "/kv_event_sources" else None

    with EngineProcess() as real, http_server(older) as url:
        found = fetch(f"{real.url}/kv_event_sources").json(dict)["0"]
        rank = {"engine": url, "rank": 0, "state": "live", "events": found["endpoint"]}
        with pages({"/status": {"ranks": [rank], "engines": [{"url": url}]}}) as admin_url:
            assert "hits" in diagnose(admin_url, "--probe")["ok"]


def test_a_probe_does_not_blame_the_engine_for_a_socket_that_it_cannot_read():
    with advertising((free_endpoint(), None), **{"/v1/models": {"data": [{"id": "m"}]}}) as url:
        result = run("doctor", url, "--probe", "--wait", 0.1, status=1)
    assert "open the port, or pass --keys" in result.stdout
