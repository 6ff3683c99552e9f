import dataclasses
import json

import pytest
from click.testing import CliRunner
from msgspec.structs import astuple, replace

from kvevents.cli.main import main
from kvevents.cli.simulation.fleet import Setup, Simulation
from kvevents.cli.simulation.results import summarize
from kvevents.cli.simulation.study import Study
from kvevents.cli.simulation.trace import Session, Trace, Turn, read_trace
from kvevents.cli.simulation.workloads import Author, chat
from kvevents.engine.runner.simulated import StepTimes
from kvevents.router.policy import make_policy
from tests.router.fleets import assert_idle
from tests.support import SHARED, needs_shared

SMALL = Setup(num_ranks=4, cache_tokens=100_000)


@pytest.fixture(scope="module")
def chats():
    trace = chat(Author(0))
    return dataclasses.replace(trace, sessions=trace.sessions[:120])


def play(trace, setup=SMALL, policy="default"):
    simulation = Simulation(trace, setup, make_policy(policy))
    outcomes = simulation.run()
    assert_idle(simulation.placer)
    return outcomes


def test_times_and_hits_are_those_of_the_model():
    turns = [Turn(1000, 11, [1, 2]), Turn(1100, 1, [1, 3, 4], delay_s=7)]
    times = StepTimes(step_s=0.01, token_s=1e-3, attention_pair_s=0, decode_kv_token_s=0)
    first, second = play(Trace([Session(0, turns)], 512), Setup(times=times, hop_s=0.002))
    assert first.first_token_s == pytest.approx(0.002 + 1.01 + 0.002)
    assert first.ended_s - first.first_token_s == pytest.approx(10 * 0.011)
    assert second.arrived_s == pytest.approx(first.ended_s + 7)
    assert (first.cached_tokens, second.cached_tokens) == (0, 512)


def test_the_router_knows_only_what_events_have_told_it(chats):
    on_time, late = (
        summarize("", play(chats, replace(SMALL, event_delay_s=delay_s)), 4)
        for delay_s in (0.005, 1000)
    )
    assert late.hit_rate < on_time.hit_rate - 0.1


@pytest.mark.parametrize("slowness", [0.25, 100])
def test_the_default_does_as_well_on_engines_of_any_speed(chats, slowness):
    def relative_ttft(slowness):
        times = StepTimes(
            **{
                name: slowness * value
                for name, value in zip(
                    StepTimes.__struct_fields__, astuple(StepTimes()), strict=True
                )
            }
        )
        sessions = [
            Session(slowness * start_s, [t._replace(delay_s=slowness * t.delay_s) for t in turns])
            for start_s, turns in chats.sessions
        ]
        setup = replace(SMALL, times=times, hop_s=0, cache_tokens=400_000)
        summary = summarize("", play(Trace(sessions, chats.block_size), setup), 4)
        assert summary.refused == 0
        return summary.ttft_mean_s / slowness

    assert relative_ttft(slowness) == pytest.approx(relative_ttft(1), rel=0.15)


@pytest.mark.parametrize("handicap", [{"is_streamed": False}, {"reports_capacity": False}])
def test_the_default_does_about_as_well_when_it_is_told_less(chats, handicap):
    trace = chats.paced(rate=12, seed=0)
    informed, handicapped = (
        summarize("", play(trace, setup), 4) for setup in (SMALL, replace(SMALL, **handicap))
    )
    assert handicapped.ttft_mean_s < 1.25 * informed.ttft_mean_s


def test_under_overload_some_are_refused_and_the_rest_are_served_in_time():
    sessions = [Session(i / 10, [Turn(20_000, 5, [i] * 40)]) for i in range(400)]
    summary = summarize("", play(Trace(sessions, 512), Setup(num_ranks=1)), 1)
    assert 200 < summary.refused < 300
    assert summary.ttft_max_s < 70


@needs_shared
def test_on_production_chat_the_default_leads_and_dynamo_hits_as_in_its_own_replay():
    with open(SHARED / "traces/mooncake-conversation.jsonl", "rb") as lines:
        study = Study(read_trace(lines, 512), Setup(), rate=10.7)
    ours, dynamo = study.run("default"), study.run("dynamo")
    assert dynamo.hit_rate == pytest.approx(0.107, abs=0.02)
    assert dynamo.ttft_mean_s > 1.7 * ours.ttft_mean_s
    assert dynamo.tpot_mean_s > 1.15 * ours.tpot_mean_s


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Seven documents, asked about in turn, two times a second."""
    path = tmp_path_factory.mktemp("trace") / "[bold]$x^.jsonl"
    requests = [
        {"timestamp": 500 * i, "input_length": 8000, "output_length": 20}
        | {
            "hash_ids": [
                *range(100 * (i % 7), 100 * (i % 7) + 12),
                *range(1000 + 4 * i, 1004 + 4 * i),
            ]
        }
        for i in range(100)
    ]
    path.write_text("\n".join(map(json.dumps, requests)))
    return path


def simulate(*arguments, **options):
    return CliRunner().invoke(main, ["simulate", *map(str, arguments)], **options)


def records(*arguments, **options):
    result = simulate(*arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_table_has_each_policy_and_the_ceiling(path):
    table = simulate(path, "--ranks", 4).stdout
    rows = {row.split()[0]: row.split()[1:] for row in table.splitlines()}
    assert table.startswith("Simulated: 100 requests")
    assert rows["default"][0] == rows["pooled"][1] == "76.8%" != rows["round-robin"][0]


def test_json_is_repeatable_and_a_trace_can_come_from_stdin(path):
    options = "--policy", "default", "--policy", "dynamo:prefill_load_scale=16", "--rate", 50
    ours, dynamo = records(path, *options)
    assert [ours, dynamo] == records("-", *options, input=path.read_bytes())
    assert (ours["policy"], ours["rate"]) == ("default", 50)
    assert {"hit_rate", "ttft_mean_s", "ttft_p90_s", "ttft_p99_s", "tpot_mean_s"} < ours.keys()


def test_goodput_is_the_highest_rate_within_the_objective(path):
    options = path, "--ranks", 1, "--policy", "default"
    [found] = records(*options, "--goodput", "--slo-ttft-p90-s", 0.5, "--slo-tpot-s", 1)
    [beyond] = records(*options, "--rate", 1.03 * found["rate"])
    assert found["ttft_p90_s"] <= 0.5 < beyond["ttft_p90_s"]


def test_the_fewest_ranks_are_found(path):
    options = path, "--rate", 40, "--policy", "round-robin"
    [found] = records(*options, "--min-ranks", "--slo-ttft-p90-s", 0.5, "--slo-tpot-s", 1)
    [fewer] = records(*options, "--ranks", found["ranks"] - 1)
    assert found["ttft_p90_s"] <= 0.5 < fewer["ttft_p90_s"]


@pytest.mark.parametrize(
    ("options", "remark"),
    [
        (["--goodput", "--slo-ttft-p90-s", 0.001], "misses the SLO"),
        (["--min-ranks", "--slo-ttft-p90-s", 0.001], "misses the SLO"),
        (["--goodput", "--ranks", 64], "too short to saturate"),
    ],
)
def test_a_search_that_finds_no_limit_says_so(path, options, remark):
    assert remark in simulate(path, "--policy", "default", *options).stderr


def test_a_plot_is_drawn(path, tmp_path):
    records(path, "--policy", "lmetric", "--plot", plot := tmp_path / "plot.svg")
    assert "lmetric" in plot.read_text()


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--block-size", 16], 1, "line 1: 8000 tokens"),
        (["--cache-tokens", 1000], 1, "raise --cache-tokens"),
        (["--policy", "best"], 2, "no policy 'best'"),
        (["--rate", "nan"], 2, "not a number"),
        (["--plot", "plot.bmp"], 2, ".svg"),
    ],
)
def test_wrong_options_name_their_cause(path, options, status, cause):
    result = simulate(path, *options)
    assert (result.exit_code, result.stdout) == (status, "")
    assert cause in result.stderr


def test_an_unknown_trace_lists_the_built_in_ones():
    assert "chat, agents" in simulate("chats").stderr
