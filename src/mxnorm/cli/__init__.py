"""The `mxnorm` command. Commands import PyTorch only when they run, so that --help is quick."""

from typing import Annotated

import typer

from .. import __version__
from .bench import run_bench
from .census import run_census
from .compare import compare_runs
from .estimator import run_estimator
from .evaluate import evaluate_model
from .train import run_training

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("bench")(run_bench)
app.command("train")(run_training)
app.command("compare")(compare_runs)
app.command("estimator")(run_estimator)
app.command("census")(run_census)
app.command("eval")(evaluate_model)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"mxnorm {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Normalisation fused with MX and NVFP4 block quantisation."""
