"""The model that each provider runs in a `ModelCase`. All models of a case share one set of parameters."""

import copy
import glob
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import torch

from .. import Recipe, convert
from ..models.blocks import find_blocks
from ..utils.errors import UserError, require_module

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

PROVIDERS = ("mxnorm", "saved", "unfused", "bfloat16", "tensorwise", "rowwise")
FLOAT8_PROVIDERS = ("tensorwise", "rowwise")  # named as torchao's recipes are


def build_base_model(config: "PreTrainedConfig", device: torch.device) -> "PreTrainedModel":
    """Return the bfloat16 model, with random weights from a fixed seed and Transformers' default attention."""
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(config)
    # With the usual standard deviation of 0.02, each layer of a wide model amplifies quantisation noise, and the
    # gradients of a deep one cannot be compared with bfloat16's.
    config.update({"initializer_range": 0.4 / config.hidden_size**0.5})
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    return model.train()


def find_decoder_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    modules = dict(model.named_modules())
    if not (names := find_blocks(modules)):
        raise UserError(f"{type(model).__name__} has no decoder layers")
    return [modules[name] for name in names]


def build_provider_model(base_model: "PreTrainedModel", provider: str, mode: str, format: str) -> "PreTrainedModel":
    """Return a converted copy of `base_model`'s modules, which refers to the same parameters and buffers."""
    shared_tensors = {id(tensor): tensor for tensor in chain(base_model.parameters(), base_model.buffers())}
    model = copy.deepcopy(base_model, shared_tensors)
    if provider == "mxnorm":
        convert(model, norm="rms", recipe=format, fuse=True)
    elif provider == "saved":
        convert(model, norm="rms", recipe=replace(Recipe.get(format), saved="mxfp8"), fuse=True)  # type: ignore[arg-type]
    elif provider == "unfused":
        _convert_without_fusion(model, format)
    elif provider in FLOAT8_PROVIDERS:
        _convert_to_float8(model, provider)
    if mode == "compiled":
        for layer in find_decoder_layers(model):
            layer.compile(dynamic=False)
    return model


def _convert_without_fusion(model: torch.nn.Module, format: str) -> None:
    """Convert the linear layers alone."""
    norms = [glob.escape(name) for name, module in model.named_modules() if type(module).__name__.endswith("Norm")]
    convert(model, norm="rms", recipe=format, skip=norms, fuse=False)


def _convert_to_float8(model: torch.nn.Module, recipe_name: str) -> None:
    """As torchao's documentation recommends, exclude the head and layers whose sizes are not multiples of 16."""
    require_module(f"{recipe_name} float8", "torchao")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    supported_layers = {
        module
        for layer in find_decoder_layers(model)
        for module in layer.modules()
        if isinstance(module, torch.nn.Linear) and module.in_features % 16 == module.out_features % 16 == 0
    }
    if not supported_layers:
        raise UserError("no decoder layer has a torch.nn.Linear whose sizes are multiples of 16")
    config = Float8LinearConfig.from_recipe_name(recipe_name)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda module, _: module in supported_layers)
