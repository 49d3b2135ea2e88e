"""The only module that uses Triton's internals.

Each one is looked up when it is first needed. If a Triton release removes or changes one, the launch fails with a
message, and importing the kernels still succeeds.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

type Kernel = triton.JITFunction
type CompiledKernel = Any
type Pointers = Sequence[torch.Tensor | None]

_PACKAGE_PREFIX = __name__.partition(".runtime.")[0] + "."
_HASH_LOCK = threading.Lock()


@triton.jit
def _do_nothing() -> None:
    pass


# Triton chooses between its compiler and its interpreter when a kernel is defined.
IS_INTERPRETING = not isinstance(_do_nothing, triton.JITFunction)


class LoadedKernel(NamedTuple):
    """A compiled kernel that has been loaded on one device."""

    compiled: CompiledKernel
    warp_count: int
    register_count: int
    shared_memory_bytes: int


@contextmanager
def _report_missing_internals() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"mxnorm cannot launch its kernels with Triton {triton.__version__}, as an internal API that it uses is "
            f"missing or has changed ({error}). Install the Triton release that PyTorch requires, or run within "
            "mxnorm.backend('reference')"
        ) from error


@dataclass(frozen=True)
class _ConstexprView:
    """A dataclass as the compiler needs it, with every attribute a constexpr. Triton's cache key holds its repr."""

    _wrapped: object

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._wrapped, name)
        return tl.constexpr(_ConstexprView(value) if is_dataclass(value) else value)


@cache
def _hash_in_order(module_name: str) -> None:
    """Compute the cache keys of a module's Triton functions, after those of the kernel modules that it imports.

    Triton's key for a function depends on which of its callees already had keys. If that were left to the order of
    launches, a kernel that is in the disk cache would often be compiled again.
    """
    members = vars(sys.modules[module_name]).values()
    imported = {getattr(member, "module", None) or getattr(member, "__name__", "") for member in members}
    for name in sorted(name for name in imported if name.startswith(_PACKAGE_PREFIX) and name != module_name):
        _hash_in_order(name)
    for member in members:
        if isinstance(member, triton.JITFunction):
            hash(member)


def compile_kernel(
    kernel: Kernel,
    *,
    pointer_types: Sequence[str],
    aligned_indices: Sequence[int],
    param_types: object,
    config: object,
    arch: int,
    options: Mapping[str, object],
) -> CompiledKernel:
    """Compile `kernel` for sm_`arch`, which needs no GPU. A pointer whose type is "constexpr" is None."""
    with _report_missing_internals():
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        with _HASH_LOCK:
            _hash_in_order(kernel.module)
        types = {"ptrs": pointer_types, "scalar": "fp32", "params": param_types, "CONFIG": "constexpr"}
        ptrs_index, config_index = kernel.arg_names.index("ptrs"), kernel.arg_names.index("CONFIG")
        constants: dict[tuple[int, ...], object] = {(config_index,): _ConstexprView(config)}
        constants |= {(ptrs_index, index): None for index, type in enumerate(pointer_types) if type == "constexpr"}
        hints = {(ptrs_index, index): [["tt.divisibility", 16]] for index in aligned_indices}
        target = GPUTarget(backend="cuda", arch=arch, warp_size=32)
        return triton.compile(ASTSource(kernel, types, constants, hints), target, dict(options))


def initialize_driver() -> None:
    """Build Triton's CUDA driver module, which takes a C compiler's time on first use."""
    with _report_missing_internals():
        triton.runtime.driver.active.get_current_device()


def load_kernel(compiled: CompiledKernel, device: torch.device) -> LoadedKernel:
    """Load `compiled` on `device`. It belongs to the device that is current when its launcher is first read."""
    with _report_missing_internals(), torch.cuda.device(device):
        _ = compiled.run
        return LoadedKernel(compiled, compiled.metadata.num_warps, compiled.n_regs, compiled.metadata.shared)


def launch_and_bind(
    loaded: LoadedKernel,
    device: torch.device,
    cta_count: int,
    params: tuple[object, ...],
    first_ptrs: Pointers,
    first_scalar: float,
) -> Callable[..., None]:
    """Launch the kernel once, and return a function of `(ptrs, scalar)` that launches it again with no checks."""
    index, get_current_device = device.index, torch.cuda.current_device
    with _report_missing_internals():
        launcher, function, metadata = loaded.compiled.run, loaded.compiled.function, loaded.compiled.packed_metadata
        get_current_stream = triton.runtime.driver.active.get_current_stream

        def enqueue(ptrs: Pointers, scalar: float = 1.0) -> None:
            if get_current_device() != index:
                with torch.cuda.device(index):
                    return enqueue(ptrs, scalar)
            addresses = tuple([None if tensor is None else tensor.data_ptr() for tensor in ptrs])
            stream = get_current_stream(index)
            # The three Nones disable the hooks for Triton's profiler, which cost microseconds.
            launcher(cta_count, 1, 1, stream, function, metadata, None, None, None, addresses, scalar, params, None)

        enqueue(first_ptrs, first_scalar)
    return enqueue


def get_interpreted_value(scalar: tl.tensor) -> int:
    """Return a scalar's value in the interpreter, which holds it as a NumPy array of one element."""
    with _report_missing_internals():
        return scalar.handle.data.item()
