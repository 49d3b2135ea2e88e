"""`mxnorm estimator`: arguments and printing."""

from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from . import outputs

if TYPE_CHECKING:
    from ..analysis.estimator_study import Study


def run_estimator(
    hidden: Annotated[int, typer.Option(help="Values in a row.")] = 4096,
    block: Annotated[int, typer.Option(help="MXNorm's block: 16, 32, 64 or 128.")] = 32,
    rows: Annotated[int, typer.Option(help="Random rows in each sample.")] = 4096,
    seed: Annotated[int, typer.Option(min=0, max=2**63)] = 0,
    json_path: outputs.Json = None,
    plot: outputs.Plot = None,
) -> None:
    """Study MXNorm's estimate of the RMS: its constant, how it converges, and what an outlier does.

    Example: mxnorm estimator --hidden 8192 --plot estimator.png
    """
    outputs.check_paths(json_path, plot)

    from ..analysis import estimator_study

    with outputs.report_option_errors():
        estimator_study.check_options(hidden, block, rows)
    with outputs.create_progress() as progress:
        study = estimator_study.run_study(hidden, block, rows, seed, partial(progress.track, description="Sampling"))
    _print_study(study)
    outputs.write_json(study, json_path)
    if plot:
        from ..analysis.estimator_plot import plot_study

        with outputs.report_errors(OSError):
            plot_study(study, plot)


def _print_study(study: "Study") -> None:
    constants = outputs.create_table("p", "block", "quadrature", "Monte Carlo", "standard error")
    for c in sorted(study.constants, key=lambda row: row.p):
        constants.add_row(
            str(c.p), str(c.block), *(f"{v:.5f}" for v in (c.quadrature, c.monte_carlo, c.standard_error))
        )

    counts = sorted({row.blocks for row in study.convergence})
    counts = sorted({counts[0], counts[len(counts) // 2], counts[-1]})
    convergence = outputs.create_table("rows", "p", *(f"K={count}" for count in counts), left=["rows"])
    for (name, p), rows in groupby(study.convergence, lambda row: (row.distribution, row.p)):
        cells = [f"{row.median:.3f} ({row.low:.2f}-{row.high:.2f})" for row in rows if row.blocks in counts]
        convergence.add_row(name, str(p), *cells)

    outliers = outputs.create_table("norm", "1e1", "1e2", "1e3", "1e4", "1e6", "bound", left=["norm"])
    for name, group in groupby(study.outliers, lambda row: row.norm):
        shown = [row for row in group if round(row.outlier) in (10, 100, 1000, 10**4, 10**6)]
        outliers.add_row(name, *(f"{row.largest_output:.1f}" for row in shown), f"{shown[0].bound:.1f}")

    console = outputs.create_console()
    for title, table in (
        ("The constant c(p, B)", constants),
        (f"Estimate over true RMS, in rows of K blocks of {study.block}: median (5%-95%)", convergence),
        (f"Largest output, by the size of one outlier among {study.hidden:,} standard normal values", outliers),
    ):
        console.print(title, table, "")
