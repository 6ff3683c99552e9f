"""Latency against rate, a line for each policy."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from kvevents.cli.simulation.results import Summary

_PANELS = {
    "ttft_mean_s": ("Mean time to first token, s", 1),
    "ttft_p99_s": ("p99 time to first token, s", 1),
    "tpot_mean_s": ("Time per output token, ms", 1000),
}


def draw(curves: dict[str, list[Summary]], title: str, path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvevents", "text.parse_math": False}):
        figure = Figure(figsize=(11, 3.8), layout="constrained")
        panels = figure.subplots(1, len(_PANELS))
        for axes, (field, (label, scale)) in zip(panels, _PANELS.items(), strict=True):
            for policy, runs in curves.items():
                rates, figures = [r.rate for r in runs], [scale * getattr(r, field) for r in runs]
                width = 2.5 if policy == "default" else 1.2
                axes.plot(rates, figures, marker=".", linewidth=width, label=policy)
            axes.set(title=label, xlabel="requests/s", yscale="log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.3)
        figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(f"{title} (simulated)")
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
