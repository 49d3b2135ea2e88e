"""The training loop."""

import math
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..analysis.estimates import compute_estimate_ratio
from ..core.norm import Norm
from ..utils.errors import UserError
from . import checkpoints, run_directory
from .batches import Batches
from .corpus import open_corpus
from .logs import LogWriter
from .model import build_model, create_optimizer
from .run_directory import LogRecord
from .settings import Settings
from .world import World


class RuntimeOptions(NamedTuple):
    """The options that may differ when a run is resumed."""

    micro_batch: int
    eval_every: int
    save_every: int
    compiled: bool


def train_model(run: Path, world: World, options: RuntimeOptions) -> Iterator[LogRecord]:
    """Train from the run's latest checkpoint to its last step, and yield each step's log record."""
    settings, corpus = run_directory.read_description(run)
    batches = Batches(open_corpus(corpus, settings, run), settings)
    model = build_model(run, settings, corpus.vocabulary, world, options.compiled)
    optimizer, resumed_step = create_optimizer(model, world.device), run_directory.find_latest_checkpoint(run)
    if resumed_step:
        checkpoints.load_checkpoint(run, resumed_step, model, optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)  # Allocate outside the CUDA graphs' memory pool.

    with _enable_determinism(), closing(LogWriter(run, resumed_step)) if world.rank == 0 else nullcontext() as log:
        for step in range(resumed_step + 1, settings.steps + 1):
            start = time.perf_counter()
            # Dropout's masks then depend only on the step, so a checkpoint needs no generator state.
            torch.manual_seed(zlib.crc32(f"{settings.seed} {step} {world.rank}".encode()))
            loss, gradient_norm = _compute_gradients(
                model, batches.get_training_batch(step, world.rank, world.size), world, options
            )
            if not math.isfinite(loss + gradient_norm):
                if log:
                    log.write({"step": step, "diverged": True})
                details = f"the loss is {loss:.4g} and its gradient's norm {gradient_norm:.4g}"
                raise UserError(f"training diverged at step {step}: {details}. Try a lower --lr")
            for group in optimizer.param_groups:
                group["lr"] = settings.compute_lr(step)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            tokens = settings.batch * settings.length
            record = {"step": step, "tokens": step * tokens, "loss": loss, "gradient_norm": gradient_norm}
            record |= {"lr": settings.compute_lr(step), "tokens_per_second": tokens / (time.perf_counter() - start)}
            if step % options.eval_every == 0 or step == settings.steps:
                record |= _evaluate_model(model, batches.get_validation_batch(), settings, world, options)
            if log:
                log.write(record)
            if step % options.save_every == 0 or step == settings.steps:
                if log:
                    log.flush()
                checkpoints.save_checkpoint(run, step, model, optimizer, world)
            yield record
    checkpoints.export_model(run, model, settings, corpus, world)


@contextmanager
def _enable_determinism() -> Iterator[None]:
    """Make a resumed run reproduce its losses. On a GPU, attention's backward pass is otherwise nondeterministic."""
    deterministic: Any = torch.utils.deterministic  # Its attribute is set dynamically.
    was_enabled, was_filling = torch.are_deterministic_algorithms_enabled(), deterministic.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    deterministic.fill_uninitialized_memory = False  # Filling costs a pass over every new tensor.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)
        deterministic.fill_uninitialized_memory = was_filling


def _compute_losses(model: torch.nn.Module, sequences: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the mean cross-entropy of each sequence."""
    sequences = sequences.to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        logits = model(sequences[:, :-1], use_cache=False).logits
    token_losses = F.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten(), reduction="none")
    return token_losses.view(len(sequences), -1).mean(1)


def _compute_gradients(
    model: torch.nn.Module, sequences: torch.Tensor, world: World, options: RuntimeOptions
) -> tuple[float, float]:
    """Accumulate and clip the gradients. Return the loss and the gradient norm before clipping."""
    total = torch.zeros((), device=world.device)
    for micro_batch in sequences.split(options.micro_batch):
        loss = _compute_losses(model, micro_batch, world.device).sum() / len(sequences)
        loss.backward()
        total += loss.detach()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return world.reduce_mean(total).item(), (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()


@torch.no_grad()
def _evaluate_model(
    model: torch.nn.Module, sequences: torch.Tensor, settings: Settings, world: World, options: RuntimeOptions
) -> dict:
    """Return the validation loss, and the relative error of MXNorm's RMS estimate at the blocks' norm inputs."""
    errors = []

    def record_estimate_error(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        norm = Norm("mx", settings.p)
        if inputs[0].ndim == 3 and inputs[0].shape[-1] % norm.block == 0:
            errors.append((compute_estimate_ratio(inputs[0], norm) - 1).abs().mean(-1))

    norms = [module for name, module in model.named_modules() if name.endswith("layernorm")]
    hooks = [norm.register_forward_pre_hook(record_estimate_error) for norm in norms]
    # FSDP needs the same number of forward passes on each rank, so pad with repeated sequences and mask them out.
    indices = torch.arange(world.rank, math.ceil(len(sequences) / world.size) * world.size, world.size)
    totals = torch.zeros(2, device=world.device)
    model.eval()
    with torch.compiler.set_stance("force_eager"):
        for micro_batch in indices.split(options.micro_batch):
            losses = _compute_losses(model, sequences[micro_batch % len(sequences)], world.device)
            is_counted = (micro_batch < len(sequences)).to(world.device)
            mean_errors = torch.stack(errors).mean(0) if errors else torch.full_like(losses, math.nan)
            totals += torch.stack([losses, mean_errors])[:, is_counted].sum(1)
            errors.clear()
    model.train()
    for hook in hooks:
        hook.remove()
    if isinstance(model, FSDPModule):
        model.reshard()  # FSDP keeps the root module's parameters gathered for a backward pass.
    means = (world.reduce_mean(totals) * world.size / len(sequences)).tolist()
    return {
        name: v if math.isfinite(v) else None
        for name, v in zip(("validation_loss", "estimate_error"), means, strict=True)
    }
