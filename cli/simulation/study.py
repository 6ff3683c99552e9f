"""Several runs on one trace, with progress on the terminal and a table at the end."""

from collections.abc import Sequence
from functools import partial
from typing import Self

from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from kvevents.cli.simulation.fleet import Setup, Simulation
from kvevents.cli.simulation.goodput import Objective, find_fewest_ranks, find_goodput
from kvevents.cli.simulation.results import Summary, pooled_cache, summarize
from kvevents.cli.simulation.trace import Trace, TraceError
from kvevents.cli.terminal import printable
from kvevents.router.policy import make_policy

_CURVE = 0.4, 0.6, 0.75, 0.9, 1.0  # shares of the rate


class Study:
    def __init__(
        self,
        trace: Trace,
        setup: Setup,
        policies: Sequence[str] = (),
        rate: float | None = None,
        seed: int = 0,
    ) -> None:
        self.trace, self.setup, self.rate = trace, setup, rate or trace.rate
        self._policies, self._seed = policies, seed
        self._runs: dict[tuple[str, int, float | None], Summary] = {}
        stderr = Console(stderr=True, markup=False, highlight=False)
        self._progress = Progress(
            console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def run(self, policy: str, rate: float | None = None, num_ranks: int | None = None) -> Summary:
        rate, num_ranks = rate or self.rate, num_ranks or self.setup.num_ranks
        if (key := (policy, num_ranks, rate)) not in self._runs:
            trace, setup = (
                self.trace.paced(rate, self._seed),
                replace(self.setup, num_ranks=num_ranks),
            )
            label = f"{policy.partition(':')[0]}, {num_ranks} ranks" + (
                f", {rate:.3g}/s" if rate else ""
            )
            bar = self._progress.add_task(label, total=trace.num_requests)
            simulation = Simulation(trace, setup, make_policy(policy))
            outcomes = simulation.run(partial(self._progress.advance, bar))
            self._progress.remove_task(bar)
            self._runs[key] = replace(summarize(policy, outcomes, num_ranks), rate=rate)
        return self._runs[key]

    def goodputs(self, objective: Objective) -> list[Summary]:
        """Each policy's run at its highest rate."""
        rate, found = self._some_rate(), []
        for policy in self._policies:
            summary, is_limit = find_goodput(partial(self.run, policy), objective, rate)
            if summary is None:
                self._note(f"{policy} misses the SLO even at a very low rate.")
                continue
            if not is_limit:
                self._note(f"The trace is too short to saturate {policy}; try --repeat.")
            found.append(summary)
            rate = summary.rate or rate if is_limit else rate
        return found

    def fewest_ranks(self, objective: Objective) -> list[Summary]:
        """Each policy's run on its smallest fleet."""
        found = []
        for policy in self._policies:
            run = partial(self.run, policy, None)
            if summary := find_fewest_ranks(run, objective, self.setup.num_ranks):
                found.append(summary)
            else:
                self._note(f"{policy} misses the SLO even with many more ranks.")
        return found

    def curves(self) -> dict[str, list[Summary]]:
        """Each policy's runs at rates up to the given one, and at any others already tried."""
        for policy in self._policies:
            for share in _CURVE:
                self.run(policy, share * self._some_rate())
        runs = sorted(self._runs.values(), key=lambda summary: summary.rate or 0)
        return {name: [run for run in runs if run.policy == name] for name in self._policies}

    def ceiling(self) -> Summary:
        trace, setup = self.trace.paced(self.rate, self._seed), self.setup
        return pooled_cache(trace, setup.num_ranks * setup.cache_tokens, setup.times)

    def _some_rate(self) -> float:
        if self.rate is None:
            raise TraceError("all requests have one timestamp, so there is no rate to sweep")
        return self.rate

    def _note(self, text: str) -> None:
        self._progress.console.print(printable(text))


def table_of(summaries: list[Summary], study: Study, by_rate: bool, by_ranks: bool) -> Table:
    setup = study.setup
    title = f"Simulated: {study.trace.num_requests:,} requests"
    title += "" if by_rate or not study.rate else f" at {study.rate:.3g}/s"
    title += f", {'' if by_ranks else f'{setup.num_ranks} '}ranks of {setup.cache_tokens:,} tokens"
    table = Table(title=Text(title, "bold"), title_justify="left", box=None, pad_edge=False)
    table.add_column("policy", overflow="fold")
    any_refused = any(summary.refused for summary in summaries)
    headings = ["goodput\nreq/s"] * by_rate + ["fewest\nranks"] * by_ranks
    headings += ["hit\nrate", "TTFT s\nmean", "p90", "p99", "TPOT\nms", "busiest\nrank"]
    for heading in headings + ["refused"] * any_refused:
        table.add_column(heading, justify="right", no_wrap=True)
    for summary in summaries:
        cells = [f"{summary.rate or 0:.3g}"] * by_rate + [str(summary.ranks)] * by_ranks
        cells += [*_first_token_cells(summary), f"{summary.tpot_mean_s * 1000:.1f}"]
        cells += [f"{summary.imbalance:.2f}x"] + [f"{summary.refused:,}"] * any_refused
        style = "green" if summary.policy == "default" else None
        table.add_row(printable(summary.policy), *cells, style=style)
    if not by_ranks:
        ceiling = study.ceiling()
        table.add_row(ceiling.policy, *[""] * by_rate, *_first_token_cells(ceiling), style="dim")
    return table


def _first_token_cells(summary: Summary) -> list[str]:
    seconds = summary.ttft_mean_s, summary.ttft_p90_s, summary.ttft_p99_s
    return [f"{summary.hit_rate:.1%}", *(f"{figure:.2f}" for figure in seconds)]
