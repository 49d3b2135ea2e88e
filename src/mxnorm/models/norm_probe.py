"""Recognises an RMSNorm of any class by running it on a small input and comparing the result with the formula."""

import copy
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import nn

_TOLERANCE = 1e-4
_DEFAULT_WIDTH = 64


class NormFormula(NamedTuple):
    """y = x / sqrt(mean(x ** 2) + eps) * (weight_offset + weight)"""

    shape: tuple[int, ...] | None  # None if the module takes any width
    eps: float | None
    weight_offset: float
    has_weight: bool


def find_formula(module: torch.nn.Module, forward: Callable[..., object] | None = None) -> NormFormula | None:
    """Return the parameters of the RMSNorm that `module` computes, or None if it computes something else.

    The module is not changed, and its hooks do not run. `forward` is an unbound method to test in place of its class's.
    """
    weight = module._parameters.get("weight")
    if forward is None and (isinstance(module, nn.RMSNorm | nn.MXNorm) or type(module) is torch.nn.RMSNorm):
        offset = getattr(module, "weight_offset", 0.0)
        return NormFormula(tuple(module.normalized_shape), module.eps, offset, weight is not None)
    forward = forward or type(module).forward
    has_other_state = any(t is not None and t is not weight for t in (module._parameters | module._buffers).values())
    if has_other_state or module._modules or (weight is not None and weight.ndim != 1):
        return None
    if len(inspect.signature(forward).parameters) != 2:  # a gate or a residual changes the formula
        return None
    shape = getattr(module, "normalized_shape", None) if weight is None else weight.shape
    shape = tuple(shape) if isinstance(shape, tuple) else None
    epsilons = [value for name, value in vars(module).items() if "eps" in name and type(value) in (int, float)]
    # A forward method that launches a kernel runs only on the module's own device.
    devices = dict.fromkeys([torch.device("cpu"), *([weight.device] if weight is not None and weight.is_cuda else [])])
    for eps in epsilons:
        for device in devices:
            formula = NormFormula(shape, float(eps), 0.0, weight is not None)
            if (offset := _find_weight_offset(module, forward, formula, device)) is not None:
                return formula._replace(weight_offset=offset)
    return None


def run_probe(forward: Callable[..., object], module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    """Return forward(module, x), or None if it fails or does not have x's shape. The random state is not changed."""
    try:
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False), torch.random.fork_rng(devices=[]):
            actual = forward(module, x)
    except Exception:  # any module may be probed, and one that fails on this input does not match
        return None
    return actual if isinstance(actual, torch.Tensor) and actual.shape == x.shape else None


def _find_weight_offset(
    module: torch.nn.Module, forward: Callable[..., object], formula: NormFormula, device: torch.device
) -> float | None:
    width, eps = formula.shape[-1] if formula.shape else _DEFAULT_WIDTH, formula.eps or 0.0
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in ((2, 3, width), width)
    )
    # A mean exposes centring, a ramp exposes groups, and the rows of magnitude sqrt(eps) show where eps is added.
    x = (x + 1) * torch.linspace(0.5, 2, width, dtype=torch.float32, device="cpu")
    x[:, 1] *= eps**0.5 or 1.0
    x[:, 2] *= 1e3
    normalized = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    probe = copy.copy(module)
    vars(probe).update(_parameters={"weight": weight.to(device)} if formula.has_weight else {}, training=True)
    if not formula.has_weight and "weight" in module._parameters:
        probe._parameters["weight"] = None
    actual = run_probe(forward, probe, x.to(device, copy=True))
    if actual is None:
        return None
    for offset in (0.0, 1.0) if formula.has_weight else (0.0,):
        expected = normalized * (weight + offset) if formula.has_weight else normalized
        if torch.allclose(actual.float().cpu(), expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            return offset
    return None
