"""`mxnorm census`: its arguments."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..utils.errors import UserError
from . import devices, outputs

Length = Annotated[
    int | None, typer.Option(min=2, help="Tokens in a window. Default: 2048, or the model's context if shorter.")
]
TextField = Annotated[
    str | None, typer.Option(metavar="NAME", help="The field of JSON Lines or Parquet records to read. Default: text.")
]


def run_census(
    path: Annotated[
        str | None,
        typer.Argument(
            help="A .safetensors, .npy, .npz or .pt file, or a model's directory or name on the Hugging Face hub. "
            "Default: a built-in tensor with outliers."
        ),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Repeatable: a format, a baseline (fp8_tensor, int8_column, fp8_block32), a format with changes "
            "such as mxfp4:block=16, or all (default).",
        ),
    ] = None,
    text: Annotated[Path | None, typer.Option(help="Text, JSON Lines or Parquet: measure activations too.")] = None,
    text_field: TextField = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many to take from the start of --text.")] = 2048,
    length: Length = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Repeatable: the tensors to take, such as '*.mlp.*'.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, help="Lines to print in each list. The files get all.")] = 10,
    device: devices.Device = None,
    json_path: outputs.Json = None,
    csv_path: Annotated[Path | None, typer.Option("--csv", dir_okay=False, help="Write them as a table.")] = None,
    plot: outputs.Plot = None,
) -> None:
    """Measure what each format costs on your tensors, and find the layers that suffer most.

    Example: mxnorm census HuggingFaceTB/SmolLM2-135M --text sample.txt --plot census.png
    """
    outputs.check_paths(json_path, plot, csv_path)
    if text and path is None:
        raise typer.BadParameter("it needs a model to run: give its directory or its name", param_hint="--text")

    import torch

    from ..analysis import model_files, schemes, weights
    from ..analysis.error_report import ErrorReport, Skipped
    from ..analysis.scale_tensors import find_scale_tensors
    from ..analysis.tensor_files import Array, TensorFiles
    from . import census_csv, census_tables

    with outputs.report_option_errors():
        target_device, selected_schemes = (
            devices.select_device(device),
            schemes.resolve_schemes("--format", format or "all"),
        )

    def is_selected(name: str) -> bool:
        return any(fnmatchcase(name, pattern) or name == pattern for pattern in only or ["*"])

    report = ErrorReport("a built-in tensor" if path is None else path, str(target_device))
    with outputs.report_errors(UserError, OSError, torch.OutOfMemoryError):
        tensors: Iterator[tuple[str, Array]]
        if path is None:
            names, tensors = ["sample"], iter([("sample", weights.create_sample())])
        else:
            outputs.check_overwrites([*model_files.list_input_files(path), text], json_path, plot, csv_path)
            files = TensorFiles(model_files.find_tensor_files(path))
            scales = find_scale_tensors(files)
            report.skipped += [Skipped(name, "a quantisation scale") for name in sorted(scales) if is_selected(name)]
            names, tensors = files.names, files.read_tensors(lambda name: is_selected(name) and name not in scales)
        if not (count := sum(map(is_selected, names))):
            raise UserError(f"--only matches no tensor. It must match a whole name, such as {names[0]}")
        if text and path:
            from ..analysis import activations, language_model

            model, windows = language_model.load_model_and_windows(
                path, language_model.TextSource(text, tokens, length, text_field), target_device
            )

        with outputs.create_progress() as progress:
            scale_maps = [
                weights.measure_weights(
                    progress.track(tensors, count - len(report.skipped), description="Tensors"),
                    selected_schemes,
                    report,
                )
            ]
            if text:
                task = progress.add_task("Activations", total=len(windows))
                advance = partial(progress.advance, task)
                scale_maps.append(
                    activations.measure_activations(model, windows, selected_schemes, is_selected, report, advance)
                )

        census_tables.print_report(report, top)
        outputs.write_json(report, json_path)
        if csv_path:
            census_csv.write_report(report, csv_path)
        if plot:
            from ..analysis.census_plot import plot_report

            plot_report(report, scale_maps, plot)
