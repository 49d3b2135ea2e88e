"""mxnorm's kernel providers, which call only the public API, and the wrappers that baselines share."""

from collections.abc import Callable
from functools import partial

import torch

from .. import Norm, NormOutput, fake_quantize, mx_norm, norm_quantize, quantize, quantize_both, rms_norm
from ..compat import te, vllm
from ..utils.torch_internals import disable_donated_buffers
from .cases import EPS, KernelCase

# Called with the fields of `KernelInputs` or `LayerInputs`. The result's type depends on the case.
type Provider = Callable[..., object]


def list_norms(width: int) -> list[str]:
    """Return the names of the norms that support rows of `width` values."""
    return ["rms", "mx"] if width % Norm("mx").block == 0 else ["rms"]


def supports_vllm(case: KernelCase) -> bool:
    """Whether vLLM's fused kernel implements `case`."""
    is_same_operation = case.op == "rowwise" and case.format_name == "mxfp8" and case.has_weight
    return is_same_operation and case.device.type == "cuda" and case.hidden % 32 == 0


def compile_fullgraph[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def make_backward_provider(forward: Provider) -> Provider:
    """Return a provider that runs `forward` once for each distinct input, and afterwards only its backward pass."""
    graphs: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}

    def run_backward(x: torch.Tensor, weight: torch.Tensor | None, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if x.data_ptr() not in graphs:
            x_leaf = x.detach().requires_grad_()
            weight_leaf = None if weight is None else weight.detach().requires_grad_()
            leaves = [leaf for leaf in (x_leaf, weight_leaf) if leaf is not None]
            # A compiled backward pass with donated buffers does not support retain_graph=True.
            with disable_donated_buffers():
                y = forward(x_leaf, weight_leaf, None)
                if not isinstance(y, torch.Tensor):
                    raise TypeError(f"forward must return a tensor; got {type(y).__name__}")
                torch.autograd.grad(y, leaves, grad, retain_graph=True)
            graphs[x.data_ptr()] = y, leaves
        return torch.autograd.grad(*graphs[x.data_ptr()], grad, retain_graph=True)

    return run_backward


def build_providers(case: KernelCase, compile: bool = False) -> dict[str, Provider]:
    """Return mxnorm's providers for `case`, by name."""
    providers = _build_forward_providers(case)
    if compile:
        providers = {name: compile_fullgraph(provider) for name, provider in providers.items()}
    if case.op == "backward":
        providers = {name: make_backward_provider(provider) for name, provider in providers.items()}
    return providers


def _build_forward_providers(case: KernelCase) -> dict[str, Provider]:
    format, layout, columnwise = case.format_name, case.layout, case.quantized_output_count == 2

    def run_fused(norm: str, x: torch.Tensor, weight: torch.Tensor | None, residual: torch.Tensor | None) -> NormOutput:
        return norm_quantize(
            x,
            weight,
            norm=norm,
            format=format,
            eps=EPS,
            residual=residual,
            residual_out=residual,
            columnwise=columnwise,
            layout=layout,
        )

    def run_norm(norm: str, x: torch.Tensor, weight: torch.Tensor | None, _: object) -> torch.Tensor:
        return (rms_norm if norm == "rms" else mx_norm)(x, weight, EPS)

    if case.op == "te":
        return {"compat.te": lambda x, weight, _: te.rmsnorm_mxfp8(x, weight, EPS)}
    if case.op == "dequantize":
        return {"cast": lambda quantized, *_: quantized.dequantize(case.dtype)}
    if case.op == "fake-quantize":
        return {"cast": lambda x, *_: fake_quantize(x, format)}
    if not case.has_norm:
        return {"cast": lambda x, *_: (quantize_both if columnwise else quantize)(x, format, layout=layout)}
    providers: dict[str, Provider] = {
        norm: partial(run_fused if case.quantized_output_count else run_norm, norm) for norm in list_norms(case.hidden)
    }
    if supports_vllm(case):
        providers["compat.vllm"] = lambda x, weight, residual: vllm.gemma_rmsnorm_mxfp8(x, weight, EPS, residual)
    return providers
