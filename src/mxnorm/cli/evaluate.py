"""`mxnorm eval`: arguments and printing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..utils.errors import UserError
from ..utils.printing import escape_control_characters
from . import devices, outputs
from .census import Length, TextField

if TYPE_CHECKING:
    from ..analysis.perplexity import Evaluation


def evaluate_model(
    model: Annotated[
        str, typer.Argument(help="A causal language model's directory, or its name on the Hugging Face hub.")
    ],
    text: Annotated[Path, typer.Option(help="A text, JSON Lines or Parquet file.", show_default=False)],
    format: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Repeatable: a format, one with changes such as mxfp4:block=16, all or none. "
            "Default: mxfp8, mxfp4 and nvfp4.",
        ),
    ] = None,
    norm: Annotated[
        str | None, typer.Option(metavar="NAME", help="Swap in mx or rms. Default: the norm stays as it was saved.")
    ] = None,
    p: Annotated[int | None, typer.Option(help="The power for --norm mx: 2 (default) or 1.")] = None,
    text_field: TextField = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many to take from the start of --text.")] = 16_384,
    length: Length = None,
    device: devices.Device = None,
    json_path: outputs.Json = None,
) -> None:
    """Measure a model's perplexity as it was saved, and in each format with and without quantised activations.

    Example: mxnorm eval HuggingFaceTB/SmolLM2-135M --text sample.txt --format mxfp8 --format nvfp4
    """
    outputs.check_paths(json_path, None)
    if p is not None and norm != "mx":
        raise typer.BadParameter("it applies to --norm mx", param_hint="--p")

    import torch

    from ..analysis import language_model, model_files, perplexity, schemes
    from ..analysis.conversion import is_frozen
    from ..core.norm import Norm

    with outputs.report_option_errors():
        target_device, norm_config = (
            devices.select_device(device),
            None if norm is None else Norm(norm, 2 if p is None else p),
        )
        names = [name for name in format or ("mxfp8", "mxfp4", "nvfp4") if name != "none"]
        selected_schemes = schemes.resolve_schemes("--format", names) if names else []
        for scheme in selected_schemes:
            if scheme.scale_for != "block" and scheme.name in names:
                raise ValueError(f"--format {scheme.name} is a baseline of the census, and no layer computes in it")
    with outputs.report_errors(UserError, OSError, torch.OutOfMemoryError):
        if json_path:
            outputs.check_overwrites([text, *model_files.list_input_files(model)], json_path)
        loaded, windows = language_model.load_model_and_windows(
            model, language_model.TextSource(text, tokens, length, text_field), target_device
        )
        if is_frozen(loaded):
            if norm or (format and names):
                option = "--norm" if norm else "--format"
                raise UserError(
                    f"{model} is frozen, so {option} cannot change it: omit {option} to evaluate it as saved"
                )
            selected_schemes = []
        variants = perplexity.create_variants(
            loaded, [scheme for scheme in selected_schemes if scheme.scale_for == "block"], norm_config
        )
        with outputs.create_progress() as progress:
            task = progress.add_task("Reading", total=len(variants) * len(windows))
            results = []
            for variant in variants:
                results.append(perplexity.measure_perplexity(variant, windows, lambda: progress.advance(task)))
                title = ", ".join(filter(None, (variant.format, variant.quantized)))
                progress.console.print(f"{title}: {results[-1].perplexity:,.2f}", emoji=False, highlight=False)
        sizes = sum(window.numel() for window in windows), windows[0].numel()
        dtype = str(loaded.dtype).removeprefix("torch.")
        evaluation = perplexity.Evaluation(model, str(text), str(target_device), dtype, *sizes, results)
        _print_evaluation(evaluation)
        outputs.write_json(evaluation, json_path)


def _print_evaluation(evaluation: "Evaluation") -> None:
    text_columns = ("norm", "format", "quantised")
    table = outputs.create_table(*text_columns, "fraction of\nparameters", "perplexity", "change", left=text_columns)
    for result in evaluation.results:
        change = result.perplexity / evaluation.results[0].perplexity - 1
        table.add_row(
            result.norm,
            result.format,
            result.quantised,
            f"{result.quantised_share:.0%}",
            f"{result.perplexity:,.2f}",
            "" if result is evaluation.results[0] else f"{change:+,.1%}",
        )
    setting = f"{evaluation.tokens:,} tokens in windows of {evaluation.length:,}"
    setting += f", in {evaluation.dtype} on {evaluation.device}"
    outputs.create_console().print(f"{escape_control_characters(evaluation.model)}: {setting}", table)
