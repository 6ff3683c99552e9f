import asyncio
import random
import threading

import pytest

from kvevents.router import NoRankError, OverloadedError, Policy, Router
from kvevents.router.clock import STEP_S, prefill_s
from tests.router.fleets import Bench, assert_idle, text
from tests.stock import StockPublisher
from tests.support import eventually

LONG = 100_000  # tokens, which take 7.75 s


def test_with_spare_capacity_nothing_waits():
    bench = Bench(4)
    assert all(bench.submit(text(20_000)).is_prefilling for _ in range(4))
    bench = Bench(4)
    assert all(bench.submit(text(100)).is_prefilling for _ in range(32))


def test_a_short_request_passes_a_long_one():
    bench = Bench(1)
    running = bench.submit(text(20_000))
    long, short = bench.submit(text(20_000)), bench.submit(text(4000))
    bench.wait(0.5)
    assert not bench.woken
    bench.first_token(running)
    assert bench.woken == [short]
    bench.wait(0.01)
    bench.first_token(short)
    assert bench.woken == [short, long]


def test_a_cached_prompt_counts_as_short():
    bench, conversation = Bench(1), text(50_000)
    bench.hold(0, conversation)
    bench.submit(text(20_000))
    bench.submit(text(8000))
    warm = bench.submit(conversation)
    bench.wait(1)
    assert bench.woken[0] is warm


def test_a_long_request_does_not_starve_behind_short_ones():
    bench = Bench(1)
    bench.submit(text(8000))
    long = bench.submit(text(30_000))
    while long not in bench.woken:
        assert bench.now < 30
        bench.submit(text(4000))  # twice what the rank can do
        bench.wait(0.05)
    assert len(bench.woken) > 10


def test_a_large_request_is_not_starved_of_memory_by_small_ones():
    bench = Bench(1)
    bench.ranks[0].books.capacity_tokens = 20_000
    running = [bench.decoding(text(2000)) for _ in range(5)]
    large = bench.submit(text(19_000))
    while not large.is_prefilling:
        assert bench.now < 20
        bench.wait(0.5)
        if (small := bench.submit(text(2000))).is_prefilling:
            running.append(small)
        bench.release(running.pop(0))


def test_prefills_that_show_no_first_token_run_down_by_estimate():
    bench = Bench(1)
    bench.submit(text(20_000))
    waiter = bench.submit(text(20_000))
    bench.wait(0.9 * prefill_s(0, 20_000))
    assert not waiter.is_prefilling
    bench.wait(0.1 * prefill_s(0, 20_000))
    assert waiter.is_prefilling


def test_estimates_that_nothing_ever_checks_stop_holding_requests():
    bench = Bench(1)
    for _ in range(32):
        bench.release(bench.submit(text(100)))
    first, second = bench.submit(text(20_000)), bench.submit(text(20_000))
    assert second.is_prefilling
    bench.wait(STEP_S + prefill_s(0, 20_000))
    bench.first_token(first)
    assert not bench.submit(text(20_000)).is_prefilling


def test_overload_refuses_newcomers_and_serves_all_who_got_in():
    bench = Bench(2, max_wait_s=5)
    with pytest.raises(OverloadedError, match=r"overloaded: 5\.\d+ s of prefill"):
        for _ in range(100):
            bench.submit(text(20_000))
    num_waiting = bench.placer.queue.size
    assert 10 < num_waiting < 20
    bench.wait(7)
    assert len(bench.woken) == num_waiting
    assert all(waiter.error is None for waiter in bench.woken)


def test_a_line_that_does_not_move_refuses_newcomers():
    bench = Bench(1, max_wait_s=5)
    bench.ranks[0].books.capacity_tokens = 10_000
    bench.decoding(text(9900))
    bench.submit(text(1000))
    bench.wait(6)
    with pytest.raises(OverloadedError, match="has waited for 6 s"):
        bench.submit(text(1000))


def test_long_requests_at_the_back_do_not_get_a_short_one_refused():
    bench = Bench(1, max_wait_s=5)
    bench.submit(text(LONG))
    bench.submit(text(LONG))
    with pytest.raises(OverloadedError):
        bench.submit(text(LONG))
    assert bench.submit(text(1000)).priority is not None


def test_requests_that_skip_the_queue_cannot_starve_it():
    bench = Bench(1, max_wait_s=5)
    bench.place(text(LONG))
    waiter = bench.submit(text(1000))
    for _ in range(11):
        bench.place(text(30_000))
        bench.wait(1)
    assert bench.woken == [waiter]


def test_an_engine_without_events_is_not_throttled_for_long():
    bench = Bench(1)
    bench.ranks[0].guess_from_now_on()
    for _ in range(8):
        bench.submit(text(LONG))
    bench.wait(2.2)
    assert len(bench.woken) == 7


def test_a_prompt_that_can_never_fit_goes_straight_to_the_engine_for_its_refusal():
    bench = Bench(1)
    bench.ranks[0].books.capacity_tokens = 10_000
    bench.decoding(text(100))
    assert bench.submit(text(11_000)).is_prefilling


def test_an_overloaded_model_holds_up_no_other():
    bench = Bench(0)
    for name in "xy":
        bench.fleet.add_rank(name, 0, model=name)
    for _ in range(50):
        bench.submit(text(4000), model="x")
    assert bench.submit(text(50_000), model="y").is_prefilling


def test_a_new_rank_takes_from_the_queue():
    bench = Bench(1)
    bench.submit(text(LONG))
    waiter = bench.submit(text(1000))
    bench.fleet.add_rank("b", 0)
    bench.wait(0.11)
    assert (bench.woken, waiter.rank.engine) == ([waiter], "b")


def test_a_long_queue_costs_few_choices_for_each_event():
    bench, choices = Bench(64), []
    for _ in range(1000):
        bench.submit([], num_tokens=20_000)
    choose = bench.placer.policy.choose
    bench.placer.policy.choose = lambda *arguments: choices.append(1) or choose(*arguments)
    for _ in range(100):
        bench.submit([], num_tokens=20_000)
        bench.wait(0.001)
    assert len(choices) <= 100 * 20
    bench.wait(1000 / 64 * prefill_s(0, 20_000))
    assert len(bench.woken) >= 1000 - 64


@pytest.mark.parametrize("policy", ["default", "dynamo:queue_threshold=0,queue_policy=wspt"])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_events_leaves_the_books_empty(policy, seed):
    rng, bench, bookings = random.Random(seed), Bench(3, policy, max_wait_s=1e9), []
    prefixes = [text(rng.randrange(5000)) for _ in range(4)]
    bench.ranks[0].books.capacity_tokens = 12_000
    for _ in range(1000):
        action = rng.choice(["place", *["submit", "first_token", "release"] * 3])
        if action in ("submit", "place"):
            tokens = rng.choice(prefixes) + text(rng.randrange(3000))
            bookings.append(getattr(bench, action)(tokens))
        elif bookings:
            booking = rng.choice(bookings)
            getattr(bench, action)(booking)
            if action == "release" and rng.random() < 0.9:
                bookings.remove(booking)
        bench.wait(rng.expovariate(50))
    assert bench.woken
    assert len(set(bench.woken)) == len(bench.woken)
    for booking in rng.sample(bookings, len(bookings)):
        bench.release(booking)
    assert_idle(bench.placer)


@pytest.fixture
def router():
    with StockPublisher() as engine, Router() as router:
        router.add_engine("a", events=engine.events)
        yield router


async def waiting(router, length=1000):
    num_queued = router.num_queued
    task = asyncio.create_task(router.acquire(text(length)))
    await asyncio.sleep(0)
    assert router.num_queued == num_queued + 1
    return task


async def test_a_first_token_on_another_thread_wakes_the_waiter(router):
    running = await router.acquire(text(LONG))
    task = await waiting(router)
    threading.Thread(target=running.first_token).start()
    with await asyncio.wait_for(task, 5) as placement:
        assert (placement.engine, router.num_queued) == ("a", 0)


async def test_the_router_wakes_a_waiter_when_the_backlog_has_run_down(router):
    with await router.acquire(text(10_000)), await asyncio.wait_for(await waiting(router), 5):
        assert router.status()[0].in_flight == 2


async def test_place_never_waits(router):
    with router.place(text(LONG)), router.place(text(LONG)):
        assert router.num_queued == 0


@pytest.mark.parametrize("is_booked", [False, True])
async def test_a_cancelled_waiter_leaves_no_trace(router, is_booked):
    running = await router.acquire(text(LONG))
    task = await waiting(router)
    if is_booked:  # but not yet awake
        running.release()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    running.release()
    assert_idle(router._placer)


@pytest.mark.parametrize("end", [Router.close, lambda router: router.remove_engine("a")])
async def test_waiters_fail_when_no_rank_is_left(router, end):
    with await router.acquire(text(LONG)):
        task = await waiting(router)
        end(router)
        with pytest.raises(NoRankError):
            await asyncio.wait_for(task, 5)
        assert router.num_queued == 0


async def test_a_waiter_whose_loop_was_closed_is_released(router):
    def abandon():
        loop = asyncio.new_event_loop()
        task = loop.run_until_complete(waiting(router))
        loop.close()
        task._log_destroy_pending = False
        return task

    with await router.acquire(text(LONG)):
        task = await asyncio.to_thread(abandon)
    await eventually(lambda: router.status()[0].in_flight == 0)
    assert not task.done()


async def test_a_policys_fault_reaches_the_waiter_and_no_one_else():
    class Fragile(Policy):
        is_broken = False

        def cost(self, books, request):
            return {"fault": 1 / (not self.is_broken)}

        def hold_until(self, pool, request, clock):
            return clock.now + 100 * pool.ranks[0].books.num_requests

    with Router(policy=(policy := Fragile())) as router:
        router.add_engine("a")
        with await router.acquire(text(10)):
            task = await waiting(router)
            policy.is_broken = True
        with pytest.raises(ZeroDivisionError):
            await task
        assert_idle(router._placer)
