"""`mxnorm compare`: arguments and printing."""

from pathlib import Path
from typing import Annotated

import typer

from ..utils.errors import UserError
from . import outputs


def compare_runs(
    runs: Annotated[list[Path] | None, typer.Argument(help="Run directories, or their parents. Default: runs.")] = None,
    json_path: outputs.Json = None,
    plot: outputs.Plot = None,
) -> None:
    """Put runs of `mxnorm train` side by side.

    Example: mxnorm compare runs/rms runs/mx --plot losses.png
    """
    outputs.check_paths(json_path, plot)

    from ..train import comparison, run_directory, run_files

    with outputs.report_errors(UserError, OSError):
        directories = list(
            dict.fromkeys(run for path in runs or [Path("runs")] for run in run_directory.find_runs(path))
        )
        report = comparison.Comparison([comparison.summarize_run(run) for run in directories])
        validation_sets = comparison.label_validation_sets(directories)
        inputs = [file for run in directories for file in run_files.list_reserved_files(run)]
        outputs.check_overwrites(inputs, json_path, plot)
    gaps, is_mixed = comparison.compute_gaps(report, validation_sets), max(validation_sets.values()) > 1
    text_columns = ("run", "variant", "state", *["data"] * is_mixed)
    table = outputs.create_table(
        *text_columns, "lr", "seed", "tokens", "loss", "validation", "vs best", "estimate\nerror", left=text_columns
    )
    for run in report.runs:
        table.add_row(
            run.run,
            run.variant,
            run.state,
            *[str(validation_sets[run.run])] * is_mixed,
            f"{run.lr:g}",
            str(run.seed),
            f"{run.tokens:,}",
            _format_cell(run.loss, ".4f"),
            _format_cell(run.validation_loss, ".4f"),
            _format_cell(gaps.get(run.run), "+.2%"),
            _format_cell(run.estimate_error, ".1%"),
        )
    outputs.create_console().print(table)
    if is_mixed:
        outputs.create_console().print(
            "These runs differ in data, tokenizer or --length. Losses are comparable only within one value of 'data'."
        )
    outputs.write_json(report, json_path)
    if plot:
        with outputs.report_errors(OSError):
            comparison.plot_comparison(report, validation_sets, plot)


def _format_cell(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
