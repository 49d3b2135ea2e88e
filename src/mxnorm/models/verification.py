"""Checks the frozen tensors that Transformers has loaded. Its loader does not call `load_state_dict`."""

from collections.abc import Collection, Mapping

import torch

from ..nn.frozen_weight import BUFFER_NAMES, FrozenWeight, decode_description, get_mismatch
from ..nn.norms import FROZEN_WEIGHT_KEY
from . import offloading


def check_stored_dtypes(tensors: Mapping[str, torch.Tensor]) -> None:
    """Check a checkpoint file's tensors. The loader would cast a floating-point one to the buffer's dtype."""
    suffixes = (*(f".weight.{name}" for name in BUFFER_NAMES), f".{FROZEN_WEIGHT_KEY}")
    for key, tensor in tensors.items():
        if key.endswith(suffixes) and tensor.is_floating_point():
            raise ValueError(f"{key} must have an integer dtype, as it was saved with; got {tensor.dtype}")


def list_frozen_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return an empty tensor like each buffer that freezing adds, by state-dict key."""
    return {
        f"{prefix}.{name}": torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if isinstance(module, FrozenWeight) or name == FROZEN_WEIGHT_KEY
    }


def check_keys(expected: Collection[str], missing: Collection[str], unexpected: Collection[str]) -> None:
    for key in sorted(missing):
        if key in expected:
            raise ValueError(
                f"{key} is missing from the checkpoint or has the wrong shape, and a frozen layer needs it"
            )
        if f"{key}.codes" in unexpected:
            raise ValueError(
                f"the checkpoint has {key}.codes, but its quantization_config does not list {key} as frozen"
            )


def check_loaded_buffers(model: torch.nn.Module, expected: Mapping[str, torch.Tensor]) -> None:
    for prefix, module in model.named_modules():
        if not isinstance(module, FrozenWeight):
            continue
        actual = module.loaded_description
        if actual is None and (hook := offloading.get_offload_hook(module)) is not None:
            actual = decode_description(hook.weights_map["_extra_state"])
        if actual != (description := module.get_description()):
            raise ValueError(
                f"{prefix} was saved as '{actual or 'no description'}', but the config describes '{description}'"
            )
        with offloading.load_tensors(module):
            for name, buffer in module.named_buffers():
                if problem := get_mismatch(buffer, expected[f"{prefix}.{name}"]):
                    raise ValueError(f"{prefix}.{name} {problem}")
