"""`mxnorm train`: arguments and printing."""

from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from typer.models import OptionInfo

from ..utils.errors import UserError, require_transformers
from . import outputs
from .census import TextField


def _create_option(help: str, min: int | None = None, max: int | None = None) -> OptionInfo:
    return typer.Option(help=help, show_default=False, min=min, max=max)


def _make_absolute(source: str | None) -> str | None:
    """Make a local path absolute, and leave a name on the Hugging Face hub unchanged."""
    return str(Path(source).absolute()) if source and Path(source).exists() else source


def run_training(
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Text, JSON Lines, Parquet or token files, or directories of them. Default: Python's own source."
        ),
    ] = None,
    out: Annotated[Path | None, _create_option("The run directory. Default: runs/PRESET-NORM-FORMAT.")] = None,
    preset: Annotated[str | None, _create_option("tiny (default), 125m, 1b or 8b.")] = None,
    config: Annotated[
        str | None, _create_option("Build the model from a Transformers config: a file, directory or name.")
    ] = None,
    pretrained: Annotated[
        str | None, _create_option("Start from this Transformers model: a directory or name.")
    ] = None,
    norm: Annotated[str | None, _create_option("mx or rms. Default: mx, or the norm that --pretrained has.")] = None,
    p: Annotated[int | None, _create_option("MXNorm's power: 2 (default) or 1.")] = None,
    format: Annotated[str | None, _create_option("mxfp8 (default), another format's name, or bf16.")] = None,
    tokenizer: Annotated[
        str | None, _create_option("A name or directory. Default: that of --pretrained, or bytes.")
    ] = None,
    glob: Annotated[str | None, _create_option("Which files of a directory to read, such as '*.md'.")] = None,
    text_field: TextField = None,
    token_dtype: Annotated[str | None, _create_option("The dtype of raw token files, such as uint16.")] = None,
    steps: Annotated[int | None, _create_option("Default: the preset's, as for the next five.")] = None,
    layers: Annotated[int | None, _create_option("Decoder layers.", min=1, max=1024)] = None,
    lr: Annotated[float | None, _create_option("The highest learning rate.")] = None,
    length: Annotated[int | None, _create_option("Tokens in a sequence.")] = None,
    batch: Annotated[int | None, _create_option("Sequences in a step, over all processes.")] = None,
    micro_batch: Annotated[int | None, _create_option("Sequences that a process holds at once.", min=1)] = None,
    seed: Annotated[
        int | None, _create_option("For the weights and the data's order. Default: 0.", min=0, max=2**63)
    ] = None,
    eval_every: Annotated[int, typer.Option(min=1, help="Steps between validations.")] = 100,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 200,
    device: Annotated[str | None, _create_option("cuda (default if present) or cpu.")] = None,
    compile: Annotated[bool | None, _create_option("Use torch.compile. Default: on a GPU.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the files that the run wrote, and start again.")
    ] = False,
    json_path: outputs.Json = None,
) -> None:
    """Train a language model with MXNorm or RMSNorm. Under torchrun, it shards with FSDP2.

    Example: mxnorm train corpus/ --preset 125m --norm rms --out runs/rms
    """
    outputs.check_paths(json_path, None)
    if resume and overwrite:
        raise typer.BadParameter("--resume and --overwrite are mutually exclusive")
    with outputs.report_option_errors():
        require_transformers("training")
    sources = tuple(str(path.absolute()) for path in data) if data else None
    options: dict[str, object] = {
        "data": sources,
        "preset": preset,
        "norm": norm,
        "p": p,
        "format": format,
        "tokenizer": tokenizer,
        "glob": glob,
        "text_field": text_field,
        "token_dtype": token_dtype,
        "config": _make_absolute(config),
        "pretrained": _make_absolute(pretrained),
        "steps": steps,
        "layers": layers,
        "lr": lr,
        "length": length,
        "batch": batch,
        "seed": seed,
    }
    user_options = {name: value for name, value in options.items() if value is not None}

    import torch

    from ..analysis.model_files import list_model_files
    from ..train import comparison, loop, run_directory, run_files, world
    from ..train.data_files import list_data_files
    from ..train.settings import PRESETS, Settings
    from ..utils.arguments import check_choice

    with outputs.report_option_errors():
        settings = Settings.from_options(user_options)
        devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        check_choice("--device", device := device or devices[0], devices)
    run = (out or Path("runs") / settings.variant).resolve()

    with (
        outputs.report_errors(UserError, OSError, torch.OutOfMemoryError),
        world.join_world(device) as process_world,
        ExitStack() as stack,
    ):
        console = Console(stderr=True, markup=False, highlight=False, quiet=process_world.rank > 0)

        def start_run() -> None:
            if (run / run_files.DESCRIPTION).exists() and not (resume or overwrite):
                raise UserError(f"{run} holds a run already: pass --resume, --overwrite or another --out")
            if is_resuming := resume and (run / run_files.DESCRIPTION).exists():
                stored, corpus = run_directory.read_description(run)
                data_files = [run / name for name in corpus.arrays]
                if json_path:
                    with suppress(UserError):  # The text files are no longer needed, and may have been removed.
                        data_files += list_data_files(stored)
            else:
                stored, data_files = settings, list_data_files(settings)
            for name, value in user_options.items():
                if value != getattr(stored, name):
                    raise UserError(f"{run} began with {name} {getattr(stored, name)}, and cannot resume with {value}")
            if stored.batch % process_world.size:
                raise UserError(f"--batch {stored.batch} must be a multiple of the {process_world.size} processes")
            model_files = [*list_model_files(stored.tokenizer), *list_model_files(stored.model_source)]
            outputs.check_overwrites([*data_files, *model_files, *run_files.list_reserved_files(run)], json_path)
            if not is_resuming:
                console.print(f"Reading {len(data_files):,} data file{'s' * (len(data_files) != 1)}")
                with console.status("Preparing the run"):
                    run_directory.create_run(run, settings, data_files)

        process_world.run_on_rank_zero(lambda: stack.enter_context(run_directory.lock_run(run)))
        process_world.check_shared_directory(run)
        process_world.run_on_rank_zero(start_run)
        settings, _ = run_directory.read_description(run)
        console.print(f"Training {settings.variant} on {device}, in {run}", soft_wrap=True)
        if find_spec("tensorboard") is None:
            console.print("Logging to JSON Lines only. For TensorBoard too: pip install tensorboard")
        compiled = device == "cuda" if compile is None else compile
        runtime_options = loop.RuntimeOptions(
            micro_batch or PRESETS[settings.preset].micro_batch, eval_every, save_every, compiled
        )
        with Progress(console=console, transient=True) as progress:
            task = progress.add_task("Starting", total=settings.steps)
            for record in loop.train_model(run, process_world, runtime_options):
                progress.update(task, completed=record["step"], description=f"loss {record['loss']:.3f}")
                if record.get("validation_loss") is not None:
                    losses = f"loss {record['loss']:.4f}, validation {record['validation_loss']:.4f}"
                    console.print(f"step {record['step']}: {losses}, {record['tokens_per_second']:,.0f} tokens/s")
        if process_world.rank == 0:
            outputs.write_json(comparison.summarize_run(run), json_path)
            outputs.create_console().print(f"The model is in {run / 'model'}", soft_wrap=True)
