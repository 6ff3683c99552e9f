import base64
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict

import msgspec
import pytest

from kvevents.cli.main import COMMANDS
from kvevents.publisher import ZmqEventPublisher
from tests.cli.commands import Running, json_lines, pages, run, traffic
from tests.stock import CLEARED, StockPublisher, payload, removed, store_document, stored
from tests.support import free_endpoint, wait_until
from tests.wire.publishing import ANY_PORT, batch

SECRET = stored([7], [424242, 434343], extra_keys=[["pepper"]], session_id="visitor")


@pytest.fixture
def engine():
    with StockPublisher() as engine:
        yield engine


@pytest.fixture
def recorded(tmp_path):
    """Writes payloads as a recording."""

    def write(*payloads, topic=""):
        lines = [
            {
                "endpoint": "e",
                "topic": topic,
                "seq": seq,
                "payload_b64": base64.b64encode(p).decode(),
            }
            for seq, p in enumerate(payloads)
        ]
        (tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return tmp_path / "r.jsonl"

    return write


def test_history_comes_first_then_live_batches_with_gaps_marked_and_a_summary(engine):
    engine.publish(store_document(1))
    with Running("subscribe", engine.events, "--replay", engine.replay) as command:
        command.expect("replay #0     stored  4 blocks", "stdout")
        engine.await_subscriber()
        engine.answers.clear()
        engine.publish(removed(1003), removed(1002), live=False)
        engine.publish(CLEARED)
        command.expect("gap: batch 1 is missing", "stdout")
        engine.answers.set()
        command.expect("cleared", "stdout")
        assert command.stop() == 0
        assert "replay #1     removed 2 blocks" in command.read("stdout")
        assert "rank 0: 3 batches (2 replayed), 1 gap, 0 restarts" in command.read("stderr")


def test_from_and_count_bound_the_json_lines(engine):
    for number in range(6):
        engine.publish(removed(number), rank=0)
    arguments = engine.events, "--replay", engine.replay, "--from", 2, "--count", 3, "--json"
    lines = json_lines(run("subscribe", *arguments).stdout)
    assert [(line["seq"], line["rank"], line["events"]) for line in lines] == [
        (number, 0, [removed(number)]) for number in (2, 3, 4)
    ]


def test_a_url_is_enough_to_find_four_ranks_on_free_ports_also_after_a_restart():
    answers = {}

    def start(life):
        ranks = [life.enter_context(ZmqEventPublisher(r, ANY_PORT, ANY_PORT)) for r in range(4)]
        for publisher in ranks:
            publisher.publish(batch())
        configs = (asdict(publisher.get_publisher_config()) for publisher in ranks)
        answers["/kv_event_sources"] = dict(enumerate(configs))

    with ExitStack() as life, pages(answers) as url:
        start(life)
        (line,) = json_lines(run("subscribe", url, "--json", "--count", 1, "--rank", 3).stdout)
        assert line["rank"] == 3
        with Running("subscribe", url, "--json", "--count", 8) as command:
            wait_until(lambda: command.read("stdout").count("\n") == 4)
            life.close()
            start(life)
            assert command.process.wait(20) == 0
            ranks = [line["rank"] for line in json_lines(command.read("stdout"))]
            assert sorted(ranks) == [0, 0, 1, 1, 2, 2, 3, 3]
            assert command.read("stderr").count("restart: ") == 4


def test_it_can_listen_for_an_engine_that_connects():
    with StockPublisher(connect=True) as engine, traffic(lambda: engine.publish(CLEARED)):
        assert "cleared" in run("subscribe", engine.events, "--bind", "--count", 1).stdout


def test_silence_is_explained():
    endpoint = free_endpoint()
    with Running("subscribe", endpoint) as command:
        command.expect(f"not connected to {endpoint}")
        with StockPublisher(endpoint):
            command.expect("connected to 1 rank; no events yet")
        assert command.stop(signal.SIGTERM) == 0
        assert command.read("stdout") == ""


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(engine, form):
    arguments = "subscribe", engine.events, "--replay", engine.replay, *form
    with traffic(lambda: engine.publish(CLEARED)), Running(*arguments, stdout=subprocess.PIPE) as c:
        c.process.stdout.readline()
        c.process.stdout.close()
        assert (c.process.wait(20), c.read("stderr")) == (0, "")


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_tokens_and_salts_are_hidden_unless_asked_for(recorded, form):
    path = recorded(payload(SECRET))
    hidden, shown = run("subscribe", path, *form), run("subscribe", path, *form, "--show-tokens")
    assert not any(word in hidden.output for word in ("424242", "pepper", "visitor"))
    assert "424242" in shown.stdout and "pepper" in shown.stdout


@pytest.mark.parametrize(
    ("options", "seqs"),
    [
        (["--type", "removed"], [2]),
        (["--block", "0xABCDEF"], [0, 2, 3]),
        (["--block", str(0xABCDEF << 40)], [0, 2, 3]),
        (["--block", str((0xABCDEF << 40) - 2**64), "--type", "stored"], [0]),
        (["--from", "3"], [3]),
        (["--topic", "other"], []),
    ],
)
def test_filters_follow_one_blocks_life(recorded, options, seqs):
    block = 0xABCDEF << 40
    events = stored([block], [1]), stored([5], [2]), removed(block), CLEARED
    lines = json_lines(run("subscribe", recorded(*map(payload, events)), "--json", *options).stdout)
    assert [line["seq"] for line in lines] == seqs


def test_a_byte_hash_is_shown_in_hex_and_found_by_it(recorded):
    digest = bytes(range(32))
    path = recorded(payload(stored([digest], [1])), payload(stored([b"x" * 32], [1])))
    for spelling in digest.hex(), digest[-8:].hex()[:6]:
        (line,) = json_lines(run("subscribe", path, "--json", "--block", spelling).stdout)
        assert line["events"][0]["block_hashes"] == [digest.hex()]


def test_odd_values_are_printed_and_unreadable_ones_counted(recorded):
    odd = stored([1], [1], extra_keys=[[msgspec.msgpack.Ext(1, b"")]])
    path = recorded(msgspec.msgpack.encode([float("nan"), [odd, {"type": "New"}]]), b"\xc1")
    for form in [], ["--json"]:
        result = run("subscribe", path, "--show-tokens", *form)
        assert len(result.stdout.splitlines()) == 1
        assert "1 unreadable message, 1 unreadable event" in result.stderr


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_names_from_the_wire_stay_text_on_a_terminal(recorded, form):
    name = "[red]\x1b]0;x\x07\x9b2J"
    path = recorded(payload(stored([1], [1], lora_name=name, medium=name)), topic=f"kv@{name}@m")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvevents", "subscribe", str(path), *form]
    env = os.environ | {"NO_COLOR": "1", "TERM": "xterm"}
    subprocess.run(command, stdout=theirs, stderr=theirs, env=env, check=True)
    shown = os.read(ours, 65_536).decode()
    os.close(ours), os.close(theirs)
    assert "[red]" in shown
    assert not any(code in shown for code in ("\x1b]", "\x07", "\x9b", "\x1b[3"))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["localhost:5557"], "tcp://HOST:PORT"),
        (["tcp://localhost"], "tcp://HOST:PORT"),
        (["http://127.0.0.1:1", "--replay", "tcp://127.0.0.1:1"], "needs none"),
        (["tcp://127.0.0.1:1", "--redact"], "needs --record"),
        (["tcp://127.0.0.1:1", "--block", "xyz"], "is no hash"),
    ],
)
def test_wrong_usage_names_the_fix(arguments, advice):
    assert advice in run("subscribe", *arguments, status=2).stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_in_its_help(name):
    assert f"kvevents {name}" in run(name, "--help").stdout.partition("Example")[2]


def test_the_shell_can_complete_commands_and_choices():
    def complete(words):
        env = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return run(env=env | {"_MAIN_COMPLETE": "bash_complete"}).stdout.split()

    assert complete("main do") == ["plain,doctor"]
    assert complete("main subscribe --type re") == ["plain,removed"]


def test_subscribe_starts_without_the_heavy_libraries():
    check = "import sys, kvevents.cli.subscribe; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert not {"numpy", "numba", "aiohttp", "rich"} & set(loaded)


def test_small_hashes_are_told_apart_and_can_be_followed(engine):
    engine.publish(stored([7], [1, 2]), stored([300], [3, 4], parent=7))
    arguments = "subscribe", engine.events, "--replay", engine.replay, "--count", 1
    [line] = run(*arguments, "--block", 300).stdout.splitlines()
    assert "1 block 300 after 7" in line
