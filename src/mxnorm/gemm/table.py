"""The ordered table of GEMM back ends. A GEMM runs on the first one that supports it."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from ..core.problems import GemmProblem, GemmRunner, OperandMeta
from ..core.recipe import GemmConfig
from ..kernels.backend import uses_triton
from . import cublas, dequantized, triton_kernels

_HOPPER = 9


class GemmBackend(NamedTuple):
    name: str
    layout: str  # the layout in which it takes both operands without converting them
    # Takes the problem, and the major compute capability of a device that runs Triton or else None.
    supports: Callable[[GemmProblem, int | None], bool]
    # Takes the problem, and the `mxnorm.backend` that was requested.
    plan: Callable[[GemmProblem, str | None], GemmRunner]
    # Compiles the kernels that any m would launch.
    precompile: Callable[[GemmProblem, str | None], None] | None = None
    # The largest m for which the small-M kernel is faster: with b as it is stored, and with b in `layout`
    small_m_limit: int = 16
    small_m_limit_in_layout: int = 16


def _supports_small_m(problem: GemmProblem, major: int | None) -> bool:
    return major is not None and problem.is_b_stored and problem.m <= _get_small_m_limit(problem, major)


BACKENDS = (
    GemmBackend("small_m", "compact", _supports_small_m, triton_kernels.plan_small_m),
    GemmBackend("native", "swizzled", cublas.supports_native, cublas.plan_native),
    GemmBackend(
        "rebased",
        "rebased",
        cublas.supports_rebased,
        triton_kernels.plan_rebased,
        triton_kernels.precompile_rebased,
        small_m_limit=128,
    ),
    GemmBackend("block128", "compact", cublas.supports_block128, cublas.plan_block128),
    GemmBackend(
        "exact",
        "compact",
        lambda _problem, _major: True,
        dequantized.plan_gemm,
        dequantized.precompile,
        small_m_limit=256,
        small_m_limit_in_layout=256,
    ),
)


def select_backend(problem: GemmProblem, major: int | None) -> GemmBackend:
    return next(backend for backend in BACKENDS if backend.supports(problem, major))


@lru_cache(maxsize=1024)
def select_layout(backend_name: str | None, device: torch.device, config: GemmConfig) -> str:
    """Return the layout in which to quantise both operands of a GEMM."""
    a, b = OperandMeta(config.a.format), OperandMeta(config.b.format)
    problem = GemmProblem(device, a, b, m=1, n=1, k=1, out_dtype=torch.bfloat16, exact=config.exact)
    return select_backend(problem, get_major_capability(backend_name, device)).layout


def plan_gemm(backend_name: str | None, problem: GemmProblem) -> GemmRunner:
    major = get_major_capability(backend_name, problem.device)
    if problem.is_b_stored and major is not None:
        _precompile_for_any_m(backend_name, problem._replace(m=1), major)
    return select_backend(problem, major).plan(problem, backend_name)


def get_major_capability(backend_name: str | None, device: torch.device) -> int | None:
    """Return None on the reference back end. Triton's interpreter stands in for Hopper."""
    if not uses_triton(backend_name, device):
        return None
    major, _ = torch.cuda.get_device_capability(device) if device.type == "cuda" else (_HOPPER, 0)
    return major


def _get_small_m_limit(problem: GemmProblem, major: int) -> int:
    backend = select_backend(problem._replace(is_b_stored=False), major)
    return backend.small_m_limit_in_layout if problem.b.layout == backend.layout else backend.small_m_limit


@lru_cache(maxsize=1024)
def _precompile_for_any_m(backend_name: str | None, problem: GemmProblem, major: int) -> None:
    """A server must not stall for the compiler when a batch of a new size arrives."""
    triton_kernels.precompile_small_m(problem, _get_small_m_limit(problem, major))
    backend = select_backend(problem._replace(is_b_stored=False), major)
    if backend.precompile is not None:
        backend.precompile(problem, backend_name)
