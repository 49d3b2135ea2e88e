"""`mxnorm census`: its printed tables."""

import math
import statistics
from collections.abc import Callable, Iterator

from rich.table import Table

from ..analysis.error_report import ErrorReport, Estimate, ReportSection, TensorErrors
from ..analysis.storage_error import HEADINGS
from ..utils.printing import escape_control_characters
from . import outputs

_NAME_WIDTH = 56  # Longer names wrap.


def print_report(report: ErrorReport, top: int) -> None:
    console = outputs.create_console()
    console.print(f"Census of {escape_control_characters(report.source)}, on {report.device}", soft_wrap=True)
    for title, *tables in _generate_sections(report, top, console.width):
        console.print(f"\n{title}", *tables)


def _generate_sections(report: ErrorReport, top: int, width: int) -> Iterator[tuple[str | Table, ...]]:
    weights, activations = report.weights, report.activations
    inputs = f"Inputs of {_format_count(len(activations.tensors), 'linear layer')}, over {report.tokens:,} tokens"
    for section, title in ((weights, _format_count(len(weights.tensors), "tensor")), (activations, inputs)):
        if section.tensors:
            values = _format_count(sum(math.prod(tensor.shape) for tensor in section.tensors), "value")
            yield f"{title}: {values}. Errors are over each tensor's largest magnitude.", _create_summary_table(section)
        if len(section.tensors) > 1 and top:
            tables = _create_scheme_tables(
                section.sort_worst_first()[:top], lambda t: [f"{row.snr_db:.1f}" for row in t.rows], width
            )
            yield "Signal to noise in dB, the worst matrices first:", *tables
    if activations.tensors and top:
        worst = sorted(activations.tensors, key=lambda layer: layer.output_quality)
        tables = _create_scheme_tables(
            worst[:top], lambda t: [f"{error:.1%}" for error in t.output_errors.values()], width
        )
        yield "Output error with input and weight both quantised, the worst first:", *tables
    if report.norms:
        yield _summarize_estimates(report.norms), *([_create_estimate_table(report.norms, top)] if top else [])

    all_tensors = weights.tensors + activations.tensors
    nonfinite = [(tensor.name, f"{count:,}") for tensor in all_tensors if (count := tensor.rows[0].non_finite)]
    skipped = [(item.name, item.reason) for item in report.skipped]
    for title, heading, lines in (("With non-finite values", "values", nonfinite), ("Skipped", "reason", skipped)):
        if lines:
            table = outputs.create_table("name", heading, left=["name", "reason"])
            for name, detail in lines[:top]:
                table.add_row(escape_control_characters(name), detail)
            more = f" (--top {len(lines)} lists all)" if len(lines) > top else ""
            yield f"{title}: {len(lines):,}{more}", *([table] if top else [])


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _create_summary_table(section: ReportSection) -> Table:
    has_outputs = bool(section.tensors[0].output_errors)
    headings = [heading.replace(" ", "\n") for heading in (*HEADINGS, *["median output error"] * has_outputs)]
    table = outputs.create_table("scheme", *headings, left=["scheme"])
    for row in section.summary:
        errors = [layer.output_errors[row.scheme] for layer in section.tensors if has_outputs]
        table.add_row(row.scheme, *row.cells, *([f"{statistics.median(errors):.1%}"] if errors else []))
    return table


def _create_scheme_tables(
    tensors: list[TensorErrors], cells: Callable[[TensorErrors], list[str]], width: int
) -> Iterator[Table]:
    """Yield a column for each scheme, split over as many tables as are needed to fit `width`."""
    names = [escape_control_characters(tensor.name) for tensor in tensors]
    headings = ["peak\n/ RMS", *(row.scheme.replace("_", "\n").replace(":", "\n") for row in tensors[0].rows)]
    lines = [[f"{tensor.peak_over_rms:,.1f}", *cells(tensor)] for tensor in tensors]
    widths = [2 + max(map(len, "\n".join(column).split("\n"))) for column in zip(headings, *lines, strict=True)]
    available_width = width - min(_NAME_WIDTH, max(map(len, ["name", *names])))
    steps = (math.ceil(len(widths) / tables) for tables in range(1, len(widths)))
    step = next(
        (n for n in steps if all(sum(widths[i : i + n]) <= available_width for i in range(0, len(widths), n))), 1
    )
    for first in range(0, len(headings), step):
        table = outputs.create_table("name", *headings[first : first + step], left=["name"])
        for name, line in zip(names, lines, strict=True):
            table.add_row(name, *line[first : first + step])
        yield table


def _summarize_estimates(estimates: list[Estimate]) -> str:
    medians = [estimate.median for estimate in estimates if estimate.p == 2]
    return (
        f"MXNorm's estimate over the true RMS. With p=2, the medians of {_format_count(len(medians), 'norm')} run from "
        f"{min(medians):.2f} to {max(medians):.2f}. A swap would divide each norm's output by that."
    )


def _create_estimate_table(estimates: list[Estimate], top: int) -> Table:
    table = outputs.create_table("norm", "p=2: median (5%-95%)", "p=1", left=["norm"])
    cells = {(e.name, e.p): f"{e.median:.2f} ({e.low:.2f}-{e.high:.2f})" for e in estimates}
    for e in sorted((e for e in estimates if e.p == 2), key=lambda e: -abs(math.log(e.median)))[:top]:
        table.add_row(escape_control_characters(e.name), cells[e.name, 2], cells.get((e.name, 1), ""))
    return table
