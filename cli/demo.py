"""`kvevents demo`."""

import asyncio
from contextlib import ExitStack
from functools import partial

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID
from rich.table import Table

from kvevents.cli.simulation.live import LiveFleet, RankProcess
from kvevents.cli.simulation.results import Summary, summarize
from kvevents.cli.simulation.trace import Session, Trace
from kvevents.cli.simulation.workloads import BLOCK_SIZE, Author
from kvevents.cli.terminal import console

NUM_RANKS, NUM_USERS, NUM_TURNS = 4, 16, 8
_RANK_BLOCK_SIZE = 64
_RANK_TOKENS = 49_152  # the fleet has room for all the chats, but no single rank has
_POLICIES = {"round robin": "round-robin", "kvevents": "default"}


@click.command()
def demo() -> None:
    """Play the same chats to two simulated fleets: one under round robin, one under our router.

    Each rank is a process with the real scheduler and event publisher. No model is loaded: a step
    takes the time that a GPU would need. It uses only loopback sockets.

    \b
    Example:
      kvevents demo
    """
    stderr = Console(stderr=True, highlight=False)
    stderr.print(
        f"{NUM_USERS} users chat about their own documents, {NUM_TURNS} turns each, "
        f"on {NUM_RANKS} ranks.\n"
        "[dim]The GPUs are simulated. The schedulers, event sockets and router are real.[/]\n"
    )
    trace = _chats()
    with ExitStack() as stack:
        sizes = _RANK_TOKENS // _RANK_BLOCK_SIZE + 1, _RANK_BLOCK_SIZE
        ranks = {
            name: [stack.enter_context(RankProcess(i, *sizes)) for i in range(NUM_RANKS)]
            for name in _POLICIES
        }
        with stderr.status("Starting the ranks and the router (which compiles on its first run)"):
            from kvevents.router import Router
        routers = {name: stack.enter_context(Router(policy=p)) for name, p in _POLICIES.items()}
        fleets = {name: LiveFleet(ranks[name], routers[name], trace) for name in _POLICIES}
        columns = "{task.description}", BarColumn(30), MofNCompleteColumn(), "{task.fields[hits]}"
        with Progress(
            *columns, console=stderr, transient=True, disable=not stderr.is_terminal
        ) as progress:
            asyncio.run(_play(fleets, progress, trace.num_requests))
        streams = routers["kvevents"].status()
    before, after = (summarize(name, f.outcomes, NUM_RANKS, 0) for name, f in fleets.items())
    stdout = console()
    stdout.print(_comparison(before, after))
    num_blocks = sum(stream.index.stored for stream in streams)
    stderr.print(
        f"\nThe router heard of {num_blocks:,} cached blocks from {len(streams)} processes.\n\n"
        "Your traffic: [bold]kvevents simulate TRACE[/]\n"
        "Your engines: [bold]kvevents gateway --engine URL --engine URL[/]"
    )


def _chats() -> Trace:
    author = Author(seed=1)
    system = author.text(512)
    sessions = []
    for user in range(NUM_USERS):
        prefix = system + author.text(author.about(5000, 0.3))
        turns = author.conversation(prefix, NUM_TURNS, num_new=200, num_output=16, pause_s=0.2)
        sessions.append(Session(0.15 * user, turns))
    return Trace(sessions, BLOCK_SIZE)


async def _play(fleets: dict[str, LiveFleet], progress: Progress, num_requests: int) -> None:
    def show(bar: TaskID, fleet: LiveFleet) -> None:
        hit_rate = summarize("", fleet.outcomes, NUM_RANKS, 0).hit_rate
        progress.update(bar, advance=1, hits=f"{hit_rate:4.0%} from cache")

    bars = {progress.add_task(name, total=num_requests, hits=""): f for name, f in fleets.items()}
    await asyncio.gather(*(fleet.play(partial(show, bar, fleet)) for bar, fleet in bars.items()))


def _comparison(before: Summary, after: Summary) -> Table:
    table = Table("Simulated", box=None, pad_edge=False)
    table.add_column(before.policy, justify="right")
    table.add_column(after.policy, justify="right", style="bold green")
    table.add_column(style="green")
    table.add_row("Cache hit rate", f"{before.hit_rate:.0%}", f"{after.hit_rate:.0%}")
    for label, theirs, ours in [
        ("Time to first token, mean", before.ttft_mean_s, after.ttft_mean_s),
        ("Time to first token, p90", before.ttft_p90_s, after.ttft_p90_s),
        ("Time per output token", before.tpot_mean_s, after.tpot_mean_s),
    ]:
        gain = f"{theirs / ours:.1f}x faster" if ours < theirs else ""
        table.add_row(label, f"{theirs * 1000:.0f} ms", f"{ours * 1000:.0f} ms", gain)
    return table
