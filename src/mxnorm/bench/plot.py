"""Plot a report as bars of each provider's bandwidth utilisation, with a panel for each operation and format."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .report import Report

_COLORS = {
    "mxnorm rms": "#08519c",
    "mxnorm mx": "#3182bd",
    "mxnorm compat.vllm": "#9ecae1",
    "mxnorm compat.te": "#08519c",
    "mxnorm cast": "#08519c",
    "two launches": "#31a354",
    "Liger": "#756bb1",
    "vLLM": "#e6550d",
    "torchao": "#fdae6b",
    "torch": "#636363",
    "torch rms": "#636363",
    "torch eager": "#969696",
    "torch mx": "#bdbdbd",
}


def plot_report(report: Report, path: Path) -> None:
    panels: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in report.results:
        bars = panels[f"{result.op} {result.format}"][f"{result.rows}\nx {result.hidden}"]
        bars[f"mxnorm {result.name}"] = result.bandwidth_utilization
        bars.update({baseline: result.bandwidth_utilization / speedup for baseline, speedup in result.speedups.items()})

    max_shape_count = max(len(shapes) for shapes in panels.values())
    figure = Figure(figsize=(max(7, 2 + max_shape_count), 0.8 + 2.2 * len(panels)), layout="constrained")
    legend = {}
    for axes, (panel_title, shapes) in zip(
        figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        for position, bars in enumerate(shapes.values()):
            names = [name for name in _COLORS if name in bars]
            width = 0.8 / len(names)
            for index, name in enumerate(names):
                legend[name] = axes.bar(position - 0.4 + (index + 0.5) * width, bars[name], width, color=_COLORS[name])
        axes.axhline(1, color="black", linewidth=0.6, linestyle="--")
        axes.set_xticks(range(len(shapes)), list(shapes))
        axes.set_ylabel(panel_title)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Achieved bandwidth as a fraction of copy bandwidth\n{report.device}")
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
