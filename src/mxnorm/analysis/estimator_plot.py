"""Plotting the estimator study in three panels."""

from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .estimator_study import DISTRIBUTIONS, Study


def plot_study(study: Study, path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, 3), (_plot_constants, _plot_convergence, _plot_outliers), strict=True):
        panel(axes, study)
        axes.legend(frameon=False, fontsize="small")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _plot_constants(axes: Axes, study: Study) -> None:
    for p, rows in groupby(sorted(study.constants, key=lambda row: row.p), lambda row: row.p):
        blocks, exact, sampled = zip(*((row.block, row.quadrature, row.monte_carlo) for row in rows), strict=True)
        (line,) = axes.plot(blocks, exact, label=f"p={p}, quadrature")
        axes.plot(blocks, sampled, "o", color=line.get_color(), label=f"p={p}, Monte Carlo")
    axes.set_xscale("log", base=2)
    axes.set_xticks(blocks, blocks)
    axes.set(title="The constant", xlabel="block size B", ylabel="c(p, B)")


def _plot_convergence(axes: Axes, study: Study) -> None:
    for (name, p), rows in groupby(study.convergence, lambda row: (row.distribution, row.p)):
        blocks, low, median, high = zip(*((row.blocks, row.low, row.median, row.high) for row in rows), strict=True)
        color = f"C{list(DISTRIBUTIONS).index(name)}"
        axes.plot(blocks, median, "-" if p == 2 else "--", color=color, label=f"{name}, p={p}")
        if p == 2:
            axes.fill_between(blocks, low, high, color=color, alpha=0.12, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(blocks, blocks)
    axes.set(
        title="Median, and 90% of rows for p=2", xlabel=f"blocks of {study.block} in a row", ylabel="estimate / RMS"
    )


def _plot_outliers(axes: Axes, study: Study) -> None:
    for name, rows in groupby(study.outliers, lambda row: row.norm):
        sizes, amax, bounds = zip(*((row.outlier, row.largest_output, row.bound) for row in rows), strict=True)
        (line,) = axes.loglog(sizes, amax, label=f"{name}: at most {bounds[0]:.3g}")
        axes.axhline(bounds[0], color=line.get_color(), linewidth=0.6, linestyle="--")
    axes.set(
        title=f"One outlier among {study.hidden:,} values",
        xlabel="outlier / standard deviation",
        ylabel="largest output",
    )
