"""The arguments of `mxnorm bench`."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from . import devices, outputs


def run_bench(
    op: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Repeatable. With a norm: rowwise (default), both (rows and columns), te (both, in Transformer "
            "Engine's order). Without: quantize, quantize-both, fake-quantize, dequantize. "
            "The norm alone: forward, backward. "
            "NormLinear: layer (forward and backward), frozen. A converted Llama layer: decoder. "
            "A Transformers training step: model.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROWSxHIDDEN",
            help="Repeatable. Default: 4096x4096, and on a GPU 16x6144 too. For layer and frozen, TOKENSxINxOUT. "
            "For decoder, TOKENSxHIDDENxMLP. For model, BATCHxLENGTH: 4x2048 by default, or 2x64 on a CPU.",
        ),
    ] = None,
    format: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: mxfp8.")] = None,
    residual: Annotated[bool, typer.Option("--residual", help="Add a residual, and update it.")] = False,
    has_weight: Annotated[bool, typer.Option("--gain/--no-gain", help="Multiply by a norm weight.")] = True,
    strides: Annotated[
        str, typer.Option(metavar="NAME", help="Of the input: contiguous, sliced (from wider rows) or transposed.")
    ] = "contiguous",
    flagged_fraction: Annotated[
        float,
        typer.Option(
            "--strays",
            metavar="FRACTION",
            help="For layer: the fraction of the gradient's rows and columns that hold an out-of-range block, "
            "which the fix-up kernel recomputes.",
        ),
    ] = 0.0,
    dtype: Annotated[str, typer.Option(metavar="NAME", help="bfloat16, float16 or float32.")] = "bfloat16",
    device: devices.Device = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            "--peer",
            metavar="NAME",
            help="A baseline to time. Repeatable: torch, torchao, vllm, liger, two-launch, unfused or none. "
            "For model: bfloat16, tensorwise, rowwise (torchao selects both), saved, unfused or none. "
            "Default: all installed.",
        ),
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="Rank a fixed list of untuned shapes and options: eager, compiled and in a graph. "
            "--op and --format filter it.",
        ),
    ] = False,
    recorded: Annotated[
        bool,
        typer.Option(
            "--recorded",
            help="Also check norm_quantize on hidden states recorded from SmolLM2-135M. "
            "Without --format, in mxfp8, mxfp4 and nvfp4.",
        ),
    ] = False,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME_OR_CONFIG",
            help="For model. Repeatable: llama-3-8b, llama-3.2-1b (default), smollm2-360m, qwen3-1.7b, gemma-3-1b, "
            "phi-3-mini, tiny (default on a CPU), or a config.json or its directory. The weights are random.",
        ),
    ] = None,
    layer_count: Annotated[
        int | None, typer.Option("--layers", metavar="N", help="For model: override the number of decoder layers.")
    ] = None,
    layers_only: Annotated[
        bool, typer.Option("--layers-only", help="For model: omit the embedding, head, loss and optimiser.")
    ] = False,
    mode: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="For model. Repeatable: eager, compiled. Default: both, or eager on a CPU."),
    ] = None,
    measure_host_time: Annotated[
        bool,
        typer.Option(
            "--host-time/--no-host-time",
            help="For model, on a GPU: also time the host on a small batch, which compiles a second shape.",
        ),
    ] = True,
    profile: Annotated[bool, typer.Option("--profile", help="For model: list mxnorm's GPU time by kernel.")] = False,
    warmup_provider: Annotated[
        str | None,
        typer.Option(
            "--warm-cache",
            metavar="PROVIDER",
            help="For model: run only this provider (mxnorm or a baseline), untimed, to fill the compilers' caches.",
        ),
    ] = None,
    json_path: outputs.Json = None,
    plot: outputs.Plot = None,
) -> None:
    """Check the kernels against the reference, then time them against baselines.

    Example: mxnorm bench --shape 16384x4096 --format mxfp8 --format nvfp4 --plot speed.png
    """
    shapes = [_parse_shape(text) for text in shape or ()]
    outputs.check_paths(json_path, plot)

    import torch

    from ..bench import cases, layer_cases, model_cases, runner
    from ..bench.baselines import select_baselines
    from ..bench.recorded import DEFAULT_FORMATS, verify_hidden_states
    from ..bench.sweep import build_sweep_cases
    from ..bench.verification import WrongResultError
    from .bench_tables import print_report

    with outputs.report_option_errors():
        resolved_device = devices.select_device(device)
        ops, formats = op or ["rowwise"], format or ["mxfp8"]
        cases.validate_names(ops, formats, dtype)
        baselines = [] if "model" in ops else select_baselines(baseline)
        model_options = model_cases.ModelOptions(
            model or (), layer_count, layers_only, mode or (), measure_host_time, profile, warmup_provider
        )
        selected_cases: Sequence[cases.KernelCase | layer_cases.LayerCase | model_cases.ModelCase]
        if flagged_fraction and "layer" not in ops:
            raise ValueError("--strays applies to --op layer")
        if "model" in ops:
            has_default_input = (dtype, strides) == ("bfloat16", "contiguous")
            if set(ops) != {"model"} or sweep or residual or plot or not has_weight or not has_default_input:
                raise ValueError(
                    "--op model cannot be combined with another --op, --sweep, --residual, --no-gain, --strides, "
                    "--dtype or --plot"
                )
            selected_cases = model_cases.build_model_cases(
                model_options, shapes, formats, baseline or (), resolved_device
            )
        elif model_options != model_cases.ModelOptions():
            raise ValueError(
                "--model, --layers, --layers-only, --mode, --no-host-time, --profile and --warm-cache apply to "
                "--op model"
            )
        elif sweep:
            has_default_input = (dtype, strides) == ("bfloat16", "contiguous")
            if shapes or residual or flagged_fraction or plot or not has_weight or not has_default_input:
                raise ValueError(
                    "--sweep has a fixed list of cases, and accepts only --op, --format, --device, --peer, --recorded "
                    "and --json"
                )
            selected_cases = build_sweep_cases(resolved_device, op or (), format or ())
        elif set(ops).isdisjoint(cases.LAYER_OPS):
            selected_cases = cases.build_kernel_cases(
                ops,
                shapes,
                formats,
                dtype,
                resolved_device,
                has_weight=has_weight,
                has_residual=residual,
                strides=strides,
            )
        elif residual or not has_weight or plot or strides != "contiguous":
            raise ValueError(
                "--residual, --no-gain, --strides and --plot do not apply to --op layer, frozen and decoder"
            )
        else:
            selected_cases = layer_cases.build_layer_cases(
                ops, shapes, formats, dtype, resolved_device, flagged_fraction
            )
    with outputs.report_errors(WrongResultError, torch.OutOfMemoryError), outputs.create_progress() as progress:
        recorded_results = verify_hidden_states(format or DEFAULT_FORMATS, resolved_device) if recorded else []
        report = runner.run_cases(
            progress.track(selected_cases, description="Compiling and timing"),
            resolved_device,
            baselines,
            all_modes=sweep,
        )
        report.recorded = recorded_results

    print_report(report, ranked=sweep)
    outputs.write_json(report, json_path)
    if plot:
        from ..bench.plot import plot_report

        plot_report(report, plot)
    if any(result.has_error for result in report.models):
        raise typer.Exit(1)


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split("[xX,]", text)
    if len(sizes) not in (2, 3) or not all(re.fullmatch(r"\s*0*[1-9][0-9]*\s*", size) for size in sizes):
        raise typer.BadParameter(
            f"{text!r} is not ROWSxHIDDEN, such as 4096x4096, TOKENSxINxOUT or BATCHxLENGTH", param_hint="--shape"
        )
    return tuple(map(int, sizes))
