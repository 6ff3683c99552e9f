"""`kvevents simulate`."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import msgspec

from kvevents.cli.inputs import Number
from kvevents.cli.simulation.goodput import Objective
from kvevents.cli.simulation.trace import Trace, TraceError, read_trace
from kvevents.cli.simulation.workloads import WORKLOADS, Author
from kvevents.cli.terminal import console, counted, note, printable
from kvevents.engine.runner.simulated import StepTimes

_USUAL_POLICIES = "round-robin", "least-loaded", "cache-aware", "dynamo", "llm-d", "default"
_TIMES, _OBJECTIVE = StepTimes(), Objective()
_Command = Callable[..., None]
_POSITIVE, _SECONDS = Number(1e-6, 1e6), Number(0, 1000)


def _option(flag: str, kind: Any, default: Any, meaning: str) -> Callable[[_Command], _Command]:
    metavar = "N" if isinstance(kind, click.IntRange) else "X"
    return click.option(flag, type=kind, default=default, metavar=metavar, help=meaning)


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="TRACE")
@_option("--ranks", click.IntRange(1, 4096), 8, "How many ranks serve.")
@_option("--cache-tokens", click.IntRange(1, 2**28), 460_800, "The KV cache of each.")
@_option("--rate", _POSITIVE, None, "Requests a second.  [default: the trace's]")
@click.option(
    "--policy", "policies", metavar="NAME", multiple=True, help="Repeats. NAME:KNOB=X,… tunes it."
)
@click.option("--goodput", is_flag=True, help="Find each policy's highest rate within the SLO.")
@click.option("--min-ranks", is_flag=True, help="Find each policy's fewest ranks within the SLO.")
@_option("--slo-ttft-p90-s", _POSITIVE, _OBJECTIVE.ttft_p90_s, "SLO: first token, 90% of requests.")
@_option("--slo-ttft-p99-s", _POSITIVE, _OBJECTIVE.ttft_p99_s, "SLO: first token, 99% of requests.")
@_option("--slo-tpot-s", _POSITIVE, _OBJECTIVE.tpot_mean_s, "SLO: mean time per output token.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON line for each policy.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw latency against rate, as .svg, .png or .pdf.",
)
@_option("--block-size", click.IntRange(1, 2**16), 512, "Tokens for each of the file's hash_ids.")
@_option("--repeat", click.IntRange(1, 100), 1, "Play the trace N times, with new prompts.")
@_option("--seed", click.IntRange(0), 0, "For built-in workloads and the jitter of arrivals.")
@_option("--step-s", Number(1e-6, 1000), _TIMES.step_s, "What any step takes.")
@_option("--token-s", _SECONDS, _TIMES.token_s, "More for each token computed.")
@_option("--attention-pair-s", _SECONDS, _TIMES.attention_pair_s, "For each query-key pair.")
@_option(
    "--decode-kv-token-s", _SECONDS, _TIMES.decode_kv_token_s, "For each token a decode reads."
)
@_option("--max-num-batched-tokens", click.IntRange(16, 2**24), 8192, "Tokens in a step.")
@_option("--event-delay-s", _SECONDS, 0.005, "How late events reach the router.")
@click.option("--unstreamed", is_flag=True, help="The router never sees a first token.")
def simulate(source: str, policies: tuple[str, ...], **options: Any) -> None:
    """Estimate what routing gains on a trace, and how many ranks it needs.

    TRACE is a file of Mooncake-format JSON lines, - for stdin, or a built-in workload: chat,
    agents, documents or unique. The real scheduler, index and policy run on a virtual clock.
    The default step times are those of an 8B model on an H100, by its ratings.

    \b
    Examples:
      kvevents simulate chat
      kvevents simulate trace.jsonl --ranks 16 --rate 20 --policy default --policy llm-d
      kvevents simulate trace.jsonl --goodput --policy dynamo:prefill_load_scale=16
      kvevents simulate trace.jsonl --rate 20 --min-ranks --slo-ttft-p90-s 1
    """
    _check(policies, options)
    trace = _load(source, options)

    from kvevents.cli.simulation.fleet import Setup
    from kvevents.cli.simulation.study import Study, table_of

    setup = Setup(
        num_ranks=options["ranks"],
        cache_tokens=options["cache_tokens"],
        max_num_batched_tokens=options["max_num_batched_tokens"],
        times=StepTimes(**{name: options[name] for name in StepTimes.__struct_fields__}),
        event_delay_s=options["event_delay_s"],
        is_streamed=not options["unstreamed"],
    )
    objective = Objective(
        ttft_p90_s=options["slo_ttft_p90_s"],
        ttft_p99_s=options["slo_ttft_p99_s"],
        tpot_mean_s=options["slo_tpot_s"],
    )
    policies = policies or _USUAL_POLICIES
    with Study(trace, setup, policies, options["rate"], options["seed"]) as study:
        if options["goodput"]:
            summaries = study.goodputs(objective)
        elif options["min_ranks"]:
            summaries = study.fewest_ranks(objective)
        else:
            summaries = [study.run(policy) for policy in policies]
        curves = study.curves() if options["plot"] else {}
    if options["as_json"]:
        for summary in summaries:
            click.echo(msgspec.json.encode(summary))
    elif summaries:
        console().print(table_of(summaries, study, options["goodput"], options["min_ranks"]))
    if curves:
        from kvevents.cli.simulation.plot import draw

        try:
            draw(curves, f"{Path(source).name} on {setup.num_ranks} ranks", options["plot"])
        except OSError as error:
            raise click.FileError(options["plot"], error.strerror) from None


def _check(policies: tuple[str, ...], options: dict[str, Any]) -> None:
    """Whatever would otherwise fail only after minutes of work."""
    from kvevents.router.policy import PolicyError, make_policy

    try:
        for policy in policies:
            make_policy(policy)
    except PolicyError as error:
        raise click.BadParameter(str(error), param_hint="--policy") from error
    if options["goodput"] and options["min_ranks"]:
        raise click.UsageError("give --goodput or --min-ranks, not both")
    if (plot := options["plot"]) is None:
        return
    if options["min_ranks"]:
        raise click.UsageError("--plot draws one number of ranks, so it excludes --min-ranks")
    if plot.suffix not in (".svg", ".png", ".pdf") or not plot.parent.is_dir():
        raise click.UsageError("--plot takes a .svg, .png or .pdf file in a folder that exists")
    if find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib: pip install 'kvevents[plot]'")


def _load(source: str, options: dict[str, Any]) -> Trace:
    try:
        if source in WORKLOADS and not Path(source).is_file():
            trace = WORKLOADS[source](Author(options["seed"]))
        else:
            with click.open_file(source, "rb") as lines:
                trace = read_trace(lines, options["block_size"])
    except OSError as error:
        raise click.UsageError(
            f"cannot read {source!r}: {error.strerror}; the built-in workloads are "
            + ", ".join(WORKLOADS)
        ) from None
    except TraceError as error:
        raise TraceError(printable(f"{source}: {error}")) from None
    room = options["cache_tokens"] // trace.block_size * trace.block_size
    fitting = trace.within(room)
    if num_dropped := trace.num_requests - fitting.num_requests:
        note(f"Leaving out {counted(num_dropped, 'request')} too long for a rank's cache.")
    if trace.tick_s:
        note(f"The trace's clock ticks every {trace.tick_s:g} s: spreading each tick's arrivals.")
    return fitting.repeated(options["repeat"])
