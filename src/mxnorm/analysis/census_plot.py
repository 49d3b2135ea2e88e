"""Plotting a census: one row of panels for the weights, and two more if activations were measured."""

import math
import warnings
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..utils.printing import escape_control_characters
from .error_report import MAX_SNR_DB, ErrorReport, Estimate, ReportSection, ScaleMap, TensorErrors

_MAX_TICK_LABELS = 16


def plot_report(report: ErrorReport, maps: list[ScaleMap | None], path: Path) -> None:
    sections = [("Weights", report.weights), ("Activations", report.activations)]
    shown = [
        (title, section, scale_map) for (title, section), scale_map in zip(sections, maps, strict=False) if scale_map
    ]
    has_last_row = bool(report.activations.tensors or report.norms)
    figure = Figure(figsize=(15, 4 * max(1, len(shown) + has_last_row)), layout="constrained")
    grid = figure.add_gridspec(max(1, len(shown) + has_last_row), 3, width_ratios=(3, 2, 2))
    for row, (title, section, scale_map) in enumerate(shown):
        tensors = [tensor for tensor in section.tensors if tensor.is_matrix] or section.tensors
        ratios = [[min(row.snr_db, MAX_SNR_DB) for row in tensor.rows] for tensor in tensors]
        axes = _plot_by_layer(
            figure.add_subplot(grid[row, 0]), tensors, np.array(ratios), section.sort_worst_first()[0]
        )
        axes.set(title=f"{title}: storage error", ylabel=f"signal to noise, dB (up to {MAX_SNR_DB})")
        _plot_snr_by_bits(figure.add_subplot(grid[row, 1]), section)
        _plot_scales(figure.add_subplot(grid[row, 2]), scale_map)
    if layers := report.activations.tensors:
        errors = np.array([list(layer.output_errors.values()) for layer in layers])
        axes = _plot_by_layer(
            figure.add_subplot(grid[-1, 0]), layers, errors, min(layers, key=lambda t: t.output_quality)
        )
        axes.set(title="Matmuls: output error", ylabel="error's norm over the output's", yscale="log")
    if report.norms:
        _plot_estimates(figure.add_subplot(grid[-1, 1:]), report.norms)
    if figure.axes:
        style: dict = {
            "ncols": 11,
            "frameon": False,
            "markerscale": 2,
            "handletextpad": 0,
            "columnspacing": 0.5,
        }
        handles, _ = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles=handles, loc="outside lower center", **style)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A name may be in any script.
        figure.savefig(path, dpi=90)


def _get_color(index: int) -> tuple[float, float, float, float]:
    return colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def _truncate_label(name: str, max_length: int = 44) -> str:
    text = escape_control_characters(name)
    return text if len(text) <= max_length else "…" + text[1 - max_length :]


def _plot_by_layer(axes: Axes, tensors: list[TensorErrors], values: np.ndarray, worst: TensorErrors) -> Axes:
    has_tick_labels = len(tensors) <= _MAX_TICK_LABELS
    for i, row in enumerate(tensors[0].rows):
        axes.plot(
            values[:, i],
            "o" if has_tick_labels else ".",
            markersize=6 if has_tick_labels else 3,
            color=_get_color(i),
            label=row.scheme,
        )
    if has_tick_labels:
        names = [_truncate_label(tensor.name, 28) for tensor in tensors]
        axes.set_xticks(range(len(names)), names, rotation=30 * (len(names) > 1), ha="right", parse_math=False)
    else:
        axes.axvline(tensors.index(worst), color="grey", linewidth=0.6, zorder=0)
        axes.set_xlabel(f"layers in order; the worst is {_truncate_label(worst.name)}", parse_math=False)
    return axes


def _plot_snr_by_bits(axes: Axes, section: ReportSection) -> None:
    points = [(row.bits_per_value, min(row.snr_db, MAX_SNR_DB), row.scheme, i) for i, row in enumerate(section.summary)]
    bits, ratios = [x for x, _, _, _ in points], [y for _, y, _, _ in points]
    # Place the labels in one column, spaced so that they do not overlap.
    column, gap, height = max(bits) + 0.6, max(max(ratios) - min(ratios), 10) / 16, -math.inf
    for x, y, name, i in (points[index] for index in np.argsort(ratios, kind="stable")):
        height = max(y, height + gap)
        axes.plot(x, y, "o", color=_get_color(i))
        axes.plot([x, column], [y, height], color=_get_color(i), linewidth=0.4)
        axes.text(column, height, f" {name}", va="center", fontsize="small")
    axes.set_xlim(min(bits) - 0.5, column + 0.35 * (column - min(bits) + 1))
    axes.set(title="Over all of them", xlabel="bits per value, scales included", ylabel="signal to noise, dB")


def _plot_scales(axes: Axes, scale_map: ScaleMap) -> None:
    # Mask all-zero blocks, whose minimum scale would stretch the color range.
    scales = np.ma.masked_where(~(scale_map.scales > -126), scale_map.scales)
    image = axes.imshow(
        scales, aspect="auto", interpolation="nearest", extent=(0, scale_map.size[1], scale_map.size[0], 0)
    )
    axes.figure.colorbar(image, label="log2 of the scale")
    axes.set_title(
        f"{scale_map.scheme} block scales of the worst:\n{_truncate_label(scale_map.name)}",
        parse_math=False,
        fontsize="medium",
    )
    axes.set(xlabel="column", ylabel="row")


def _plot_estimates(axes: Axes, estimates: list[Estimate]) -> None:
    for p, color in ((2, "black"), (1, "grey")):
        low, median, high = np.array([(e.low, e.median, e.high) for e in estimates if e.p == p]).T
        axes.plot(median, ".-", color=color, linewidth=1, label=f"p={p}")
        axes.fill_between(range(len(median)), low, high, color=color, alpha=0.15, linewidth=0)
    axes.axhline(1, color="black", linewidth=0.6, linestyle="--")
    axes.legend(frameon=False)
    axes.set(title="MXNorm's estimate over the RMS: median, and 90% of rows", xlabel="norms in order")
