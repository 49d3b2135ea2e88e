"""Saving and restoring a run's state in any number of processes, and exporting its model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

from ..utils.errors import UserError, format_error
from ..utils.texts import load_tokenizer
from . import run_files
from .checkpoint_reader import METADATA, RestrictedPlanner, RestrictedReader
from .corpus import create_byte_tokenizer
from .initial_model import load_initial_model
from .model import build_meta_model
from .run_directory import STORED_VERSION
from .settings import Corpus, Settings
from .world import World

_CONFIG = "config.json"


def save_checkpoint(
    run: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer, world: World
) -> None:
    """Write the checkpoint of `step`, and then delete the earlier one."""
    root = run / run_files.CHECKPOINTS
    target, staging = root / str(step), root / run_files.STAGING

    def publish_checkpoint() -> None:
        run_files.publish_files(run, staging, target, commit_file=METADATA)
        owned = run_files.list_owned_files(run)
        run_files.delete_files(run, [path for path in owned if path.is_relative_to(root) and path.parent != target])

    world.run_on_rank_zero(lambda: run_files.reset_staging(root))
    model_state, optimizer_state = get_state_dict(model, optimizer)
    state = {"version": STORED_VERSION, "model": model_state, "optimiser": optimizer_state}
    with _report_checkpoint_errors(f"{target} cannot be written"):
        dcp.save(state, checkpoint_id=staging)
    world.run_on_rank_zero(publish_checkpoint)


def load_checkpoint(run: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    source = run / run_files.CHECKPOINTS / str(step)
    reader = RestrictedReader(source)
    model_state, optimizer_state = get_state_dict(model, optimizer)
    state: dict = {"version": STORED_VERSION, "model": model_state, "optimiser": optimizer_state}
    with _report_checkpoint_errors(f"{source} cannot be read"):
        dcp.load(state, storage_reader=reader, planner=RestrictedPlanner())
    if state["version"] > STORED_VERSION:
        raise UserError(f"{source} has stored version {state['version']}, from a newer mxnorm")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimiser"])


def export_model(run: Path, model: torch.nn.Module, settings: Settings, corpus: Corpus, world: World) -> None:
    """Write model/. A complete earlier export is kept, as the user may have edited it."""
    state_dict = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    target = run / run_files.MODEL

    def write_model() -> None:
        owned = run_files.list_owned_files(run)
        if target / _CONFIG in owned and any(path.parent == target and path.suffix == ".safetensors" for path in owned):
            return
        if settings.model_source:
            exported = load_initial_model(run)
            exported.load_state_dict(state_dict)  # Copying preserves tied weights.
        else:
            exported = build_meta_model(settings, corpus.vocabulary)
            exported.load_state_dict(state_dict, assign=True)
        tokenizer = create_byte_tokenizer() if corpus.arrays == [run_files.TOKENS] else None
        if settings.tokenizer:
            tokenizer = load_tokenizer(run / run_files.TOKENIZER)
        if tokenizer and not settings.pretrained:
            for config in (exported.config, exported.generation_config):
                config.eos_token_id = tokenizer.eos_token_id
        advice = ". The checkpoint is intact: correct this, and run again with --resume"
        with run_files.report_write_errors(target, advice), run_files.stage_files(target) as staging:
            if tokenizer:
                tokenizer.save_pretrained(staging)
            exported.save_pretrained(staging)
            run_files.publish_files(run, staging, target, commit_file=_CONFIG)

    world.run_on_rank_zero(write_model)


@contextmanager
def _report_checkpoint_errors(message: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"{message}: {format_error(cause)}") from None
