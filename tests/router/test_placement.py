import asyncio
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kvevents.router import NoRankError, Router, TokenIdsError
from kvevents.router.rank import GUESS_TTL_S
from tests.router.fleets import Bench, assert_idle, text
from tests.support import wait_until


@pytest.fixture
def router():
    with Router() as router:
        router.add_engine("a", dp_size=4)
        yield router


def in_flight(router):
    return sum(rank.in_flight for rank in router.status())


def test_an_exception_releases_the_booking(router):
    with pytest.raises(KeyError), router.place(text(1000)):
        assert in_flight(router) == 1
        raise KeyError
    assert_idle(router._placer)


def test_a_refused_request_books_nothing(router):
    with pytest.raises(TokenIdsError):
        router.place([1, -2])
    with pytest.raises(NoRankError):
        router.place(text(10), exclude={"a"})
    assert_idle(router._placer)


def test_repeated_and_late_calls_change_nothing(router):
    with router.place(text(1000)):
        placement = router.place(text(1000))
        for call in ["first_token", "served", "first_token", "release", "release", "first_token"]:
            getattr(placement, call)()
        assert in_flight(router) == 1
    assert_idle(router._placer)


def test_a_dropped_placement_is_released_even_by_a_collection_under_the_lock(router):
    cycle = [router.place(text(1000))]
    cycle.append(cycle)
    del cycle
    with router._lock:
        gc.collect()
    assert in_flight(router) == 0
    assert_idle(router._placer)


def test_a_placement_that_is_never_released_expires():
    with Router(booking_ttl_s=0.05) as router:
        router.add_engine("a")
        placement = router.place(text(1000))
        wait_until(lambda: in_flight(router) == 0)
        placement.first_token()
        placement.release()
        assert_idle(router._placer)


def test_bookings_stay_exact_when_an_engine_is_removed_and_added_again(router):
    placements = [router.place(text(1000)) for _ in range(8)]
    router.remove_engine("a")
    placements.pop().release()
    router.add_engine("a", dp_size=4)
    assert in_flight(router) == 7
    for placement in placements:
        placement.release()
    assert_idle(router._placer)


def test_many_threads_and_loops_leave_the_books_empty(router):
    prefixes = [text(3000) for _ in range(4)]

    async def work(rng):
        for _ in range(150):
            tokens = rng.choice(prefixes) + text(rng.randrange(3000))
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.choice([0, 0.002, 1])):
                    placement = await router.acquire(tokens)
                    await asyncio.sleep(0.001)
                    rng.choice([placement.first_token, placement.served, placement.explain])()
                    rng.choice([placement.release, placement.explain])()
            placement = None

    with ThreadPoolExecutor(8) as threads:
        results = threads.map(asyncio.run, [work(random.Random(seed)) for seed in range(8)])
        for _ in range(10):
            router.add_engine("b", dp_size=2)
            router.remove_engine("b")
        list(results)
    router.add_engine("b", dp_size=2)
    gc.collect()
    assert in_flight(router) == 0
    assert_idle(router._placer)


def test_explain_gives_every_ranks_terms_as_they_were(router):
    prompt = text(8000)
    with router.place(prompt) as first:
        second = router.place(prompt + text(100))
    with router.place(text(50_000)):
        explanation = second.explain()
    (chosen, warm), (_, cold), *_ = explanation.items()
    assert (chosen, len(explanation)) == ((first.engine, first.rank), 4)
    assert warm["backlog"] > 0 == cold["backlog"]
    assert warm["prefill"] < 0.02 < 0.2 < cold["prefill"] < 0.3
    header, *rows = str(explanation).splitlines()
    assert header.split() == ["engine", "rank", *warm, "cost"]
    assert rows[0].split()[-1] == f"{sum(warm.values()):.3f}"


@pytest.mark.parametrize("proof", ["first_token", "served", "__enter__"])
def test_an_engine_without_events_is_guessed_to_hold_what_it_served(router, proof):
    prompt = text(1000)
    with router.place(prompt) as first:
        getattr(first, proof)()
    for _ in range(4):
        with router.place(prompt + text(10)) as second:
            assert (second.rank, second.cached_tokens) == (first.rank, 960)
    assert not first.has_events
    assert router.match(prompt) == {}


def test_nothing_is_guessed_from_a_request_that_failed(router):
    prompt = text(1000)
    router.place(prompt).release()
    with suppress(OSError), router.place(prompt):
        raise OSError
    assert router.place(prompt).best_cached_tokens == 0


def test_guesses_are_bounded_by_the_capacity_and_expire():
    bench, prompts = Bench(1), [text(1025) for _ in range(10)]
    rank = bench.ranks[0]
    rank.guess_from_now_on()
    rank.books.capacity_tokens = 4096
    for prompt in prompts:
        bench.release(bench.decoding(prompt))
    assert [bench.place(prompt).cached_tokens for prompt in prompts] == [0] * 6 + [1024] * 4
    rank.expire_guesses(GUESS_TTL_S)
    assert rank.view.tree.num_nodes == 0


def test_a_closed_router_says_so():
    with Router() as router:
        router.add_engine("a")
        router.place([1]).release()
    with pytest.raises(NoRankError, match="has been closed"):
        router.place([1])
