import random

import msgspec
import pytest

from kvevents import compaction
from kvevents.codec import decode_batch
from kvevents.compaction import CachedBlocks
from kvevents.events import AllBlocksCleared
from kvevents.recording import Recording
from tests.support import needs_shared
from tests.wire.publishing import batch, beliefs, captures, removed, stored

encode = msgspec.msgpack.encode


def folded(payloads):
    cached = CachedBlocks()
    for payload in payloads:
        cached.fold(payload)
    return cached


def snapshot(payloads):
    return [reply[1] for reply in folded(payloads).snapshot(range(1000)) if reply]


def retold(*events):
    (payload,) = snapshot([encode(batch(*events))])
    clear, *rest = decode_batch(payload).batch.events
    assert clear == AllBlocksCleared()
    return rest


def random_stream(rng, num_batches):
    """Stores, duplicates and removals in any order over a tree, in two tiers and two groups."""
    parents, held = {}, []
    for _ in range(num_batches):
        events, choice = [], rng.random()
        on_gpu = [h for h, medium, group in held if (medium, group) == ("GPU", 1)]
        if choice < 0.01:
            events, held = [AllBlocksCleared()], []
        elif choice < 0.45 or not on_gpu:
            parent = last = rng.choice([None, *on_gpu[-3:]])
            hashes = []
            for _ in range(rng.randint(1, 4)):
                hashes.append(hash((last or 0, rng.randrange(2))) % 2**63)
                parents[hashes[-1]], last = last, hashes[-1]
            keys = [(f"salt{h % 2}",) if parents[h] is None else None for h in hashes]
            tokens = stored(hashes).token_ids
            sparse = {"group_idx": 0, "kv_cache_spec_kind": "mamba", "tokens": tokens}
            events.append(stored(hashes[-1:], parent, **sparse))
            held.append((hashes[-1], "GPU", 0))
            events.append(stored(hashes, parent, extra_keys=keys, group_idx=1))
            if parent is not None or not set(hashes) <= set(on_gpu):
                held += [(h, "GPU", 1) for h in hashes]
        elif choice < 0.55:
            held.append((rng.choice(on_gpu), "CPU", None))
            events.append(stored([held[-1][0]], size=0, medium="CPU"))
        else:
            for _ in range(min(len(held), rng.randint(1, 5))):
                block_hash, medium, group = held.pop(rng.randrange(len(held)))
                events.append(removed(block_hash, medium=medium, group_idx=group))
        yield encode(batch(*events))


@pytest.mark.parametrize("seed", range(40))
def test_a_snapshot_and_the_rest_of_a_stream_mean_the_same_as_all_of_it(seed, monkeypatch):
    monkeypatch.setattr(compaction, "_NUM_RECENTLY_GONE", seed % 4)
    monkeypatch.setattr(compaction, "_TARGET_BATCH_BYTES", 2000)
    stream = list(random_stream(random.Random(seed), 120))
    for cut in range(0, 120, 17):
        for end in cut, 120:
            assert beliefs(snapshot(stream[:cut]) + stream[cut:end]) == beliefs(stream[:end])


@needs_shared
@pytest.mark.parametrize("path", captures(), ids=lambda path: path.stem)
def test_the_same_holds_wherever_a_real_stream_is_cut(path):
    messages = list(Recording(path))
    stream = [m.payload for m in messages if m.endpoint == messages[0].endpoint]
    for cut in range(1, len(stream)):
        start = snapshot(stream[:cut])
        for end in cut, len(stream):
            assert beliefs(start + stream[cut:end]) == beliefs(stream[:end])


def test_blocks_do_not_move_under_another_salt_that_reuses_their_parents_hash():
    first, second = ([("salt",), None], [("pepper",), None])
    assert retold(stored([1, 2], extra_keys=first), stored([1, 3], extra_keys=second)) == [
        stored([1, 3], extra_keys=second)
    ]


def test_a_chain_is_one_store_that_keeps_its_adapter_and_salt():
    lora = {"lora_name": "a", "session_id": "s"}
    assert retold(
        stored([1, 2], extra_keys=[("a", "salt"), ("a",)], **lora),
        stored([3, 4], 2, extra_keys=[("a",), ("a", ["image", 5])], **lora),
        stored([5], 4, **lora),
        removed(5),
    ) == [
        stored(
            [1, 2, 3, 4], extra_keys=[("a", "salt"), ("a",), ("a",), ("a", ["image", 5])], **lora
        )
    ]


def test_parents_come_first_even_if_they_were_stored_last():
    assert retold(stored([3], 2), stored([1, 2])) == [stored([1, 2, 3])]


def test_a_prefix_that_is_announced_again_is_no_further_copy():
    assert retold(stored([1, 2]), stored([1, 2]), removed(2), removed(1)) == []


def test_an_offloaded_copy_keeps_the_meaning_of_an_original_that_has_just_gone():
    offloaded = stored([1], size=0, medium="CPU")
    assert retold(stored([1]), removed(1), offloaded) == [stored([1]), offloaded, removed(1)]


def test_a_sparse_group_is_announced_even_when_it_is_empty():
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    assert retold(stored([], tokens=[1, 1], **window)) == [stored([], **window)]


def test_garbage_and_cycles_do_no_harm():
    payloads = [b"\xc1", encode([1.0, [7]]), encode(batch(stored([1], 2), stored([2], 1)))]
    assert len(beliefs(snapshot(payloads))) == 2


def test_memory_follows_the_cache_and_not_its_history(monkeypatch):
    monkeypatch.setattr(compaction, "_NUM_RECENTLY_GONE", 10)
    chains = [range(first, first + 5) for first in range(0, 10_000, 5)]
    cached = folded(encode(batch(stored(chain), removed(*chain))) for chain in chains)
    assert len(cached) <= 10


def test_stores_without_removals_stop_at_the_limit(monkeypatch):
    monkeypatch.setattr(compaction, "MAX_BLOCKS", 100)
    assert len(folded(encode(batch(stored([h]))) for h in range(1000))) <= 100


def test_a_snapshot_that_cannot_fit_its_numbers_is_not_sent(monkeypatch):
    monkeypatch.setattr(compaction, "_MAX_BATCH_BYTES", 1000)
    assert list(folded([encode(batch(stored(range(100))))]).snapshot(range(1))) == []
