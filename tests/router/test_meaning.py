"""What events mean, engine by engine."""

import hashlib
from itertools import pairwise

import msgspec
import numpy as np
import pytest

from kvevents.router import TokenIdsError
from tests.router.views import OneRank
from tests.stock import CLEARED, document, remove_document, removed, store_document, stored

DOC = document(1)
HASHES = [1000, 1001, 1002, 1003]


@pytest.fixture
def rank():
    rank = OneRank()
    yield rank
    rank.check_tree()


def as_array(event):
    return list(event.values())


def wrapped(event):
    return msgspec.msgpack.encode(as_array(event))


@pytest.mark.parametrize("shape", [dict, as_array, wrapped])
@pytest.mark.parametrize(
    "name",
    [
        lambda i: i,
        lambda i: -1 - i,
        lambda i: 2**64 - 1 - i,
        lambda i: hashlib.sha256(bytes([i])).digest(),
        lambda i: i.to_bytes(32, "little"),
    ],
    ids=["small", "signed", "unsigned", "digest", "padded"],
)
def test_any_hash_in_any_shape_names_a_block(rank, shape, name):
    rank.apply(shape(stored([name(0), name(1)], DOC[:32])))
    rank.apply(shape(stored([name(2), name(3)], DOC[32:], parent=name(1))))
    assert rank.hit(DOC) == 64
    rank.apply(shape(removed(name(3))))
    assert rank.hit(DOC) == 48


def test_a_signed_hash_is_its_unsigned_twin(rank):
    rank.apply(stored([2**64 - 5], DOC[:16]), removed(-5))
    assert rank.tree.num_gpu == 0


@pytest.mark.parametrize("block_size", [1, 3, 16, 64, 528])
def test_the_block_size_comes_from_the_events(rank, block_size):
    tokens = document(1, 3 * block_size)
    rank.apply(stored([1, 2, 3], tokens))
    assert rank.hit(tokens) == 3 * block_size
    assert rank.hit(tokens[:-1]) == 2 * block_size  # the last token is always computed
    assert rank.hit([*tokens[:block_size], 5, *tokens[block_size:]]) == block_size


def test_a_partly_filled_block_extends_a_hit(rank):
    rank.apply(stored([1], DOC[:32]), stored([2], DOC[32:40], parent=1))
    assert rank.hit(DOC) == 40
    assert rank.hit(DOC[:39]) == 32


def test_token_pairs_need_the_token_after_the_block(rank):
    rank.apply(stored([1, 2], pairwise(DOC[:33])))
    assert rank.hit(DOC[:33]) == 32
    assert rank.hit(DOC[:32]) == rank.hit([*DOC[:32], 7, 7]) == 16


def test_bad_events_are_counted_and_their_neighbours_applied(rank):
    bad = [
        {"type": "BlockTeleported", "block_hashes": [1000]},
        {"type": "BlockRemoved", "block_hashes": "1000"},
        stored([5], ["a"] * 16),
        stored([5], DOC[:16], block_size=-16),
        ["BlockStored"],
        None,
        {1: 2},
    ]
    news = {"added_later": {"deep": [[1.5, b"x", msgspec.msgpack.Ext(3, b"abc")]]}}
    rank.apply(store_document(1, **news), *bad, [*as_array(store_document(2)), *[None] * 12, 7])
    assert (rank.hit(DOC), rank.hit(document(2)), rank.counters.malformed) == (64, 64, len(bad))


def test_any_nesting_in_an_unknown_field_is_skipped(rank):
    event = msgspec.msgpack.encode(store_document(1, deep="X"))
    rank.apply(msgspec.Raw(event.replace(b"\xa1X", b"\x91" * 1_000_000 + b"\x00")))
    assert rank.hit(DOC) == 64


def test_a_block_stays_until_its_last_copy_is_removed(rank):
    rank.apply(store_document(1), stored([1003], DOC[48:], parent=1002), removed(1003))
    assert rank.hit(DOC) == 64
    rank.apply(removed(1003))
    assert rank.hit(DOC) == 48


def test_a_prefix_announced_again_is_no_second_copy(rank):
    rank.apply(store_document(1), store_document(1), store_document(1))
    assert rank.tree.num_gpu == 4
    rank.apply(remove_document(1))
    assert rank.hit(DOC) == rank.tree.num_gpu == 0


def test_a_publisher_that_removes_only_the_last_copy_leaves_no_hit(rank):
    rank.apply(store_document(1), store_document(1), stored([1003], DOC[48:], parent=1002))
    rank.apply(remove_document(1))
    assert rank.hit(DOC) == 0


def test_a_hit_stops_at_a_removed_block_and_resumes_when_it_returns(rank):
    rank.apply(store_document(1), removed(1001))
    assert rank.hit(DOC) == 16
    rank.check_tree()
    rank.apply(stored([1001], DOC[16:32], parent=1000))
    assert rank.hit(DOC) == 64


def test_a_clear_spares_what_follows_it_in_the_batch(rank):
    rank.apply(store_document(1))
    rank.apply(store_document(2), CLEARED, store_document(3))
    assert [rank.hit(document(i)) for i in (1, 2, 3)] == [0, 0, 64]


def test_adapters_salts_and_images_match_only_themselves(rank):
    def first(*keys, rest=None):
        return [list(keys), rest, rest, rest]

    variants = [
        ({}, {}),
        ({"lora_name": "x", "extra_keys": [["x"]] * 4}, {"lora_name": "x"}),
        ({"lora_name": "y"}, {"lora_name": "y"}),
        ({"extra_keys": first("x")}, {"cache_salt": "x"}),
        ({"cache_salt": "s"}, {"cache_salt": "s"}),
        (
            {"lora_name": "x", "extra_keys": first("x", "x", rest=["x"])},
            {"lora_name": "x", "cache_salt": "x"},
        ),
        ({"extra_keys": [[["cat", 4]], [["cat", -12]], None, None]}, {"media": [("cat", 4)]}),
        ({"extra_keys": first(["dog", 4])}, {"media": [("dog", 4)]}),
        ({"extra_keys": first(["dog", 5], "s")}, {"media": [("dog", 5)], "cache_salt": "s"}),
    ]
    for stored_one, (fields, _) in enumerate(variants):
        rank.apply(CLEARED, stored(HASHES, DOC, **fields))
        hits = [rank.hit(DOC, **identity) for _, identity in variants]
        assert hits == [64 * (i == stored_one) for i in range(len(variants))]


def test_removing_one_salt_leaves_the_other(rank):
    rank.apply(stored([1], DOC, cache_salt="one"), stored([2], DOC, cache_salt="two"), removed(1))
    assert (rank.hit(DOC, cache_salt="one"), rank.hit(DOC, cache_salt="two")) == (0, 64)


@pytest.mark.parametrize(
    ("fields", "hit"),
    [
        ({"lora_id": 3}, 0),
        ({"extra_keys": [None, None, [b"digest"], None]}, 32),
        ({"extra_keys": [None, ["image-of-an-old-engine"], None, None]}, 16),
    ],
)
def test_what_a_request_cannot_name_never_matches(rank, fields, hit):
    rank.apply(stored(HASHES, DOC, **fields))
    assert rank.hit(DOC) == hit


def test_a_hash_that_the_engine_reuses_stands_for_its_new_tokens(rank):
    rank.apply(stored([1], DOC[:16]), stored([1, 2], document(2, 32)))
    assert (rank.hit(DOC), rank.hit(document(2))) == (0, 32)


def test_orphans_are_counted_and_never_start_a_prompt(rank):
    rank.apply(stored([2, 3], DOC[:32], parent=1))
    assert (rank.hit(DOC), rank.counters.orphans, rank.tree.num_gpu) == (0, 2, 2)
    rank.apply(removed(3, 2))
    assert rank.tree.num_gpu == 0


@pytest.mark.parametrize(
    ("medium", "tiers"), [("CPU", (0, 64, 64)), ("CPU_PINNED", (0, 64, 64)), ("TAPE", (0, 0, 64))]
)
@pytest.mark.parametrize("removed_first", [False, True])
def test_a_copy_without_tokens_outlives_the_gpu_copy(rank, medium, tiers, removed_first):
    steps = [stored(HASHES, [], block_size=0, medium=medium), remove_document(1)]
    for event in [store_document(1), *(steps[::-1] if removed_first else steps)]:
        rank.apply(event)
    assert rank.tiers(DOC) == tiers
    rank.apply(removed(1002, medium=medium))
    assert rank.tiers(DOC) == tuple(hit // 2 for hit in tiers)


def test_a_connector_may_use_its_own_hashes_and_block_size(rank):
    rank.apply(stored([1], DOC[:16]), stored([71, 72], DOC, medium="cpu"))
    assert rank.tiers(DOC) == (16, 64, 64)


def test_a_removal_touches_only_its_own_group_and_tier(rank):
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    mamba = {"group_idx": 0, "kv_cache_spec_kind": "mamba"}
    rank.apply(stored([1001, 1003], DOC, block_size=16, **mamba), store_document(1, **full))
    rank.apply(store_document(1, medium="CPU", **full), removed(1003, medium="CPU", group_idx=1))
    assert rank.hit(DOC) == 64
    rank.apply(removed(1003, group_idx=0))
    assert (rank.hit(DOC), rank.tree.num_gpu, rank.tree.num_cpu) == (32, 4, 3)


def test_a_sliding_window_needs_the_blocks_that_it_looks_back_on(rank):
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 32}
    rank.apply(stored(HASHES[2:], DOC, block_size=16, **window), store_document(1, group_idx=1))
    assert (rank.hit(DOC), rank.hit(DOC[:48])) == (64, 0)
    rank.apply(removed(1002, group_idx=0))
    assert rank.hit(DOC) == 0


def test_a_model_with_only_sliding_windows_needs_no_early_blocks(rank):
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 17}
    rank.apply(store_document(1, **window), removed(1000, 1001))
    rank.settle()
    assert (rank.hit(DOC), rank.hit(DOC[:32])) == (64, 0)


def test_sparse_groups_with_smaller_blocks_are_never_paired_with_tokens(rank):
    tokens = document(1, 512)
    sparse = [
        stored([2], tokens, block_size=size, group_idx=group, kv_cache_spec_kind="mamba")
        for group, size in enumerate((64, 8, 4))
    ]
    rank.apply(*sparse, stored([1, 2], tokens, group_idx=3))
    assert [rank.hit(tokens[:length]) for length in (512, 256, 64, 4)] == [512, 0, 0, 0]
    assert (rank.counters.unplaced, rank.tree.block_size) == (3, 256)


def test_a_hybrid_model_that_computes_a_prefix_again_has_two_copies(rank):
    mamba = {"block_size": 16, "kv_cache_spec_kind": "mamba"}
    rank.apply(stored([1003], DOC, **mamba), store_document(1, group_idx=1))
    rank.apply(stored([1001], DOC[:32], **mamba), store_document(1, 2, group_idx=1))
    rank.apply(remove_document(1) | {"group_idx": 1})
    assert rank.hit(DOC) == 32


def test_a_hybrid_model_that_announces_a_prefix_again_gains_no_state(rank):
    mamba = {"block_size": 16, "kv_cache_spec_kind": "mamba"}
    rank.apply(stored([1003], DOC, **mamba), store_document(1, group_idx=1))
    rank.apply(store_document(1, **mamba), store_document(1, group_idx=1))
    assert (rank.hit(DOC), rank.hit(DOC[:32])) == (64, 0)


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        lambda tokens: [np.int64(token) for token in tokens],
        lambda tokens: np.array(tokens, np.int32),
        lambda tokens: np.array(tokens, np.uint16),
        lambda tokens: np.repeat(tokens, 2)[::2],
        lambda tokens: msgspec.Raw(msgspec.json.encode(tokens)),
        lambda tokens: msgspec.Raw(f" {tokens}\n".encode()),
    ],
)
def test_token_ids_come_in_any_form(rank, form):
    rank.apply(store_document(1))
    assert rank.survey(form([*DOC, 1])).confirmed_tokens == 64


@pytest.mark.parametrize(
    "token_ids",
    [[1, -1], [2**32], [2**70], ["1"], [1.0], [[1]], [None], "text", b"ab", None, 5]
    + [np.array([1.0]), np.array([[1]]), np.array([-1], np.int32)]
    + [
        msgspec.Raw(text)
        for text in (b"", b"[", b"[1,]", b"[,1]", b"[-1]", b"[1.5]", b"[[1]]", b'"1"', b"[1 2]")
    ],
)
def test_other_things_are_refused_as_token_ids(rank, token_ids):
    with pytest.raises(TokenIdsError, match="flat list"):
        rank.prompt(token_ids)
