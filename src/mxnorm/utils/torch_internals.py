"""The only module that uses PyTorch's private APIs.

Each is looked up without raising. If one is missing, its feature takes a public path or fails when it is used.
"""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NoReturn

import torch


def _find_api(path: str) -> Callable | None:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def _require_api(path: str, feature: str) -> Callable:
    """Return the API, or a function that raises RuntimeError and names `feature`."""

    def raise_error(*_args: object, **_kwargs: object) -> NoReturn:
        raise RuntimeError(f"{feature} needs {path}, which PyTorch {torch.__version__} does not have: upgrade mxnorm")

    return _find_api(path) or raise_error


# Allocates on the current CUDA device without the dispatcher, as Inductor's code does. None if it is missing.
empty_strided_cuda = _find_api("torch:_C._dynamo.guards._empty_strided_cuda")

# Without it, every call is treated as if a dispatch mode were active, which is correct and slower.
count_dispatch_modes: Callable[[], int] = _find_api("torch:_C._len_torch_dispatch_stack") or (lambda: 1)

_SHARING = "a norm with a recipe"
FunctionalTensor = _find_api("torch._subclasses.functional_tensor:FunctionalTensor")
clone_lazily: Callable[[torch.Tensor], torch.Tensor] = _require_api("torch:_lazy_clone", _SHARING)
is_copy_on_write: Callable[[torch.Tensor], bool] = _require_api("torch:_C._is_cow_tensor", _SHARING)
_count_mutations = _require_api("torch:_functionalize_mutation_counter", _SHARING)
_get_keys_after = _require_api("torch:_C._dispatch_keyset_full_after", _SHARING)

_PYTREE = "flattening a QTensor"
register_pytree_node = _find_api("torch.utils._pytree:register_pytree_node")
make_attribute_key = _require_api("torch.utils._pytree:GetAttrKey", _PYTREE)


def count_functional_mutations(tensor: torch.Tensor) -> int:
    """Return how often a FunctionalTensor's storage has been written to in the graph that is being traced."""
    return _count_mutations(tensor.elem)  # type: ignore[attr-defined]


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether calling `module` runs anything but its class's forward method."""
    hooks = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or hooks._has_any_global_hook()
        or "forward" in module.__dict__
    )


def get_version(tensor: torch.Tensor) -> int:
    """Return the counter with which autograd detects in-place operations."""
    return tensor._version


def register_record_stream_hook(hook: Callable[[torch.Tensor], None]) -> torch.library.Library:
    """Call `hook(tensor)` before every `Tensor.record_stream`, for as long as the result is referenced."""
    remaining_keys = _get_keys_after(torch.DispatchKey.BackendSelect)

    def record_stream(keys: torch.DispatchKeySet, tensor: torch.Tensor, stream: torch.Stream) -> None:
        hook(tensor)
        torch.ops.aten.record_stream.default.redispatch(keys & remaining_keys, tensor, stream)

    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", record_stream, "BackendSelect", with_keyset=True)
    return library


def disable_donated_buffers() -> AbstractContextManager[None]:
    """Within the block, compiled backward passes support `retain_graph=True`."""
    return _require_api("torch._functorch.config:patch", "timing a compiled backward pass")(donated_buffer=False)


def set_recompile_limit(limit: int) -> AbstractContextManager[None]:
    """Within the block, Dynamo compiles one function up to `limit` times before it falls back to eager mode."""
    return _require_api("torch._dynamo.config:patch", "timing compiled models")(recompile_limit=limit)
