"""Output code that the commands share: the --json and --plot options, error reporting and table style."""

import dataclasses
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from ..utils.errors import UserError, require_module
from ..utils.printing import escape_control_characters

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Json = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results.")]
Plot = Annotated[Path | None, typer.Option(dir_okay=False, help="Plot them: .png, .svg or .pdf.")]


def check_paths(json_path: Path | None, plot: Path | None, csv_path: Path | None = None) -> None:
    """Validate the output options before the command does its work, so that a mistyped path loses no result."""
    for option, path in (("--json", json_path), ("--plot", plot), ("--csv", csv_path)):
        if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise typer.BadParameter(f"{path.parent} is not a writable directory", param_hint=option)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"{plot} must end in .png, .svg or .pdf", param_hint="--plot")
    with report_option_errors():
        check_overwrites([], json_path, plot, csv_path)
        if plot:
            require_module("--plot", "matplotlib")


def check_overwrites(
    inputs: Iterable[Path | None], json_path: Path | None, plot: Path | None = None, csv_path: Path | None = None
) -> None:
    """Raise `UserError` if an output option names one of `inputs` or another output, under any path or link."""
    outputs = {"--json": json_path, "--plot": plot, "--csv": csv_path}
    if not any(outputs.values()):
        return
    descriptions = {_identify_file(path): "a file that the command uses" for path in inputs if path}
    for option, path in outputs.items():
        if path:
            if (identity := _identify_file(path)) in descriptions:
                raise UserError(f"{option} {path} is {descriptions[identity]}, and would be overwritten")
            descriptions[identity] = f"also the path of {option}"


def _identify_file(path: Path) -> tuple[int, int] | Path:
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def report_option_errors() -> Iterator[None]:
    """Report a ValueError or UserError as a usage error, and exit with status 2."""
    try:
        yield
    except (ValueError, UserError) as error:
        raise typer.BadParameter(str(error)) from None


@contextmanager
def report_errors(*error_types: type[BaseException]) -> Iterator[None]:
    """Report an error of one of `error_types` in one line, and exit with status 1."""
    try:
        yield
    except error_types as error:
        plain = Console(stderr=True, markup=False, highlight=False, emoji=False)
        plain.print(f"Error: {escape_control_characters(str(error))}", soft_wrap=True)
        raise typer.Exit(1) from None


def write_json(results: "DataclassInstance", path: Path | None) -> None:
    """Write the dataclass `results` to `path`, unless it is None. NaN and infinity become null."""
    if path:
        plain = json.loads(json.dumps(dataclasses.asdict(results)), parse_constant=lambda _: None)
        with report_errors(OSError):
            path.write_text(json.dumps(plain, indent=1) + "\n", encoding="utf-8")


def create_progress() -> Progress:
    return Progress(console=Console(stderr=True), transient=True)


def create_console() -> Console:
    """Create a console with no markup, which is 200 columns wide when it does not write to a terminal."""
    plain = Console(markup=False, highlight=False, emoji=False)
    plain.width = plain.width if plain.is_terminal else 200
    return plain


def create_table(*headings: str, left: Collection[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in headings:
        result.add_column(heading, justify="left" if heading in left else "right", overflow="fold")
    return result
