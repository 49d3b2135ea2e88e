"""Compare a step's output and gradients with eager bfloat16's, so that no wrong result is timed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import Format
from .model_providers import FLOAT8_PROVIDERS
from .model_steps import Step

# Relative errors, for elements with 3 or more mantissa bits. Quantisation noise accumulates over the layers, so these
# detect a wrong computation and do not measure accuracy.
LOSS_TOLERANCE = 0.02
TENSOR_TOLERANCE = 0.7


class StepOutputs(NamedTuple):
    output: torch.Tensor  # the loss, or the last decoder layer's output
    gradients: Sequence[torch.Tensor]  # of the decoder layers' parameters, in the order of their names


def compute_outputs(step: Step) -> StepOutputs:
    """Run the forward and backward passes without the optimizer."""
    try:
        output = step.run_forward()
        step.run_backward(output)
        parameters = [parameter for _, parameter in sorted(step.layers.named_parameters())]
        gradients = [torch.zeros_like(item) if item.grad is None else item.grad for item in parameters]
        return StepOutputs(output.detach(), gradients)
    finally:
        step.model.zero_grad()


def compute_errors(actual: StepOutputs, expected: StepOutputs) -> dict[str, float]:
    """Return the relative errors of the loss or output, and of all the gradients as one vector."""
    return {
        "output" if expected.output.ndim else "loss": _compute_relative_error([actual.output], [expected.output]),
        "gradients": _compute_relative_error(actual.gradients, expected.gradients),
    }


def describe_mismatch(errors: dict[str, float], provider: str, format_name: str) -> str | None:
    """Return a message if an error is NaN or exceeds its tolerance, which doubles for each mantissa bit under 3."""
    encoding = Format.get(format_name).encoding
    has_fixed_tolerance = provider in ("bfloat16", *FLOAT8_PROVIDERS) or encoding.is_integer
    multiplier = 1 if has_fixed_tolerance else 2 ** max(0, 3 - encoding.mantissa_bits)
    for part, error in errors.items():
        tolerance = multiplier * (LOSS_TOLERANCE if part == "loss" else TENSOR_TOLERANCE)
        if not error <= tolerance:
            return f"the relative error of its {part} against bfloat16 is {error:.3g}; the tolerance is {tolerance:g}"
    return None


def _compute_relative_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    differences = [(first.float() - second).norm() for first, second in zip(actual, expected, strict=True)]
    magnitudes = [tensor.float().norm() for tensor in expected]
    return (torch.stack(differences).norm() / torch.stack(magnitudes).norm()).item()
