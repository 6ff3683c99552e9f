"""`kvevents demo`."""

import asyncio
import threading
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from itertools import repeat, starmap

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID
from rich.table import Table

from kvevents.cli.simulation.live import LiveFleet, RankProcess
from kvevents.cli.simulation.results import Summary, summarize
from kvevents.cli.simulation.trace import Session, Trace
from kvevents.cli.simulation.workloads import BLOCK_SIZE, Author
from kvevents.cli.terminal import console, note, until_stopped

NUM_RANKS, NUM_USERS, NUM_TURNS = 4, 16, 8
_RANK_BLOCK_SIZE = 64
_RANK_TOKENS = 49_152  # the fleet has room for all the chats, but no single rank has
_POLICIES = {"round robin": "round-robin", "kvevents": "default"}


@click.command()
@click.option(
    "--serve", is_flag=True, help="Instead, keep one fleet busy for the other commands to look at."
)
def demo(serve: bool) -> None:
    """Play the same chats to two simulated fleets: one under round robin, one under our router.

    Each rank is a process with the real scheduler and event publisher. No model is loaded: a step
    takes the time that a GPU would need. It uses only loopback sockets.

    \b
    Examples:
      kvevents demo
      kvevents demo --serve
    """
    stderr = Console(stderr=True, highlight=False)
    stderr.print(
        f"{NUM_USERS} users chat about their own documents, {NUM_TURNS} turns each, "
        f"on {NUM_RANKS} ranks.\n"
        "[dim]The GPUs are simulated. The schedulers, event sockets and router are real.[/]\n"
    )
    if serve:
        with until_stopped() as stop, ExitStack() as stack:
            (fleet,) = _start(stack, stderr, ["default"])
            asyncio.run(_serve(fleet, stop))
    else:
        _compare(stderr)


def _start(stack: ExitStack, stderr: Console, policies: Collection[str]) -> list[LiveFleet]:
    sizes = _RANK_TOKENS // _RANK_BLOCK_SIZE + 1, _RANK_BLOCK_SIZE
    ranks = {
        policy: [stack.enter_context(RankProcess(i, *sizes)) for i in range(NUM_RANKS)]
        for policy in policies
    }
    with stderr.status("Starting the ranks and the router (which compiles on its first run)"):
        from kvevents.router import Router
    return [LiveFleet(ranks[p], stack.enter_context(Router(policy=p))) for p in policies]


async def _serve(fleet: LiveFleet, stop: threading.Event) -> None:
    """New chats without end, and a URL that names the ranks' sockets as an engine's does."""
    from aiohttp import web

    sources = {
        rank: {"endpoint": events, "replay_endpoint": replay}
        for rank, (events, replay) in enumerate(await fleet.connect())
    }

    async def answer(request: web.BaseRequest) -> web.Response:
        is_known = request.path in ("/kv_event_sources", "/health")
        return web.json_response(sources) if is_known else web.Response(status=404)

    async with await asyncio.get_running_loop().create_server(
        web.Server(answer), "127.0.0.1", 0
    ) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        click.echo(url)
        note("Serving until Ctrl-C. In another terminal, try:")
        for command in "top", "subscribe", "doctor", "replay --summary":
            note(f"  kvevents {command} {url}")
        author = Author(seed=1)
        playing = asyncio.create_task(fleet.play(map(_chats, repeat(author)), lambda: None))
        while not stop.is_set():
            if (await asyncio.wait([playing], timeout=0.1))[0]:
                playing.result()


def _compare(stderr: Console) -> None:
    trace = _chats(Author(seed=1))
    with ExitStack() as stack:
        fleets = dict(zip(_POLICIES, _start(stack, stderr, _POLICIES.values()), strict=True))
        columns = "{task.description}", BarColumn(30), MofNCompleteColumn(), "{task.fields[hits]}"
        with Progress(
            *columns, console=stderr, transient=True, disable=not stderr.is_terminal
        ) as progress:
            asyncio.run(_play(fleets, progress, trace))
        streams = fleets["kvevents"].router.status()
    before, after = (summarize(name, f.outcomes, NUM_RANKS, 0) for name, f in fleets.items())
    stdout = console()
    stdout.print(_comparison(before, after))
    num_blocks = sum(stream.index.stored for stream in streams)
    stderr.print(
        f"\nThe router heard of {num_blocks:,} cached blocks from {len(streams)} processes.\n\n"
        "Look inside:  [bold]kvevents demo --serve[/]\n"
        "Your traffic: [bold]kvevents simulate TRACE[/]\n"
        "Your engines: [bold]kvevents gateway --engine URL --engine URL[/]"
    )


def _chats(author: Author) -> Trace:
    system = author.text(512)
    sessions = []
    for user in range(NUM_USERS):
        prefix = system + author.text(author.about(5000, 0.3))
        turns = author.conversation(prefix, NUM_TURNS, num_new=200, num_output=16, pause_s=0.2)
        sessions.append(Session(0.15 * user, turns))
    return Trace(sessions, BLOCK_SIZE)


async def _play(fleets: dict[str, LiveFleet], progress: Progress, trace: Trace) -> None:
    def show(bar: TaskID, fleet: LiveFleet) -> None:
        hit_rate = summarize("", fleet.outcomes, NUM_RANKS, 0).hit_rate
        progress.update(bar, advance=1, hits=f"{hit_rate:4.0%} from cache")

    async def play(name: str, fleet: LiveFleet) -> None:
        bar = progress.add_task(name, total=trace.num_requests, hits="")
        await fleet.connect()
        await fleet.play([trace], partial(show, bar, fleet))

    await asyncio.gather(*starmap(play, fleets.items()))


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
