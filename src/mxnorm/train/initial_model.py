"""The model at step 0 of a run with --config or --pretrained.

Rank 0 builds and converts it once and stores it in the run directory, so the run does not depend on its source.
"""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ..analysis import language_model
from ..analysis.conversion import convert_model, is_frozen
from ..utils.errors import UserError, format_error
from .run_files import INITIAL_MODEL
from .settings import Settings


def create_initial_model(settings: Settings) -> PreTrainedModel:
    """Return a converted float32 model on the CPU. A pretrained model keeps its norms unless `settings.norm` is set."""
    if settings.pretrained:
        model = language_model.load_model(settings.pretrained, torch.float32)
        if is_frozen(model) or getattr(model, "is_quantized", False):
            raise UserError(f"--pretrained {settings.pretrained} is frozen or quantised: give its unquantised weights")
    else:
        model = _build_from_config(str(settings.config), settings.seed)
    language_model.check_length(model, settings.length, str(settings.model_source))
    try:
        convert_model(model, settings.norm_config, settings.recipe)
    except (TypeError, ValueError) as error:
        advice = ". Pass --norm rms to keep its own norms" if settings.norm == "mx" else ""
        raise UserError(f"{settings.model_source} cannot be converted: {error}{advice}") from None
    return model


def _build_from_config(source: str, seed: int) -> PreTrainedModel:
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        # Take only the architecture: --norm and --format decide the conversion.
        for name in ("quantization_config", "fusion_config"):
            vars(config).pop(name, None)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # Config validation and model constructors raise errors of many types.
        raise UserError(
            f"--config {source} is not a causal language model's config: {format_error(error)[:400]}"
        ) from None


def check_vocabulary(model: PreTrainedModel, settings: Settings, vocabulary_size: int) -> None:
    if vocabulary_size > (limit := language_model.get_vocabulary_size(model)):
        raise UserError(f"the data has a vocabulary of {vocabulary_size}, and {settings.model_source} only {limit}")


def load_initial_model(run: Path) -> PreTrainedModel:
    return language_model.load_model(str(run / INITIAL_MODEL), torch.float32)
