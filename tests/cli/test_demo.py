import asyncio
import re
import subprocess
import sys

import pytest

from kvevents.cli.simulation.live import DemoError, LiveFleet, RankProcess
from kvevents.cli.simulation.trace import Session, Trace, Turn
from kvevents.router import Router
from tests.cli.commands import Running, json_lines, run


def test_the_demo_shows_the_gain_even_beside_a_users_own_modules(tmp_path):
    for name in "router", "engine", "cli":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    command = [sys.executable, "-m", "kvevents", "demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    theirs, ours = map(int, re.search(r"hit rate +(\d+)% +(\d+)%", result.stdout).groups())
    assert ours > 75 > 65 > theirs
    assert result.stdout.startswith("Simulated")
    assert int(re.search(r"([\d,]+) cached blocks", result.stderr)[1].replace(",", "")) > 1000


async def test_a_rank_that_dies_ends_the_demo_with_an_error():
    trace = Trace([Session(0, [Turn(100, 1, [1]), Turn(100, 10_000, [1])])], 512)
    with RankProcess(0, 1000, 16) as rank, Router() as router:
        await (fleet := LiveFleet([rank], router)).connect()
        playing = fleet.play([trace], on_answer=rank._process.kill)
        with pytest.raises(DemoError, match="status -9"):
            await asyncio.wait_for(playing, 30)


def test_a_served_fleet_is_there_for_the_other_commands():
    with Running("demo", "--serve") as demo:
        demo.expect("\n", "stdout")
        url = demo.read("stdout").strip()
        assert len(json_lines(run("subscribe", url, "--count", 5, "--json").stdout)) == 5
        assert "sockets of 4 ranks" in run("doctor", url, "--wait", 0.3).stdout
        assert demo.stop() == 0
        assert "Traceback" not in demo.read("stderr")
