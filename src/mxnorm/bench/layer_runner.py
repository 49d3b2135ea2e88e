"""Verify and time one layer case: mxnorm's layers, the same layers unquantised, and torchao's emulation."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch

from .. import Format, backend, convert, freeze, nn
from ..models.freeze import can_rebase
from . import layer_models, timing
from .baselines import build_baselines, list_uncapturable_baselines
from .layer_cases import LayerCase, LayerInputs
from .providers import compile_fullgraph, list_norms
from .report import LayerResult, Report
from .verification import WrongResultError


class _LayerProvider:
    """Runs one step on one of several replicas of a layer, so that small weights do not stay in the L2 cache."""

    def __init__(self, layer: torch.nn.Module, replica_count: int = 1, compile: bool = False) -> None:
        self.layer = layer
        self.replicas = [layer, *(copy.deepcopy(layer) for _ in range(replica_count - 1))]
        self.call_layer = compile_fullgraph(_call_layer) if compile else _call_layer

    def __call__(
        self, replica_index: int, x: torch.Tensor, grad_output: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        """Return the output and, if `grad_output` is given, the gradients for x and for each parameter."""
        layer = self.replicas[replica_index % len(self.replicas)]
        if grad_output is None:
            with torch.no_grad():
                return (self.call_layer(layer, x),)
        x = x.detach().requires_grad_()
        y = self.call_layer(layer, x)
        return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad_output)


def _call_layer(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return layer(x)


def run_layer_case(case: LayerCase, selected_baselines: Sequence[str], report: Report) -> None:
    """Append a `LayerResult` to `report` for each of mxnorm's providers."""
    input_bytes = case.in_features * (case.out_features + case.tokens) * case.dtype.itemsize
    max_replica_count = 2 if case.op == "decoder" else 3 if case.tokens > 1024 else 32
    replica_count = min(timing.choose_input_count(input_bytes, case.device), max_replica_count)
    inputs = case.make_inputs(replica_count)
    providers = _build_providers(case, replica_count)
    for name, provider in providers.items():
        _verify_provider(name, provider, case, inputs[0])
    builders = {
        name: partial(_build_baseline, build_module, replica_count)
        for name, build_module in layer_models.get_baseline_builders(case, selected_baselines).items()
    }
    baselines = build_baselines(builders, case, inputs[0], report.notes)

    all_providers = providers | baselines
    ungraphed_times = timing.time_without_graph(providers, inputs) if case.device.type == "cuda" else None
    uncapturable = list_uncapturable_baselines(Format.get(case.format_name))
    times = timing.time_providers(all_providers, inputs, case.device, uncapturable)
    # The maximum of three runs: on a loaded host, earlier allocations are sometimes freed during the step.
    memory = {
        name: max(_measure_memory(provider, case, inputs[0]) for _ in range(3))
        for name, provider in all_providers.items()
    }
    report.layers += [
        LayerResult(
            op=case.op,
            name=name,
            tokens=case.tokens,
            in_features=case.in_features,
            out_features=case.out_features,
            format=case.format_name,
            dtype=str(case.dtype).removeprefix("torch."),
            strays=case.flagged_fraction,
            microseconds=times[name],
            ungraphed_microseconds=(ungraphed_times or times)[name],
            speedups={baseline: times[baseline] / times[name] for baseline in baselines},
            memory_shares={baseline: memory[name] / memory[baseline] for baseline in baselines if memory[baseline]},
        )
        for name in providers
    ]


def _build_providers(case: LayerCase, replica_count: int) -> dict[str, _LayerProvider]:
    """Return mxnorm's providers. Each name starts with the name of its norm."""
    build_layer = partial(layer_models.build_mxnorm_layer, case)
    if case.is_training:
        return {
            f"{norm} compiled" if compile else norm: _LayerProvider(build_layer(norm), replica_count, compile)
            for norm in list_norms(case.in_features)
            for compile in (False, True)
        }
    providers = {"rms": _LayerProvider(build_layer("rms"), replica_count)}
    if isinstance(frozen := build_layer("rms"), nn.NormLinear) and can_rebase(frozen):
        providers["rms rebased"] = _LayerProvider(freeze(frozen, rebase=True), replica_count)
    return providers


def _build_baseline(
    build_module: Callable[[LayerCase], torch.nn.Module], replica_count: int, case: LayerCase
) -> _LayerProvider:
    return _LayerProvider(build_module(case), replica_count, compile=True)


def _verify_provider(name: str, provider: _LayerProvider, case: LayerCase, inputs: LayerInputs) -> None:
    """Raise `WrongResultError` unless the output and each gradient are within tolerance, in the Frobenius norm.

    For one layer the tolerance is the documented relative error of 1e-3, plus the rounding of both results to the
    dtype. In a decoder, such a difference changes the rounding in later layers. So a decoder is compared with its
    unquantised version, and may have 1.1 times the error of the reference back end.
    """
    layer = provider.layer
    with backend("reference"):
        reference_results = _LayerProvider(layer)(*inputs)
    if case.op == "decoder":
        unquantized = convert(copy.deepcopy(layer), norm=name.removesuffix(" compiled"), recipe=None)
        expected_results = _LayerProvider(unquantized)(*inputs)
        pairs = zip(reference_results, expected_results, strict=True)
        tolerances = [1.1 * (reference.float() - expected).norm() for reference, expected in pairs]
    else:
        expected_results, rtol = reference_results, 1e-3 + torch.finfo(case.dtype).eps / 2
        tolerances = [rtol * expected.float().norm() for expected in expected_results]
    parts = ("output", *(f"gradient for {part}" for part in ("x", *dict(layer.named_parameters()))))
    for part, expected, actual, tolerance in zip(parts, expected_results, provider(*inputs), tolerances, strict=False):
        if not (actual.float() - expected).norm() <= tolerance:
            raise WrongResultError(f"{name}, {case.title}, differs from the reference in its {part}")


def _measure_memory(provider: _LayerProvider, case: LayerCase, inputs: LayerInputs) -> int:
    """Return the bytes of a frozen layer's state, or a training step's peak allocation (0 without CUDA)."""
    if not case.is_training:
        return sum(tensor.nbytes for tensor in provider.layer.state_dict().values())
    if case.device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats(case.device)
    allocated_before = torch.cuda.memory_allocated(case.device)
    provider(*inputs)
    return torch.cuda.max_memory_allocated(case.device) - allocated_before
