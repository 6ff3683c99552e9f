import msgspec
import pytest

from kvevents.codec import decode_batch
from kvevents.events import AllBlocksCleared, KVEventBatch, as_array
from tests.support import SHARED, needs_shared
from tests.wire.publishing import captures, payloads_of, removed, stored

encode = msgspec.msgpack.encode


def test_required_fields_are_written_even_when_none_and_optional_ones_are_not():
    assert list(msgspec.msgpack.decode(encode(stored([7], medium=None))).items()) == [
        ("type", "BlockStored"),
        ("block_hashes", [7]),
        ("parent_block_hash", None),
        ("token_ids", [7, 7]),
        ("block_size", 2),
        ("lora_id", None),
        ("medium", None),
        ("lora_name", None),
    ]


@pytest.mark.parametrize(
    ("event", "array"),
    [
        (AllBlocksCleared(), ["AllBlocksCleared"]),
        (removed(1, locality="LOCAL"), ["BlockRemoved", [1], "GPU"]),
        (stored([1], 9), ["BlockStored", [1], 9, [1, 1], 2, None, "GPU", None]),
        (
            stored([1], group_idx=0, session_id="s"),
            ["BlockStored", [1], None, [1, 1], 2, None, "GPU", None, None, 0],
        ),
    ],
)
def test_the_array_form_ends_at_the_last_field_that_arrays_have(event, array):
    assert as_array(event) == array


@needs_shared
def test_what_vllm_sent_encodes_to_the_same_bytes():
    paths = [path for path in captures() if "vllm-0.32" in path.name]
    assert len(paths) >= 13
    for payload in (payload for path in paths for payload in payloads_of(path)):
        assert encode(msgspec.msgpack.decode(payload, type=KVEventBatch)) == payload


@needs_shared
def test_arrays_begin_as_those_of_old_vllm():
    for payload in payloads_of(SHARED / "captures/classes-vllm-0.11.0.jsonl"):
        theirs = msgspec.msgpack.decode(payload)[1]
        ours = map(as_array, decode_batch(payload).batch.events)
        assert [array[:7] for array in ours] == theirs
