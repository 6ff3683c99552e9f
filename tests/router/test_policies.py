import math
from pathlib import Path

import pytest

from kvevents.router import Policy, PolicyError, Router
from kvevents.router.policy import POLICIES, make_policy
from tests.router.fleets import Bench, assert_idle, text


@pytest.mark.parametrize("name", POLICIES)
async def test_every_policy_places_any_request(name):
    with Router(policy=name) as router:
        router.add_engine("a", dp_size=3)
        placements = [await router.acquire(text(100)) for _ in range(6)]
        assert {placement.rank for placement in placements} == {0, 1, 2}
        placements += [router.place(), router.place([7]), router.place(num_tokens=50)]
        for placement in placements:
            assert next(iter(placement.explain())) == ("a", placement.rank)
            assert len(str(placement.explain()).splitlines()) == 4
            placement.release()
        assert_idle(router._placer)


def test_round_robin_ignores_load_and_least_loaded_ignores_the_cache():
    prompt = text(5000)
    for policy, choices in ("round-robin", {0, 1}), ("least-loaded", {1}):
        bench = Bench(2, policy)
        bench.hold(0, prompt)
        bench.place(text(10), on=0)
        assert {bench.choice(prompt) for _ in range(4)} == choices


def costs_of(policy):
    """Rank 0 holds 3,200 of the 4,000 tokens and has a prefill of 1,600; rank 1 decodes 640.

    Each request's memory includes a partial block of 32 tokens.
    """
    bench, prompt = Bench(2, policy), text(4000)
    bench.hold(0, prompt[:3200])
    bench.place(text(1600), on=0)
    bench.decoding(text(640), on=1)
    for rank in bench.ranks:
        rank.books.capacity_tokens = 6400
    return [sum(terms.values()) for terms in bench.place(prompt).costs]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("dynamo", [(1600 + 800) + 5632, 4000 + 4672]),
        ("dynamo:prefill_load_scale=16,overlap_score_credit=4", [5632, 16 * 4000 + 4672]),
        ("lmetric", [(1600 + 800) * 2, 4000 * 2]),
        ("llm-d", [1600 + 800, math.inf]),
        ("llm-d:affinity_threshold=0.81", [1600 + 800, 4000]),
        ("llm-d:max_ttft_penalty_s=0.1", [1600 + 800, 4000]),
        ("llm-d-weighted", [-3 * 0.8 + 2 * 1632 / 6400, 2 * 672 / 6400]),
    ],
)
def test_baselines_follow_their_formulas(policy, expected):
    assert costs_of(policy) == pytest.approx(expected)


def test_dynamo_queues_only_while_every_rank_is_busy():
    bench = Bench(2, "dynamo:queue_threshold=0.5,queue_policy=wspt")
    running = [bench.submit(text(5000)) for _ in range(2)]
    _, short = bench.submit(text(9000)), bench.submit(text(4200))
    assert all(booking.is_prefilling for booking in running)
    bench.first_token(running[0])
    assert bench.woken == [short]


def test_cache_aware_follows_past_requests_until_the_load_is_lopsided():
    bench, prompt = Bench(2, "cache-aware:balance_abs_threshold=4"), text(1000)
    ranks = [bench.place(prompt + text(100)).rank for _ in range(6)]
    assert [rank is ranks[0] for rank in ranks] == [True] * 5 + [False]


def test_cache_aware_ignores_a_small_match():
    bench, prompt = Bench(2, "cache-aware"), text(1000)
    assert bench.place(prompt).rank is not bench.place(prompt + text(3000)).rank


class ByPrefix(Policy):
    def choose(self, pool, request, clock):
        return request.prefix_keys()[0] % pool.size


@pytest.mark.parametrize("policy", [ByPrefix(), f"{__name__}.ByPrefix"])
def test_a_policy_of_ones_own(policy):
    with Router(policy=policy) as router:
        router.add_engine("a", dp_size=64)
        prefix = text(32)
        assert len({router.place(prefix + text(100)).rank for _ in range(20)}) == 1
        assert len({router.place(text(100)).rank for _ in range(20)}) > 1


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("dynamic", "choose from default, round-robin"),
        ("dynamo:scale=2", "no setting 'scale'; it has prefill_load_scale"),
        ("default:x=1", "it has none"),
        ("dynamo:queue_policy=lifo", "queue_policy"),
        ("llm-d:affinity_threshold", "affinity_threshold"),
        ("llm-d:affinity_threshold=nan", "affinity_threshold"),
        ("no.such.Policy", "cannot import"),
        ("pathlib.Path", "not a subclass"),
        (ByPrefix, "an instance of Policy"),
    ],
)
def test_a_wrong_policy_is_named_with_its_fix(spec, cause):
    with pytest.raises(PolicyError, match=cause):
        make_policy(spec)


def test_the_manuals_example_works():
    page = (Path(__file__).parents[2] / "docs/policy.md").read_text()
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    with names["router"] as router:
        router.add_engine("a", dp_size=2)
        assert router.place(text(100)).explain()["a", 0] == {"miss": 100, "load": 0}
