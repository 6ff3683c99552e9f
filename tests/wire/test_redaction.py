from itertools import accumulate

import pytest

from kvevents.codec import decode_batch
from kvevents.recording import Recorded, Recording
from kvevents.redaction import Redactor
from tests.stock import payload, removed, stored
from tests.support import needs_shared
from tests.wire.publishing import beliefs, captures


def redacted(*events):
    message = Redactor().redact(Recorded("e", "", 0, payload(*events)))
    return decode_batch(message.payload).batch.events


def test_nothing_private_is_left():
    private = {"lora_name": "secret", "session_id": "secret", "later_field": "secret"}
    keys = [["secret", ["secret", 5], b"secret", {"secret": 1}]]
    events = (
        stored([0x5EC4E7], [0x5EC4E7] * 4, 0x5EC4E7, extra_keys=keys, **private),
        stored([1], [2], cache_salt="secret"),
        removed(0x5EC4E7, ownership="secret"),
        {"type": "Later", "text": "secret"},
    )
    message = Recorded("tcp://secret:1", "kv@secret@secret", 0, payload(*events), engine="secret")
    after = Redactor().redact(message)
    everything = f"{after.endpoint} {after.topic} {after.engine}".encode() + after.payload
    assert b"secret" not in everything and b"\x5e\xc4\xe7" not in everything


def test_stand_ins_agree_exactly_as_far_as_the_prefixes_do_whatever_the_blocks():
    whole, head, tail, branch, elsewhere = redacted(
        stored([1], [7, 7, 7, 7]),
        stored([2], [7, 7]),
        stored([3], [7, 7], parent=2),
        stored([4], [7, 7, 8, 7]),
        stored([5], [7, 7], parent=99),
    )
    assert whole.token_ids == head.token_ids + tail.token_ids
    assert [a == b for a, b in zip(whole.token_ids, branch.token_ids, strict=True)] == [1, 1, 0, 0]
    assert len({*whole.token_ids, *elsewhere.token_ids}) == 6  # nothing to count frequencies by
    assert redacted(stored([1], [7, 7, 7, 7]))[0].token_ids != whole.token_ids


def test_token_pairs_still_overlap():
    plain, first, second = redacted(
        stored([9], [1, 2, 3, 4]), stored([1], [[1, 2], [2, 3]]), stored([2], [[3, 4]], parent=1)
    )
    a, b, c, d = plain.token_ids
    assert first.token_ids + second.token_ids == [(a, b), (b, c), (c, d)]


@needs_shared
@pytest.mark.parametrize("path", captures(), ids=lambda path: path.stem)
def test_the_index_holds_the_same_shape_all_through_a_redacted_capture(path):
    def shapes(messages):
        streams = accumulate([m.payload] for m in messages if m.endpoint == messages[0].endpoint)
        for held in map(beliefs, streams):
            yield sorted(copies for _, _, copies in held), len({key for key, _, _ in held})

    messages = list(Recording(path))
    assert list(shapes(list(map(Redactor().redact, messages)))) == list(shapes(messages))
