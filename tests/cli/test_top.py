import os
import pty
import re
import select
import termios

import msgspec
import pytest

from kvevents.cli import meters
from kvevents.cli.admin import GatewayRank
from kvevents.cli.dashboard import Picture, draw
from kvevents.cli.meters import RankRow
from kvevents.recording import Recorded, Recorder
from kvevents.streams import State
from tests.cli.commands import Running, run
from tests.stock import StockPublisher, remove_document, store_document
from tests.support import free_endpoint


def table(text):
    """The cells of each row, by heading."""
    heading, *lines = text.partition("\n\n")[2].replace("rank 0", "0").splitlines()
    return [dict(zip(heading.split(), line.split(), strict=False)) for line in lines]


def record(path, messages):
    with Recorder(path) as recorder:
        for rank, seq, sent, events in messages:
            payload = msgspec.msgpack.encode([sent, events, rank])
            recorder.write(Recorded("e", "", seq, payload, sent + 0.25, "e", rank))
    return path


def test_every_figure_of_a_recording(tmp_path):
    messages = [
        (0, 5, 100.0, [store_document(9)]),
        (0, 0, 101.0, [store_document(1, 40), store_document(2, 20)]),
        (1, 0, 101.0, [store_document(1, 10)]),
        (0, 1, 102.0, [store_document(2, 20, medium="CPU")]),
        (0, 2, 110.0, [remove_document(2, 20)]),
    ]
    shown = run("top", record(tmp_path / "r", messages)).stdout
    assert "2 ranks  2 live   50 blocks on GPU, 20% duplicated" in shown
    assert " ".join(table(shown)[0].values()) == "0 live 40 20 8 2 9s 250ms 0 1"
    assert "\x1b" not in shown


def test_a_large_cache_is_measured_by_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "_MAX_TIMED_BLOCKS", 50)
    monkeypatch.setattr(meters, "_MAX_COMPARED_KEYS", 500)
    messages = [(rank, 0, 1.0, [store_document(1, 600), store_document(2, 400)]) for rank in (0, 1)]
    messages.append((0, 1, 31.0, [remove_document(2, 400), store_document(3, 400)]))
    shown = run("top", record(tmp_path / "r", messages)).stdout
    assert table(shown)[0]["age"] == "30s"
    assert 20 <= int(re.search(r"(\d+)% duplicated", shown)[1]) <= 40


def test_off_a_terminal_it_prints_one_table_with_history_and_the_reason_for_a_dead_rank():
    with StockPublisher(free_endpoint(2), free_endpoint(2)) as engine:
        engine.publish(store_document(1))
        ranks = engine.events, "--replay", engine.replay, "--dp-size", 2
        shown = run("top", *ranks, "--interval", 0.3).stdout
    assert [table(shown)[0][key] for key in ("state", "gpu", "in/s")] == ["live", "4", "0"]
    assert "1 live  1 down" in shown and "rank 1: not connected yet" in shown


@pytest.mark.parametrize("width", [80, 40, 200])
def test_64_ranks_fit_the_screen_and_the_troubled_come_first(width):
    rows = []
    for number in range(64):
        engine, state = f"http://gpu-{number // 8}.serving.example.svc:8000", State.LIVE
        if number == 63:
            state = State.UNREACHABLE
        load = GatewayRank(engine, number % 8, state, prompt_tokens=9, predicted_tokens=9)
        figures = 5_000_000, 123_456, 99_999, 12, 3, 45_678.0, 45_678.0, 0.0123, 4000.0
        rows.append(RankRow(engine, number % 8, state, "", *figures, load))
    pages = [draw(Picture("\x1b[2J", rows, 0.5), width, 24, page).plain for page in range(6)]
    for page in pages:
        assert len(page.splitlines()) <= 24 and max(map(len, page.splitlines())) <= width
        assert "\x1b" not in page
    assert table(pages[0])[0]["state"] == "down"
    names = {line.split()[0] for page in pages for line in page.splitlines() if " 5M" in line}
    assert len(names) == 64


def test_on_a_terminal_it_takes_the_screen_and_gives_it_back_on_q(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    settings, shown = termios.tcgetattr(theirs), b""
    with (
        StockPublisher() as engine,
        Running("top", engine.events, stdin=theirs, stdout=theirs) as top,
    ):
        for awaited, key in (b"q quits", b"q"), (b"\x1b[?1049l", b""):
            while awaited not in shown:
                assert select.select([ours], [], [], 60)[0]
                shown += os.read(ours, 65_536)
            os.write(ours, key)
        assert top.process.wait(20) == 0
    assert termios.tcgetattr(theirs) == settings
    os.close(ours), os.close(theirs)
