"""The tables and summary lines that `mxnorm bench` prints."""

import statistics
from collections.abc import Iterable

from rich.table import Table

from ..bench.cases import KERNEL_OPS
from ..bench.recorded import MODEL
from ..bench.report import (
    LARGE_TRAFFIC_BYTES,
    TARGET_BANDWIDTH_UTILIZATION,
    TARGET_SPEEDUP,
    KernelResult,
    LayerResult,
    RecordedResult,
    Report,
)
from . import outputs
from .bench_model_tables import print_model_result


def print_report(report: Report, ranked: bool) -> None:
    console = outputs.create_console()
    console.print(f"{report.device}, " + ", ".join(f"{name} {version}" for name, version in report.versions.items()))
    if report.recorded:
        console.print(f"\nRMSNorm and quantisation of hidden states recorded from {MODEL}:\n")
        console.print(_build_recorded_table(report.recorded))
        console.print(
            "\nGiven rstd, every byte equals the reference's. The errors are relative to a float64 computation,\n"
            "which confirms rstd, every block scale, and that every value is rounded to nearest.\n"
        )
    bandwidth = f" Copy bandwidth is {report.copy_gigabytes_per_second:,.0f} GB/s." if report.results else ""
    for model_result in report.models:
        print_model_result(console, model_result)
    if not report.models:
        console.print(f"The timed results match the reference.{bandwidth}\n")
    if report.results:
        console.print((_build_ranking_table if ranked else _build_kernel_table)(report.results), "")
    if report.layers:
        console.print(_build_layer_table(report.layers))
        console.print("\nMemory is relative to the baseline's: the peak of a step, or a frozen layer's parameters.")
    for line in _summarize_target_misses(report.results) if ranked else _summarize_speedups(report.results):
        console.print(line)
    if any(row.speedups for rows in (report.results, report.layers) for row in rows):
        console.print(f"The baselines ran on PyTorch {report.versions['torch']}.")
    if report.host_microseconds:
        calls = ", ".join(f"{name} {time:.1f}" for name, time in report.host_microseconds.items())
        console.print(f"Host time of one eager call, µs: {calls}")
    for note in report.notes:
        console.print(note)


def _build_recorded_table(results: list[RecordedResult]) -> Table:
    """Return a row for each recorded norm, with its relative error against float64 in each format."""
    errors = {(result.module, result.format): result.relative_error for result in results}
    formats = list(dict.fromkeys(result.format for result in results))
    table = outputs.create_table(
        "module", "shape", "input\namax", *(f"error,\n{name}" for name in formats), left=["module"]
    )
    for module, result in {result.module: result for result in results}.items():
        cells = [f"{errors[module, name]:.1%}" for name in formats]
        table.add_row(module, f"{result.rows}x{result.hidden}", f"{result.input_amax:,.1f}", *cells)
    return table


def _build_kernel_table(results: list[KernelResult]) -> Table:
    baselines = _list_baselines(result.speedups for result in results)
    table = _make_table("GB/s", "of copy\nbandwidth", *(f"vs\n{baseline}" for baseline in baselines))
    for result in results:
        table.add_row(
            result.op,
            f"{result.rows}x{result.hidden}",
            result.format,
            result.name,
            _format_time(result.microseconds),
            f"{result.gigabytes_per_second:,.{1 if result.gigabytes_per_second < 100 else 0}f}",
            f"{result.bandwidth_utilization:.0%}",
            *_format_ratios(result.speedups, baselines),
        )
    return table


def _build_ranking_table(results: list[KernelResult]) -> Table:
    """Sort by `target_ratio` with the worst result last, so that it stays visible in a terminal."""
    labels, baseline_heading = ("format", "options", "provider", "mode"), "fastest\nbaseline"
    headings = ("op", "shape", *labels, "µs", "of copy\nbandwidth", baseline_heading, "speedup")
    table = outputs.create_table(*headings, left=("op", *labels, baseline_heading))
    for result in sorted(results, key=lambda result: -result.target_ratio):
        options = [name for name in (result.dtype, result.strides) if name not in ("bfloat16", "contiguous")]
        options += ["residual"] * result.residual + ["no norm weight"] * (
            KERNEL_OPS[result.op].has_norm and not result.gain
        )
        fastest = min(result.speedups, key=result.speedups.__getitem__, default="")
        table.add_row(
            result.op,
            f"{result.rows}x{result.hidden}",
            result.format,
            ", ".join(options),
            result.name,
            result.mode,
            _format_time(result.microseconds),
            f"{result.bandwidth_utilization:.0%}",
            fastest,
            *_format_ratios(result.speedups, [fastest]),
        )
    return table


def _summarize_target_misses(results: list[KernelResult]) -> Iterable[str]:
    if results:
        miss_count = sum(result.target_ratio < 1 for result in results)
        yield (
            f"{miss_count} of {len(results)} miss a target: to be within {1 / TARGET_SPEEDUP - 1:.0%} of the fastest "
            f"baseline and, in a CUDA graph on {LARGE_TRAFFIC_BYTES // 10**6} MB or more, "
            f"to reach {TARGET_BANDWIDTH_UTILIZATION:.0%} of copy bandwidth."
        )


def _build_layer_table(results: list[LayerResult]) -> Table:
    baselines = _list_baselines(result.speedups for result in results)
    memory_baselines = _list_baselines(result.memory_shares for result in results)
    table = _make_table(
        "µs, no\ngraph",
        *(f"vs\n{baseline}" for baseline in baselines),
        *(f"memory,\n{baseline}" for baseline in memory_baselines),
    )
    for result in results:
        table.add_row(
            result.op,
            f"{result.tokens}x{result.in_features}x{result.out_features}",
            result.format,
            result.name,
            _format_time(result.microseconds),
            _format_time(result.ungraphed_microseconds),
            *_format_ratios(result.speedups, baselines),
            *_format_ratios(result.memory_shares, memory_baselines),
        )
    return table


def _summarize_speedups(results: list[KernelResult]) -> Iterable[str]:
    groups: dict[tuple[str, str], list[dict[str, float]]] = {}
    for result in results:
        groups.setdefault((f"{result.op} {result.format}".strip(), result.name), []).append(result.speedups)
    for (operation, name), rows in groups.items():
        ratios = {baseline: [row[baseline] for row in rows if baseline in row] for baseline in _list_baselines(rows)}
        means = [f"{statistics.geometric_mean(values):.2f}x {baseline}" for baseline, values in ratios.items()]
        if len(rows) > 1 and means:
            yield f"Geometric mean, {operation}, {name}: " + ", ".join(means)


def _make_table(*headings: str) -> Table:
    return outputs.create_table("op", "shape", "format", "provider", "µs", *headings, left=("op", "format", "provider"))


def _list_baselines(rows: Iterable[dict[str, float]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _format_time(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1}f}"


def _format_ratios(ratios: dict[str, float], names: list[str]) -> list[str]:
    return [f"{ratios[name]:.2f}x" if name in ratios else "" for name in names]
