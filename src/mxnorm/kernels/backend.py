"""Selects the reference or the Triton back end for a problem. Triton is imported only when it is selected."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec

import torch

from ..core.problems import (
    DequantizeProblem,
    DequantizeRunner,
    GatedGradientProblem,
    GatedGradientRunner,
    GatedOperands,
    NormBackwardProblem,
    NormBackwardRunner,
    QuantizeInputs,
    QuantizeOutputs,
    QuantizeProblem,
    QuantizeRunner,
)
from ..core.qtensor import QTensor
from ..reference.dequantize import run_dequantize
from ..reference.gated import run_gated_gradients
from ..reference.norm_backward import run_norm_backward
from ..reference.quantize import run_quantize
from ..utils.arguments import check_choice
from ..utils.errors import require_module

BACKENDS = ("reference", "triton")

# None selects by device.
requested_backend: ContextVar[str | None] = ContextVar("mxnorm_backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Within the block, run on "reference" (plain PyTorch, any device) or on "triton".

    Otherwise NVIDIA GPUs from Ampere on use Triton, and every other device the reference.
    """
    check_choice("backend", name, BACKENDS)
    # Autograd's worker threads would not see the context variable when they recompute a forward pass or run a
    # compiled graph.
    with restore_backend(name), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def restore_backend(backend_name: str | None) -> Iterator[None]:
    """Use the back end that a forward pass requested. Its backward pass may start outside the `backend` block."""
    token = requested_backend.set(backend_name or requested_backend.get())
    try:
        yield
    finally:
        requested_backend.reset(token)


def uses_triton(backend_name: str | None, device: torch.device) -> bool:
    if backend_name == "reference" or device.type == "meta":
        return False
    supported = (
        device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    if backend_name is None:
        return supported and find_spec("triton") is not None
    require_module("backend 'triton'", "triton", "triton>=3.6")
    from .runtime.launch import IS_INTERPRETING

    if not supported and not IS_INTERPRETING:
        raise ValueError(
            f"backend 'triton' needs a tensor on an NVIDIA GPU of Ampere or later; got one on {device}. "
            "To run the kernels in Triton's interpreter, set TRITON_INTERPRET=1 before starting Python"
        )
    return True


def select_quantize_runner(backend_name: str | None, problem: QuantizeProblem) -> QuantizeRunner:
    if problem.device.type == "meta":
        return _do_nothing
    if uses_triton(backend_name, problem.device) and problem.rows * problem.width > 0:
        from .quantize.plan import plan_quantize

        return plan_quantize(problem)
    # Only Triton's GEMMs take the rebased layout, so it arrives here only for an empty input.
    return _zero_outputs if problem.layout == "rebased" else partial(run_quantize, problem)


def select_gated_gradient_runner(backend_name: str | None, problem: GatedGradientProblem) -> GatedGradientRunner:
    if problem.device.type == "meta" or not any(problem.operands):
        return _do_nothing
    if 0 in problem.grad.shape:
        return _zero_row_scales
    if uses_triton(backend_name, problem.device):
        from .quantize.gated_gradients_plan import plan_gated_gradients

        return plan_gated_gradients(problem)
    if any(spec and spec.layout == "rebased" for spec in problem.operands):
        raise ValueError("dgrad_layout and wgrad_layout can be 'rebased' only on the Triton back end")
    return partial(run_gated_gradients, problem)


def select_dequantize_runner(backend_name: str | None, problem: DequantizeProblem) -> DequantizeRunner:
    if problem.device.type == "meta" or 0 in problem.out.shape:
        return _do_nothing
    if uses_triton(backend_name, problem.device) and problem.out.dtype != torch.float64:
        from .quantize.dequantize import plan_dequantize

        return plan_dequantize(problem)
    return partial(run_dequantize, problem)


def select_norm_backward_runner(backend_name: str | None, problem: NormBackwardProblem) -> NormBackwardRunner:
    if problem.device.type == "meta":
        return _do_nothing
    if uses_triton(backend_name, problem.device) and problem.inputs.x.rows > 0:
        from .norm.backward import plan_norm_backward

        return plan_norm_backward(problem)
    return partial(run_norm_backward, problem)


def _do_nothing(*_tensors: object) -> None:
    pass


def _zero_row_scales(_gate_up: torch.Tensor, _grad: torch.Tensor, operands: GatedOperands[QTensor]) -> None:
    """The other parts of an empty operand are empty."""
    for operand in operands:
        if operand is not None and operand.row_scale is not None:
            operand.row_scale.zero_()


def _zero_outputs(_inputs: QuantizeInputs[torch.Tensor], outputs: QuantizeOutputs[torch.Tensor]) -> None:
    for output in outputs:
        if output is not None:
            output.zero_()
