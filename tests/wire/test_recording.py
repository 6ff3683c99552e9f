import json

import pytest

from kvevents import recording
from kvevents.recording import Recorded, Recorder, Recording, RecordingError

MESSAGES = [Recorded("tcp://h:1", "é", seq, bytes([seq]) * 9, 1.5, "a", 0) for seq in range(3)]


@pytest.fixture
def path(tmp_path):
    with Recorder(tmp_path / "r.jsonl") as recorder:
        for message in MESSAGES:
            recorder.write(message)
    return recorder.path


def test_the_format_is_versioned_and_private(path):
    assert json.loads(path.read_text().splitlines()[1]) == {
        "endpoint": "tcp://h:1",
        "topic": "é",
        "seq": 1,
        "payload_b64": "AQEBAQEBAQEB",
        "received_at": 1.5,
        "engine": "a",
        "rank": 0,
        "version": 1,
    }
    assert path.stat().st_mode & 0o777 == 0o600


def test_cut_off_anywhere_it_reads_up_to_the_cut(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(kept := whole[:length])
        read = Recording(path)
        assert list(read) == MESSAGES[: kept.count(b"}")]
        assert read.is_cut_off == (kept[-1:] not in b"}\n")


def test_a_link_is_not_followed_to_another_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(RecordingError, match="exists"):
        Recorder(tmp_path / "link")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"endpoint": "e", "top\n', "line 4 .* is not a recorded message"),
        (b'{"endpoint": "e", "topic": "", "seq": 0}', "line 4 .* `payload_b64`"),
        (b'{"version": 2}\n', "upgrade kvevents"),
        (b'{"a": ' + b"[" * 5000 + b"\n", "line 4"),
        (b"x" * 10_000, "longer than any message"),
        (b"\xff\xfe{\0\n", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(path, line, message, monkeypatch):
    monkeypatch.setattr(recording, "MAX_LINE_CHARS", 10_000)
    path.write_bytes(path.read_bytes() + line)
    with pytest.raises(RecordingError, match=message):
        list(Recording(path))
