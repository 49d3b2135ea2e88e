"""Reads and adds the tensors of modules that Accelerate has offloaded, whose own tensors are on the meta device."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from accelerate.hooks import AlignDevicesHook


def get_offload_hook(module: torch.nn.Module) -> "AlignDevicesHook | None":
    hook = vars(module).get("_hf_hook")
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


@contextmanager
def load_tensors(module: torch.nn.Module) -> Iterator[None]:
    """Within the block, the module's own tensors are on its execution device."""
    if (hook := get_offload_hook(module)) is None:
        yield
        return
    hook.pre_forward(module)
    try:
        yield
    finally:
        hook.post_forward(module, None)


def offload_tensors(module: torch.nn.Module, like: "AlignDevicesHook | None") -> None:
    """Move the module's tensors that are in memory to the CPU, and load them on each call as the hook `like` does."""
    if like is None:
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    if (hook := get_offload_hook(module)) is None:
        hook = AlignDevicesHook(like.execution_device, offload=True, offload_buffers=True)
        add_hook_to_module(module, hook, append=True)
        return
    tensors = module._parameters | module._buffers
    resident = {
        name: tensor.detach().cpu() for name, tensor in tensors.items() if tensor is not None and not tensor.is_meta
    }
    hook.weights_map = ChainMap(resident, hook.weights_map)
    hook.init_hook(module)
