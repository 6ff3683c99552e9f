import time

import pytest

from kvevents.recording import Recorded, Recorder, Recording
from kvevents.subscriber import Received, Subscriber
from tests.cli.commands import Running, json_lines, run
from tests.stock import CLEARED, StockPublisher, payload, store_document
from tests.support import SHARED, free_port, needs_shared
from tests.wire.publishing import captures


def playing(path, *options):
    port = free_port(4)
    events, replay = f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.1:{port + 2}"
    return Running("play", path, "--events", events, "--replay", replay, *options), events, replay


def contents(path):
    return sorted((m.source().rank, m.seq, m.topic, m.payload) for m in Recording(path))


def record(path, events, replay, count, *options):
    run("subscribe", events, "--replay", replay, "--count", count, "--record", path, *options)


def test_record_play_and_record_again_gives_the_same(tmp_path):
    with StockPublisher(topic=b"kv") as engine:
        for number in range(20):
            engine.publish(store_document(number))
        record(tmp_path / "first", engine.events, engine.replay, 20)
    command, events, replay = playing(tmp_path / "first", "--speed", "inf", "--delay", 0)
    with command:
        command.expect("played 20 batches")
        record(tmp_path / "second", events, replay, 20)
        assert command.stop() == 0
    assert [message.payload for message in Recording(tmp_path / "first")] == [
        data for _, data in engine.buffer
    ]
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


@needs_shared
@pytest.mark.parametrize(("name", "dp_size"), [("dp2", 2), ("duplicates", 1)])
def test_a_capture_is_served_with_its_own_ranks_and_numbers(tmp_path, name, dp_size):
    capture = SHARED / f"captures/vllm-0.32-{name}.jsonl"
    command, events, replay = playing(capture, "--speed", 1000, "--delay", 0)
    with command:
        command.expect("events on")
        record(tmp_path / "again", events, replay, len(contents(capture)), "--dp-size", dp_size)
    assert contents(tmp_path / "again") == contents(capture)


def test_pauses_are_kept_and_a_restart_is_played_as_one(tmp_path):
    with Recorder(tmp_path / "r") as recorder:
        for seq, received_at in (0, 100), (1, 100), (0, 108):
            recorder.write(Recorded("e", "", seq, payload(CLEARED), received_at))
    command, events, replay = playing(tmp_path / "r", "--speed", 10, "--delay", 0.5, "--exit")
    started, seen = time.monotonic(), []
    with command, Subscriber(events, replay) as subscriber:
        while seen[-2:] != ["restart", 0]:
            item = subscriber.get(20)
            seen.append(item.seq if isinstance(item, Received) else item.kind)
        assert time.monotonic() - started >= 0.5 + 0.8
        assert command.process.wait(20) == 0


@needs_shared
@pytest.mark.parametrize("capture", captures(), ids=lambda path: path.stem)
def test_every_capture_reads_also_as_an_editor_saves_it(tmp_path, capture):
    text = capture.read_bytes()
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n \r\n"))
    clean = run("subscribe", capture, "--json", "--show-tokens")
    assert len(json_lines(clean.stdout)) == text.count(b"\n") and "unreadable" not in clean.stderr
    assert run("subscribe", tmp_path / "saved", "--json", "--show-tokens").stdout == clean.stdout
    assert len(run("subscribe", capture).stdout.splitlines()) >= text.count(b"\n")
    assert "blocks on GPU" in run("top", tmp_path / "saved").stdout


def test_a_recording_can_be_redacted_afterwards(tmp_path):
    with Recorder(tmp_path / "r") as recorder:
        recorder.write(Recorded("tcp://private:1", "", 0, payload(store_document(7)), 12.5))
    run("subscribe", tmp_path / "r", "--record", tmp_path / "safe", "--redact")
    shown = run("subscribe", tmp_path / "safe", "--json", "--show-tokens").stdout
    assert "private" not in shown and "70001," not in shown
    assert next(iter(Recording(tmp_path / "safe"))).received_at == 12.5


def test_an_existing_file_is_left_alone_and_an_empty_one_is_not_played(tmp_path):
    (tmp_path / "r").write_text("\n")
    assert "exists" in run("subscribe", tmp_path / "r", "--record", tmp_path / "r", status=1).stderr
    assert (tmp_path / "r").read_text() == "\n"
    assert "holds no messages" in run("play", tmp_path / "r", status=1).stderr
