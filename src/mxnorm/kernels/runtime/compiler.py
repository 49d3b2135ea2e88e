"""Compiles a kernel for an explicit signature, and caches the result for each device.

Triton's own call path inspects every argument on every call, and compiles again when an integer happens to be 1 or a
multiple of 16. Here the `Signature` alone decides what is compiled.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from . import triton_api
from .device import get_architecture
from .triton_api import IS_INTERPRETING, CompiledKernel, Kernel, LoadedKernel

_POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
}


class Config(Protocol):
    """What the compiler reads from a kernel's `CONFIG`, which is a frozen dataclass."""

    @property
    def compile_options(self) -> Mapping[str, object]: ...


class Signature(NamedTuple):
    """Everything that a kernel is compiled for."""

    kernel: Kernel
    pointer_types: NamedTuple  # the kernel's `ptrs`, holding Triton's type names
    param_types: NamedTuple  # likewise its `params`
    unaligned: tuple[str, ...]  # the pointers that may not be a multiple of 16
    config: Config

    def compile(self, arch: int) -> CompiledKernel:
        """Compile for sm_`arch`. This needs no GPU."""
        pointers = enumerate(zip(self.pointer_types._fields, self.pointer_types, strict=True))
        return triton_api.compile_kernel(
            self.kernel,
            pointer_types=self.pointer_types,
            aligned_indices=[i for i, (name, type) in pointers if type != "constexpr" and name not in self.unaligned],
            param_types=self.param_types,
            config=self.config,
            arch=arch,
            # A fused multiply-add would skip a rounding that the reference back end makes.
            options={**self.config.compile_options, "num_stages": 1, "enable_fp_fusion": False},
        )


def make_signature(
    kernel: Kernel, config: Config, dtypes: NamedTuple, params: NamedTuple, unaligned: Sequence[str]
) -> Signature:
    """`dtypes` is the kernel's `ptrs`, holding a dtype for each tensor and None for each that is absent."""
    pointer_types = dtypes._make(_POINTER_TYPES.get(dtype, "*u8") if dtype else "constexpr" for dtype in dtypes)
    return Signature(kernel, pointer_types, params._make(map(_get_param_type, params)), tuple(unaligned), config)


def _get_param_type(value: float | tuple[int, ...]) -> object:
    if isinstance(value, tuple):
        return tuple(map(_get_param_type, value))
    # Half of int32's range is reserved, so that kernels can round sizes up without overflow.
    return "fp32" if isinstance(value, float) else "i32" if value < 2**30 else "i64"


type CacheKey = tuple[Signature, torch.device]

LOADED_KERNELS: dict[CacheKey, LoadedKernel] = {}


def load_signatures(keys: Iterable[CacheKey]) -> None:
    """Compile and load each signature on its device, unless it is in `LOADED_KERNELS`."""
    missing = [key for key in keys if key not in LOADED_KERNELS]
    if IS_INTERPRETING or not missing:
        return
    # Worker threads compile, mostly outside Python, while this thread builds Triton's driver and launchers.
    # A ThreadPoolExecutor would refuse work once the main thread has ended.
    results: dict[CacheKey, CompiledKernel] = {}

    def compile_signature(signature: Signature, device: torch.device) -> CompiledKernel:
        return results.setdefault((signature, device), signature.compile(get_architecture(device)))

    threads = [threading.Thread(target=compile_signature, args=key) for key in missing]
    for thread in threads:
        thread.start()
    triton_api.initialize_driver()
    for thread, (signature, device) in zip(threads, missing, strict=True):
        thread.join()
        # If the worker failed, compile again to raise its error in this thread.
        compiled = results.get((signature, device)) or compile_signature(signature, device)
        LOADED_KERNELS.setdefault((signature, device), triton_api.load_kernel(compiled, device))
