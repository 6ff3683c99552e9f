"""The view against naive models, hostile bytes, lost history and its limits."""

import random
from collections import Counter
from itertools import pairwise

import msgspec
import pytest

from kvevents.codec import PayloadError, decode_batch
from kvevents.engine.request import Request
from kvevents.engine.runner.simulated import Reciter
from kvevents.engine.scheduler import Scheduler, SchedulerConfig
from kvevents.events import BlockStored, KVEventBatch
from tests.router.views import OneRank
from tests.stock import (
    CLEARED,
    document,
    payload,
    remove_document,
    removed,
    store_document,
    stored,
)

DOC = document(1)


@pytest.mark.parametrize("seed", range(6))
def test_the_view_equals_the_schedulers_cache(seed):
    rng, rank = random.Random(seed), OneRank()
    config = SchedulerConfig(num_blocks=24, block_size=4, max_num_batched_tokens=32)
    scheduler, runner, prompts = Scheduler(config), Reciter(), [([1], None)]
    for step in range(600):
        if rng.random() < 0.2 and step % 150 < 100:
            tokens, salt = rng.choice(prompts)
            tokens = tokens[: rng.randint(1, 30)] + rng.choices(range(3), k=rng.randint(0, 20))
            prompts.append((tokens, rng.choice([salt, salt, None, "salt"])))
            scheduler.add(Request(str(step), tokens, rng.randint(1, 25), cache_salt=prompts[-1][1]))
        if rng.random() < 0.1:
            scheduler.abort(str(step - rng.randrange(10)))
            scheduler.reset_cache()
        plan = scheduler.schedule()
        scheduler.update(plan, runner.generate(plan))
        assert rank.view.ingest(msgspec.msgpack.encode(KVEventBatch(0, scheduler.take_events())))
        for tokens, salt in prompts[-12:]:
            longer = [*tokens, *range(100, 112)]
            truth = scheduler.cached_tokens(longer, salt)
            assert rank.survey(longer, cache_salt=salt).confirmed_tokens == truth
    assert scheduler.stats().num_preemptions and rank.counters.removed and rank.counters.clears
    rank.check_tree()


@pytest.mark.parametrize("seed", range(6))
def test_the_view_equals_a_count_of_copies_whatever_the_order_of_removal(seed):
    rng, rank, copies, names = random.Random(seed), OneRank(), Counter(), {}

    def name(prefix):
        return names.setdefault(tuple(prefix), len(names)) if prefix else None

    def naive_hit(tokens):
        return next((i for i in range(len(tokens)) if not copies[name(tokens[: i + 1])]), 9)

    for _ in range(1500):
        tokens = rng.choices(range(3), k=9)
        if rng.random() < 0.4:
            start = rng.randint(0, min(8, naive_hit(tokens)))
            hashes = [name(tokens[: i + 1]) for i in range(start, rng.randint(start + 1, 9))]
            if start or not all(copies[hash] for hash in hashes):
                copies.update(hashes)
            rank.apply(stored(hashes, tokens[start:][: len(hashes)], name(tokens[:start])))
        elif held := list(+copies):
            hashes = rng.sample(held, min(len(held), 3))
            copies.subtract(hashes)
            rank.apply(*map(removed, hashes))
        assert rank.hit(tokens) == naive_hit(tokens)
    rank.check_tree()
    rank.apply(removed(*copies.elements()))
    rank.settle()
    assert rank.tree.num_nodes == 0


def mutations(rng, count):
    samples = [
        payload(store_document(1, extra_keys=[["s"], [["image", 3]], None, None]), removed(1003)),
        payload(stored([b"a" * 32], [[1, 2], [2, 3]], 1000), CLEARED, list(removed(7).values())),
        payload(stored([1002], DOC, block_size=16, kv_cache_spec_kind="mamba", group_idx=1)),
        payload(msgspec.msgpack.encode(list(store_document(1, medium="CPU").values()))),
        payload(stored([1001, 1000], DOC[:32], 1002), remove_document(1), rank=3),
    ]
    for _ in range(count):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.choice([0, 1, 1, 2, 5])):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        yield bytes(data)


@pytest.mark.parametrize("seed", range(3))
def test_both_decoders_survive_mutated_payloads_and_agree_on_them(seed):
    rank, num_compared = OneRank(), 0
    for data in mutations(random.Random(seed), 5000):
        before = rank.counters
        is_batch = rank.view.ingest(data)
        rank.tiers(DOC)
        try:
            decoded = decode_batch(data)
        except PayloadError:
            continue
        assert is_batch
        if not decoded.num_skipped and rank.counters.malformed == before.malformed:
            events = [event for event in decoded.batch.events if isinstance(event, BlockStored)]
            assert rank.counters.stored - before.stored == sum(len(e.block_hashes) for e in events)
            num_compared += 1
    assert num_compared > 1000
    rank.check_tree()


def nonsense(rng, text):
    """A well-formed event that no engine would send."""
    hashes = rng.choices(range(40), k=rng.randint(0, 4))
    where = {"medium": rng.choice(["GPU"] * 6 + ["CPU", "DISK"])}
    where["group_idx"] = rng.choice([0] * 20 + [1, 2])
    if rng.random() < 0.5:
        return CLEARED if rng.random() < 0.01 else removed(*hashes, **where)
    size, start = rng.choice([16] * 20 + [0, 1, 8, 32]), 16 * rng.randrange(4)
    tokens = text[start:][: size * rng.choice([len(hashes)] * 9 + [1])]
    kind = rng.choice([None] * 99 + ["mamba", "sliding_window"])
    parent = rng.choice([None, rng.randrange(40), rng.randrange(40)])
    tokens = list(pairwise([*tokens, 0])) if rng.random() < 0.002 else tokens
    return stored(hashes, tokens, parent, size, kv_cache_spec_kind=kind, **where)


@pytest.mark.parametrize("seed", range(3))
def test_the_tree_stays_sound_under_events_that_make_no_sense(seed):
    rng, rank, text = random.Random(seed), OneRank(), document(1, 200)
    prompt = rank.view.in_flight[0] = rank.prompt(text)
    for step in range(4000):
        rank.apply(*(nonsense(rng, text) for _ in range(rng.randint(1, 3))))
        gpu, cpu, disk = rank.tiers(text)
        assert 0 <= gpu <= cpu <= disk <= len(text)
        if rng.random() < 0.02:
            rank.view.correct(prompt, gpu, 1, rank.view.num_removals - rng.randrange(2))
        if step % 50 == 0:
            rank.check_tree()
    assert rank.counters.relearned


def test_a_payload_larger_than_usual_is_applied_whole():
    rank, tokens = OneRank(), list(range(400_000))
    rank.apply(stored(range(len(tokens)), tokens))
    assert rank.hit(tokens) == len(tokens)


def test_equal_tokens_under_countless_hashes_do_not_crowd_out_other_blocks():
    """Old engines hash a salt without publishing it."""
    rank, twins = OneRank(), range(10**6, 10**6 + 50_000)
    rank.apply(*(stored([hash], DOC[:16]) for hash in twins), *map(store_document, range(2, 99)))
    assert [rank.hit(document(number)) for number in range(1, 99)] == [16] + [64] * 97
    rank.apply(removed(*twins))
    rank.check_tree()
    assert (rank.hit(DOC), rank.tree.num_nodes) == (0, 97 * 4)


def test_memory_plateaus_under_churn_and_is_given_back_at_the_end():
    rank, rooms = OneRank(), []
    for number in range(1, 10_001):
        rank.apply(store_document(number, 100, 1), remove_document(number - 50, 100))
        rooms.append(rank.view.storage.room)
    assert rooms[100] == rooms[-1]
    rank.apply(*(remove_document(number, 100) for number in range(9951, 10_001)))
    rank.settle()
    assert rank.tree.num_nodes == 0
    assert rank.view.storage.room < rooms[100] / 10


@pytest.mark.parametrize("parent", [None, 7], ids=["placed", "orphans"])
def test_the_cap_holds_when_nothing_is_ever_removed(parent):
    rank = OneRank(max_blocks=100)
    for number in range(1, 200):
        rank.apply(store_document(number, parent=parent))
        assert rank.tree.num_nodes <= 100
    assert rank.counters.evicted + rank.tree.num_nodes == 199 * 4
    assert "cap of 100" in rank.view.loss


def continue_prefix(rank, tokens, length, hashes, parent):
    """The engine stores what follows a prefix, of whose storing we have not heard."""
    rank.apply(stored(hashes, tokens[length : length + 16 * len(hashes)], parent))


def test_a_prefix_is_relearned_from_a_request_in_flight_and_goes_with_its_last_block():
    rank, tokens = OneRank(), document(1, 100)
    rank.view.in_flight[1] = rank.prompt(tokens, cache_salt="s")
    continue_prefix(rank, tokens, 64, [5, 6], parent=4)
    assert (rank.hit(tokens, cache_salt="s"), rank.hit(tokens)) == (96, 0)
    rank.apply(removed(6, 5))
    assert rank.hit(tokens, cache_salt="s") == 64
    rank.apply(removed(4))
    rank.check_tree()
    assert rank.tree.num_nodes == 0


def test_a_relearned_prefix_stands_while_any_branch_of_it_does():
    rank, long, short = OneRank(), document(1, 80), DOC[:32] + document(2, 16)
    rank.view.in_flight.update({1: rank.prompt(long), 2: rank.prompt(short)})
    continue_prefix(rank, long, 64, [5], parent=4)
    continue_prefix(rank, short, 32, [13], parent=2)
    rank.apply(removed(5, 4, 3))
    assert (rank.hit(long), rank.hit(short)) == (32, 48)
    rank.apply(removed(13, 2))
    rank.check_tree()
    assert rank.tree.num_nodes == 0


@pytest.mark.parametrize(
    "prompts",
    [
        [(DOC, None), (DOC, "salt")],
        [(DOC, None), (document(2, 32) + DOC[32:], None)],
        [(DOC[:48] + DOC[32:], None)],
        [(document(2), None)],
        [(DOC[:36], None)],
    ],
    ids=["two salts", "two prefixes", "two places", "another prompt", "too few tokens"],
)
def test_nothing_is_relearned_from_doubtful_evidence(prompts):
    rank = OneRank()
    for ticket, (tokens, salt) in enumerate(prompts):
        rank.view.in_flight[ticket] = rank.prompt(tokens, cache_salt=salt)
    continue_prefix(rank, DOC, 32, [3], parent=2)
    assert (rank.hit(DOC), rank.counters.relearned, rank.counters.orphans) == (0, 0, 1)


def test_a_miss_that_nothing_explains_corrects_the_view():
    rank = OneRank()
    rank.apply(*map(store_document, (1, 2, 3, 4)))
    rank.view.correct(rank.prompt(DOC), 64, 16, rank.view.num_removals)
    assert (rank.hit(DOC), rank.hit(document(2))) == (16, 64)
    for number in (2, 3):
        rank.view.correct(rank.prompt(document(number)), 64, 0, rank.view.num_removals)
    assert (rank.hit(document(4)), rank.counters.corrections) == (0, 3)
    assert "kept missing" in rank.view.loss


def test_a_miss_that_an_eviction_explains_changes_nothing():
    rank = OneRank()
    rank.apply(store_document(1))
    at_placement = rank.view.num_removals
    rank.apply(remove_document(1), store_document(1))
    rank.view.correct(rank.prompt(DOC), 64, 0, at_placement)
    assert (rank.hit(DOC), rank.counters.corrections) == (64, 0)
