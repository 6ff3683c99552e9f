from collections import Counter, deque

import pytest

from kvevents.router.clock import STEP_S, prefill_s
from tests.router.fleets import Bench, text
from tests.stock import payload, removed


def test_the_longest_hit_wins_at_equal_load():
    bench, prompt = Bench(4), text(4000)
    bench.hold(1, prompt[:1000])
    bench.hold(2, prompt[:3000])
    assert {bench.choice(prompt) for _ in range(8)} == {2}


def test_tied_ranks_take_turns():
    bench = Bench(4)
    assert Counter(bench.choice(text(100)) for _ in range(8)) == dict.fromkeys(range(4), 2)


def test_a_faster_tier_wins_and_a_slower_one_beats_nothing():
    bench, prompt = Bench(4), text(4000)
    for number, medium in enumerate(["STORAGE", "CPU", "GPU"]):
        bench.hold(number, prompt, medium=medium)
        assert {bench.choice(prompt) for _ in range(4)} == {number}


def serve_in_waves(bench, system, running, num_requests):
    """64 at a time, each with a tail of its own. Returns how many each rank got."""
    counts = Counter()
    for _ in range(num_requests):
        if len(running) == 64:
            bench.release(running.popleft())
        bench.wait(0.06)
        running.append(bench.decoding(system + text(50)))
        bench.hold(running[-1].rank.rank, system)
        counts[running[-1].rank.rank] += 1
    return counts


@pytest.mark.parametrize("length", [300, 2000, 30_000])
def test_a_hot_prefix_spreads_and_a_new_engine_gets_work(length):
    bench, system, running = Bench(4), text(length), deque()
    bench.hold(0, system)
    assert len(serve_in_waves(bench, system, running, 64)) == 4
    assert max(serve_in_waves(bench, system, running, 64).values()) <= 20
    bench.ranks.append(bench.fleet.add_rank("b", 4))
    assert serve_in_waves(bench, system, running, 64)[4] >= 8


def test_a_prefix_that_is_always_a_little_crowded_is_copied_in_the_end():
    bench, system = Bench(2), text(4000)
    bench.hold(0, system)
    bench.decoding(system + text(50))
    choices = [bench.choice(system + text(50)) for _ in range(200)]
    assert set(choices[:10]) == {0}
    assert 1 in choices


def test_a_saturated_rank_does_not_break_affinity_for_the_others():
    bench, conversation = Bench(4), text(3000)
    bench.hold(1, conversation)
    for _ in range(200):
        bench.place(text(2000), on=0)
    assert {bench.choice(conversation + text(100)) for _ in range(8)} == {1}


def test_a_hit_is_given_up_if_its_rank_is_far_behind():
    bench, conversation = Bench(2), text(3000)
    bench.hold(0, conversation)
    bench.place(text(3000), on=0)
    assert bench.choice(conversation) == 0
    bench.place(text(60_000), on=0)
    assert bench.choice(conversation) == 1


@pytest.mark.parametrize("length", [1000, 2000, 20_000])
@pytest.mark.parametrize("num_ranks", [2, 4, 16])
def test_a_burst_on_a_new_prefix_stays_together_before_any_event(length, num_ranks):
    bench, prefix = Bench(num_ranks), text(length)
    siblings = [bench.place(prefix + text(length // 25)) for _ in range(8)]
    assert len({sibling.rank for sibling in siblings}) == 1
    assert siblings[1].cached_tokens >= length - 32


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_burst_too_large_for_one_rank_spreads(is_cached):
    bench, prefix = Bench(4), text(2000)
    if is_cached:
        bench.hold(0, prefix)
    counts = Counter(bench.place(prefix + text(20)).rank for _ in range(64))
    assert len(counts) == 4
    assert max(counts.values()) <= 24


def test_the_promise_of_a_prefix_goes_with_the_request_that_failed():
    bench, prefix = Bench(4), text(2000)
    bench.release(bench.place(prefix))
    assert bench.place(prefix).best_cached_tokens == 0


def test_requests_from_other_routers_count_as_load():
    bench = Bench(2)
    bench.ranks[0].books.num_foreign = 10
    assert {bench.choice(text(500)) for _ in range(4)} == {1}


def test_requests_without_token_ids_are_balanced_and_teach_no_speed():
    bench = Bench(4)
    bookings = [bench.place([], num_tokens=1000) for _ in range(8)]
    assert Counter(b.rank.rank for b in bookings) == dict.fromkeys(range(4), 2)
    bench.wait(100)
    for booking in bookings:
        bench.first_token(booking)
    assert bench.placer.clock.slowness == 1


@pytest.mark.parametrize("slowness", [0.1, 1, 100])
def test_the_fleets_speed_is_learned_from_a_few_first_tokens(slowness):
    bench = Bench(2)
    for _ in range(5):
        booking = bench.place(text(8000))
        bench.wait(slowness * (STEP_S + prefill_s(0, 8000)))
        bench.first_token(booking)
        bench.wait(1000)
    assert bench.placer.clock.slowness == pytest.approx(slowness, rel=0.06)


def test_waiting_behind_another_prefill_is_not_taken_for_slowness():
    bench = Bench(1)
    for booking in [bench.place(text(8000)) for _ in range(10)]:
        bench.wait(STEP_S + prefill_s(0, 8000))
        bench.first_token(booking)
    assert bench.placer.clock.slowness == pytest.approx(1, rel=0.01)


def test_capacity_is_learned_from_evictions():
    bench = Bench(1)
    documents = [bench.hold(0, text(4000)) for _ in range(5)]
    first = bench.decoding(text(12_000))
    bench.release(fits := bench.submit(text(12_000)))
    assert fits.priority is None and not bench.woken
    bench.ranks[0].view.ingest(payload(removed(*reversed(documents[0]))))
    too_large = bench.submit(text(12_000))
    bench.wait(5)
    assert not too_large.is_prefilling
    bench.release(first)
    assert too_large.is_prefilling


def test_a_stray_removal_is_not_taken_for_a_full_cache():
    bench = Bench(1)
    bench.ranks[0].view.ingest(payload(removed(bench.hold(0, text(160))[-1])))
    bench.decoding(text(1000))
    assert bench.submit(text(1000)).is_prefilling
