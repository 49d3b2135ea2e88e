"""The norms' backward pass: RMSNorm's own gradient, taken at the saved rstd. For MXNorm that is straight-through."""

import torch

from ..core.problems import NormBackwardInputs, NormBackwardOutputs, NormBackwardProblem
from . import norms
from .chunks import iterate_chunks


@torch.no_grad()
def run_norm_backward(
    problem: NormBackwardProblem, inputs: NormBackwardInputs[torch.Tensor], outputs: NormBackwardOutputs[torch.Tensor]
) -> None:
    x, weight = inputs.x, norms.add_weight_offset(inputs.weight, problem.weight_offset)
    weight_grad = inputs.rstd.new_zeros(x.shape[-1])
    for chunk in iterate_chunks(x.shape, x.device, whole_rows=True):
        rstd = inputs.rstd.view(-1, 1)[chunk.rows]
        z, dz = chunk.read_float(x).mul_(rstd), chunk.read_float(inputs.grad)
        terms = dz * z
        if outputs.weight_grad is not None:
            weight_grad += terms.sum(0)
        if outputs.x_grad is None:
            continue
        if weight is not None:
            dz.mul_(weight)
            terms.mul_(weight)
        mean = norms.sum_rows_(terms) * (1 / x.shape[-1])
        chunk.write(outputs.x_grad, dz.sub_(z.mul_(mean)).mul_(rstd))
    if outputs.weight_grad is not None:
        outputs.weight_grad.copy_(weight_grad)
