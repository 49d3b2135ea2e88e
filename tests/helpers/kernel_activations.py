"""Runs the kernels' activation functions alone, so that the reference back end can be given the same values."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from support import DEVICE

from mxnorm.core.activations import ACTIVATION_GRADIENTS, ACTIVATIONS
from mxnorm.core.layouts import ceil_div
from mxnorm.kernels.common import activations, control
from mxnorm.kernels.common.config import KernelConfig, Tiling
from mxnorm.kernels.runtime.device import get_architecture
from mxnorm.kernels.runtime.launch import Launch

TILING = Tiling(threads_per_row=1024, rows=1, chunk_count=1)


class Pointers(NamedTuple):
    x: object
    value: object
    derivative: object


class Params(NamedTuple):
    size: int


@dataclass(frozen=True, kw_only=True)
class ActivationConfig(KernelConfig):
    activation: str


@triton.jit
def activation_kernel(ptrs, scalar, params, CONFIG: tl.constexpr):
    """Each CTA evaluates one tile of a vector. CTAs do not synchronise."""
    control.wait_for_previous_kernel(CONFIG)
    index = tl.program_id(0) * CONFIG.tiling.tile_width + tl.arange(0, CONFIG.tiling.tile_width)
    mask = index < params.size
    activated = activations.evaluate_activation(tl.load(ptrs.x + index, mask, 0.0), CONFIG.activation, CONFIG)
    tl.store(ptrs.value + index, activated.value, mask)
    tl.store(ptrs.derivative + index, activated.derivative, mask)


def build_launch(activation, size, device, arch):
    return Launch(
        activation_kernel,
        ActivationConfig(arch=arch, tiling=TILING, is_vectorized=False, activation=activation),
        device=device,
        cta_count=ceil_div(size, TILING.tile_width),
        dtypes=Pointers(torch.float32, torch.float32, torch.float32),
        params=Params(size),
    )


def evaluate_activation(activation, x):
    """Return the float32 value and derivative, on x's device."""
    source = x.to(DEVICE, torch.float32, memory_format=torch.contiguous_format, copy=True).contiguous()
    ptrs = Pointers(source, torch.empty_like(source), torch.empty_like(source))
    build_launch(activation, x.numel(), source.device, get_architecture(source.device)).enqueue(ptrs)
    return ptrs.value.to(x.device), ptrs.derivative.to(x.device)


def compute_activation(activation, x):
    value, _ = evaluate_activation(activation, x)
    return value.to(x.dtype)


def compute_activation_gradient(activation, grad, x):
    _, derivative = evaluate_activation(activation, x)
    return grad * derivative


def patch_activations(monkeypatch):
    """Replace PyTorch's activations with the kernels'."""
    for name in ACTIVATIONS:
        monkeypatch.setitem(ACTIVATIONS, name, partial(compute_activation, name))
        monkeypatch.setitem(ACTIVATION_GRADIENTS, name, partial(compute_activation_gradient, name))
