"""Summarizing and plotting runs for `mxnorm compare`."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from ..utils.printing import escape_control_characters
from . import run_directory


@dataclass
class Summary:
    run: str
    variant: str
    lr: float
    seed: int
    state: str  # finished, unfinished or diverged
    tokens: int
    loss: float | None  # The mean over the last 2% of the logged steps.
    validation_loss: float | None
    estimate_error: float | None
    curve: list[tuple[int, float]]  # (tokens, loss) for each step.


@dataclass
class Comparison:
    runs: list[Summary]


def summarize_run(run: Path) -> Summary:
    (settings, _), log = run_directory.read_description(run), run_directory.read_log(run)
    curve = [(int(line["tokens"]), line["loss"]) for line in log if "loss" in line]
    final_losses = [loss for _, loss in curve[-max(1, len(curve) // 50) :]]
    evaluated: dict[str, float] = next((line for line in reversed(log) if "validation_loss" in line), {})
    state = (
        "diverged" if log and "diverged" in log[-1] else "finished" if len(curve) == settings.steps else "unfinished"
    )
    return Summary(
        str(run),
        settings.variant,
        settings.lr,
        settings.seed,
        state,
        max((tokens for tokens, _ in curve), default=0),
        sum(final_losses) / len(final_losses) if final_losses else None,
        evaluated.get("validation_loss"),
        evaluated.get("estimate_error"),
        curve,
    )


def label_validation_sets(runs: list[Path]) -> dict[str, int]:
    """Number the runs' validation sets from 1. Losses are comparable only on the same tokens, at the same length."""
    numbers: dict[tuple[str, int], int] = {}
    labels = {}
    for run in runs:
        settings, corpus = run_directory.read_description(run)
        labels[str(run)] = numbers.setdefault((corpus.fingerprint, settings.length), len(numbers) + 1)
    return labels


def compute_gaps(comparison: Comparison, validation_sets: dict[str, int]) -> dict[str, float]:
    """Return each finished run's validation loss relative to the lowest on the same validation set, minus 1."""
    groups: dict[int, dict[str, float]] = defaultdict(dict)
    for run in comparison.runs:
        if run.state == "finished" and run.validation_loss:
            groups[validation_sets[run.run]][run.run] = run.validation_loss
    return {name: loss / min(group.values()) - 1 for group in groups.values() for name, loss in group.items()}


def plot_comparison(comparison: Comparison, validation_sets: dict[str, int], path: Path) -> None:
    """Plot the loss curves and final losses. Each variant has one color, and each of its runs a line style."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, StrMethodFormatter

    variants = defaultdict(list)
    for run in sorted(comparison.runs, key=lambda run: (run.variant, run.lr, run.seed)):
        suffix = f", data {validation_sets[run.run]}" if max(validation_sets.values()) > 1 else ""
        variants[run.variant + suffix].append(run)
    figure = Figure(figsize=(11, 4.2 + 0.2 * max(map(len, variants.values()))), layout="constrained")
    curve_axes, final_axes = figure.subplots(1, 2)
    lines, names = [], []
    for i, (variant, runs) in enumerate(variants.items()):
        for run, line_style in zip(runs, cycle(("-", "--", "-.", ":"))):
            lines += curve_axes.plot(*_smooth_curve(run.curve), line_style, color=f"C{i}", linewidth=1)
            names.append(escape_control_characters(run.run))
        finished_runs = [run for run in runs if run.state == "finished" and run.validation_loss is not None]
        style = "o-" if len({run.seed for run in finished_runs}) == 1 else "o"
        final_axes.plot(
            [r.lr for r in finished_runs],
            [r.validation_loss for r in finished_runs],
            style,
            color=f"C{i}",
            label=variant,
        )
        rates = [run.lr for run in runs if run.state == "diverged"]
        final_axes.plot(rates, [0.97] * len(rates), "x", color=f"C{i}", transform=final_axes.get_xaxis_transform())

    curve_axes.set(xlabel="tokens", ylabel="training loss", title="Loss", yscale="log")
    for set_formatter in (curve_axes.yaxis.set_major_formatter, curve_axes.yaxis.set_minor_formatter):
        set_formatter(StrMethodFormatter("{x:g}"))
    legend = figure.legend(lines, names, loc="outside lower center", ncols=min(3, len(variants)), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A directory name may contain dollar signs.
    rates = [run.lr for run in comparison.runs]
    final_axes.set(
        xscale="log", xlim=(min(rates) / 2, max(rates) * 2), xlabel="learning rate", ylabel="validation loss"
    )
    final_axes.set_xticks(sorted(set(rates)), [f"{rate:g}" for rate in sorted(set(rates))])
    final_axes.xaxis.set_minor_formatter(NullFormatter())
    final_axes.set_title("Final loss (x: diverged)")
    final_axes.legend(frameon=False, fontsize="small")
    for axes in (curve_axes, final_axes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _smooth_curve(curve: list[tuple[int, float]]) -> tuple[list[int], list[float]]:
    """Average the loss over about 100 consecutive windows of steps."""
    size = max(1, len(curve) // 100)
    windows = [curve[start : start + size] for start in range(0, len(curve), size)]
    return [tokens for *_, (tokens, _) in windows], [
        sum(loss for _, loss in window) / len(window) for window in windows
    ]
