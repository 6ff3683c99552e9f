import json

import pytest

from kvevents.cli.simulation.trace import TraceError, read_trace
from kvevents.cli.simulation.workloads import WORKLOADS, Author


def line(**fields):
    usual = {"timestamp": 0, "input_length": 6, "output_length": 3, "hash_ids": [1, 2]}
    return json.dumps({k: v for k, v in (usual | fields).items() if v is not None}).encode()


def read(*lines):
    return read_trace(lines, block_size=4)


def prompts(trace):
    return [trace.tokens(turn).tolist() for session in trace.sessions for turn in session.turns]


def test_equal_ids_give_equal_tokens_however_large_they_are():
    trace = read(line(hash_ids=[2**63, 5]), line(hash_ids=[2**63, -5]), line(hash_ids=["x", 6]))
    first, second, third = prompts(trace)
    assert len(first) == 6
    assert first[:4] == second[:4] != third[:4]
    assert first[4:] != second[4:]


def test_a_partial_block_needs_no_id():
    first, second = prompts(read(line(hash_ids=[1]), line(hash_ids=[1])))
    assert (len(first), first[:4] == second[:4], first == second) == (6, True, False)


def test_a_file_as_windows_saves_it_reads_the_same():
    first, second = line(), line(timestamp=10, note="ignored")
    assert read(b"\xef\xbb\xbf" + first + b"\r\n", b"\r\n", second + b" \r\n") == read(
        first, second
    )


def test_sessions_are_sorted_and_start_at_zero():
    trace = read(
        line(timestamp=1.7e12 + 2000, session_id="a"),
        line(timestamp=1.7e12, session_id="b"),
        line(timestamp=None, delay=500, session_id="a"),
    )
    assert [(s.start_s, [t.delay_s for t in s.turns]) for s in trace.sessions] == [
        (0, [0]),
        (2, [0, 0.5]),
    ]
    assert [session.start_s for session in trace.paced(rate=3, seed=0).sessions] == [0, 1]


def test_only_a_coarse_clock_is_smoothed():
    ticking = read(*(line(timestamp=3000 * (i // 5)) for i in range(100)))
    starts = [session.start_s for session in ticking.paced(None, seed=0).sessions]
    assert len(set(starts)) == 100
    assert [start // 3 for start in starts] == [i // 5 for i in range(100)]
    bursts = read(*(line(timestamp=100 * (i // 5) ** 2) for i in range(100)))
    assert bursts.paced(None, seed=0) == bursts


def test_repeats_share_nothing_and_keep_the_rate():
    trace = read(line(), line(timestamp=1000))
    first, _, _, last = prompts(twice := trace.repeated(2))
    assert not set(first) & set(last)
    assert twice.rate == trace.rate


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"{oops", "not one JSON object"),
        (line().decode().encode("utf-16"), "UTF-8"),
        (b'{"x":' + b"[" * 100_000, "not one JSON object"),
        (b"[1]", "Expected `object`"),
        (line(input_length=None), "input_length"),
        (line(input_length=10**12), "input_length"),
        (line(output_length=-1), "output_length"),
        (line(timestamp="nan"), "timestamp"),
        (line(input_length=100), "need 25 hash_ids, not 2; check --block-size"),
        (line(timestamp=None, delay=5, session_id="unseen"), "needs a timestamp"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_reported_with_its_number_and_cause(bad, cause):
    with pytest.raises(TraceError, match=f"^line 3: .*{cause}"):
        read(line(), b"", bad)


@pytest.mark.parametrize("workload", WORKLOADS.values())
def test_workloads_are_seeded_and_their_ids_name_prefixes(workload):
    trace, parents = workload(Author(1)), {}
    assert trace == workload(Author(1)) != workload(Author(2))
    for turn in (turn for session in trace.sessions for turn in session.turns):
        assert len(turn.block_ids) == -(-turn.num_tokens // trace.block_size)
        for parent, block in zip([None, *turn.block_ids], turn.block_ids, strict=False):
            assert parents.setdefault(block, parent) == parent
