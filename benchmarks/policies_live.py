"""Policies on real sockets: a client, `kvevents gateway`, and eight simulated ranks in real time.

    python -m benchmarks.policies_live [--trace FILE --rate 10.7 --seconds 120]

Each policy's figures stand beside those that the virtual clock gives for the same requests.
"""

import argparse
import asyncio
import dataclasses
from pathlib import Path
from time import monotonic

import aiohttp
import msgspec

from benchmarks.report import Row, print_rows
from kvevents.cli.simulation.fleet import Setup
from kvevents.cli.simulation.results import Outcome, Summary, summarize
from kvevents.cli.simulation.study import Study
from kvevents.cli.simulation.trace import Session, Trace, Turn, read_trace
from kvevents.cli.simulation.workloads import Author, documents
from tests.engines import EngineProcess
from tests.gateways import GatewayProcess
from tests.support import wait_until

POLICIES = "default", "llm-d", "dynamo", "round-robin"
SETUP = Setup()


async def ask(client: aiohttp.ClientSession, trace: Trace, turn: Turn) -> Outcome:
    body = {"model": "simulated", "prompt": trace.tokens(turn).tolist(), "stream": True}
    body |= {"max_tokens": turn.num_output_tokens, "stream_options": {"include_usage": True}}
    data, ending = msgspec.json.encode(body), b""
    outcome = Outcome(turn.num_tokens, turn.num_output_tokens, monotonic())
    async with client.post("/v1/completions", data=data) as response:
        response.raise_for_status()
        async for part in response.content.iter_any():
            outcome.first_token_s = outcome.first_token_s or monotonic()
            ending = ending[-1000:] + part
    outcome.ended_s = monotonic()
    usage = msgspec.json.decode(ending.split(b"data: ")[-2])["usage"]
    outcome.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return outcome


async def play(url: str, trace: Trace) -> list[Outcome]:
    async def converse(session: Session) -> None:
        await asyncio.sleep(session.start_s)
        for number, turn in enumerate(session.turns):
            await asyncio.sleep(turn.delay_s if number else 0)
            outcomes.append(await ask(client, trace, turn))

    outcomes: list[Outcome] = []
    connector, headers = aiohttp.TCPConnector(limit=0), {"content-type": "application/json"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as client:
        await asyncio.gather(*map(converse, trace.sessions))
    return sorted(outcomes, key=lambda outcome: outcome.arrived_s)


def run_live(policy: str, trace: Trace) -> Summary:
    with (
        EngineProcess(
            speedup=1,
            dp_size=SETUP.num_ranks,
            block_size=trace.block_size,
            num_blocks=SETUP.cache_tokens // trace.block_size + 1,
            max_model_len=SETUP.cache_tokens,
        ) as engine,
        GatewayProcess(engine, options=["--policy", policy]) as gateway,
    ):
        wait_until(lambda: {rank["state"] for rank in gateway.status()["ranks"]} == {"live"})
        return summarize(policy, asyncio.run(play(gateway.url, trace)), SETUP.num_ranks)


def compare(trace: Trace, rate: float | None, seconds: float) -> list[Row]:
    trace = trace.paced(rate, seed=0)
    trace = dataclasses.replace(trace, sessions=[s for s in trace.sessions if s.start_s < seconds])
    rows = []
    for policy in POLICIES:
        both = run_live(policy, trace), Study(trace, SETUP).run(policy)
        for label, unit, field, scale in [
            (f"{policy}, live: hit rate", "%", "hit_rate", 100),
            ("  mean TTFT", "s", "ttft_mean_s", 1),
            ("  p90 TTFT", "s", "ttft_p90_s", 1),
            ("  p99 TTFT", "s", "ttft_p99_s", 1),
            ("  TPOT", "ms", "tpot_mean_s", 1000),
        ]:
            figures = [scale * getattr(summary, field) for summary in both]
            rows.append(Row(label, unit, *figures, "virtual clock", None, field == "hit_rate"))
    return rows


def measure(peers: Path | None) -> list[Row]:
    return compare(documents(Author(seed=0)), rate=20, seconds=10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=argparse.FileType("rb"))
    parser.add_argument("--rate", type=float)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--peers", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trace:
        print_rows(compare(read_trace(options.trace, 512), options.rate, options.seconds))
    else:
        print_rows(measure(None))
