import base64
import json

import msgspec
import pytest

from kvevents.codec import PayloadError, clears_cache, decode_batch
from kvevents.events import AllBlocksCleared, BlockRemoved, BlockStored
from tests.stock import CLEARED, payload, removed, stored
from tests.support import SHARED, needs_shared

EVENTS = [stored([1, b"2"], [5, 6], parent=-3), removed(1), CLEARED]
DECODED = [
    BlockStored([1, b"2"], -3, [5, 6], 1, None, "GPU", None),
    BlockRemoved([1], "GPU"),
    AllBlocksCleared(),
]


@pytest.mark.parametrize(
    ("shape", "write"),
    [
        ("map", lambda event: event | {"added_later": [1]}),
        ("array", lambda event: list(event.values())),
        ("wrapped", lambda event: msgspec.msgpack.encode(list(event.values()))),
    ],
)
def test_every_shape_reads_the_same_and_bad_events_are_skipped(shape, write):
    for bad in ([], [{"type": "Unheard"}, ["BlockRemoved", 7]]):
        decoded = decode_batch(payload(*bad, *map(write, EVENTS), rank=2))
        assert (decoded.batch.events, decoded.batch.data_parallel_rank) == (DECODED, 2)
        assert (decoded.shape, decoded.num_skipped) == (shape, len(bad))


@pytest.mark.parametrize(
    "data",
    [b"", b"\xc1", b"{}", payload(*EVENTS)[:-3], b"\x92\x00" + b"\x91" * 10**6 + b"\x00"],
    ids=["empty", "reserved", "json", "cut off", "nested"],
)
def test_what_is_no_batch_is_refused(data):
    with pytest.raises(PayloadError):
        decode_batch(data)


def test_only_the_event_clears_the_cache_and_not_its_name_in_a_salt():
    assert clears_cache(payload(removed(1), CLEARED))
    assert not clears_cache(payload(stored([1], [1], cache_salt="AllBlocksCleared")))


@needs_shared
def test_every_recorded_event_is_read():
    paths = [p for p in (SHARED / "captures").glob("*.jsonl") if ".requests" not in p.name]
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    decoded = [decode_batch(base64.b64decode(line["payload_b64"])) for line in lines]
    assert {(batch.shape, batch.num_skipped) for batch in decoded} == {
        ("map", 0),
        ("array", 0),
        ("wrapped", 0),
    }
