"""What every command does with wrong input and with output that goes nowhere."""

import os
import subprocess
import sys

import click
import pytest

from kvevents.cli.main import main
from tests.cli.commands import Running, pages, run
from tests.stock import StockPublisher, store_document
from tests.support import free_endpoint


@pytest.fixture
def engine():
    with StockPublisher() as engine:
        engine.publish(store_document(1), rank=0)
        yield engine


@pytest.mark.parametrize(
    "arguments",
    [
        ["replay", "EP", "--wait", "nan"],
        ["doctor", "EP", "--wait", "nan"],
        ["top", "EP", "--interval", "nan"],
        ["play", __file__, "--speed", "nan"],
        ["gateway", "--poll-interval", "nan"],
    ],
)
def test_nan_is_no_number(arguments):
    arguments = [free_endpoint() if each == "EP" else each for each in arguments]
    assert "not a number" in run(*arguments, status=2).stderr


def test_escape_codes_in_errors_are_spelt_out(tmp_path):
    (path := tmp_path / "a\x1b]0;title\x07").write_bytes(b"\xff\n")
    with pytest.raises(click.ClickException) as caught:
        main(["subscribe", str(path)], standalone_mode=False)
    assert r"a\x1b]0;title\x07" in caught.value.message


def test_a_password_in_a_url_is_refused_unseen():
    with pages({}) as url:
        result = run("doctor", url.replace("//", "//user:secret@"), status=2)
    assert "--api-key" in result.stderr
    assert "secret" not in result.output


def stderr_of_doctor(engine, stdout):
    command = [sys.executable, "-m", "kvevents", "doctor", engine.events, "--wait", "0.1"]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True).stderr


def test_a_table_into_a_closed_pipe_is_quiet(engine):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert stderr_of_doctor(engine, pipe) == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_without_a_traceback(engine):
    with open("/dev/full", "w") as full:
        said = stderr_of_doctor(engine, full)
    assert said.startswith("Error: [Errno 28] No space left")
    assert "Traceback" not in said


def test_a_rank_that_is_not_there_is_wrong_usage(engine, tmp_path):
    recording = tmp_path / "one.jsonl"
    run("subscribe", engine.events, "--replay", engine.replay, "--count", 1, "--record", recording)
    for source in engine.events, recording:
        assert "no such rank" in run("subscribe", source, "--rank", 1, status=2).stderr
    assert run("subscribe", recording, "--rank", 0).stdout


def test_an_engine_that_names_no_sockets_gets_a_hint():
    with pages({}) as url, Running("subscribe", url) as command:
        command.expect("give its tcp:// endpoint")
