"""Runs a GatedGradientProblem in plain PyTorch, one chunk at a time.

For h = activation(gate) * up, in float32: d_gate = (grad * up) * activation'(gate), and d_up = grad * activation(gate).
"""

import torch

from ..core.activations import ACTIVATION_GRADIENTS, ACTIVATIONS
from ..core.problems import GatedGradientProblem, GatedOperands, GatedTransform
from ..core.qtensor import QTensor
from .chunks import Chunk, iterate_chunks
from .quantize import QuantizedWriter, apply_gating


@torch.no_grad()
def run_gated_gradients(
    problem: GatedGradientProblem, gate_up: torch.Tensor, grad: torch.Tensor, operands: GatedOperands[QTensor]
) -> None:
    writers = [QuantizedWriter(q.format, q.layout, q.shape, q.data, q.scale) if q else None for q in operands]
    grad_rowwise, grad_columnwise, activation_columnwise = writers
    gating, width = GatedTransform(problem.activation, round_first=True), grad.shape[1]
    block = max(q.format.block for q in operands if q)
    for gate_chunk in iterate_chunks(grad.shape, grad.device, row_multiple=block):
        up_chunk = Chunk(gate_chunk.rows, slice(gate_chunk.columns.start + width, gate_chunk.columns.stop + width))
        gate, h_grad = gate_chunk.read_float(gate_up), gate_chunk.read_float(grad)
        gate_grad = ACTIVATION_GRADIENTS[problem.activation](h_grad * up_chunk.read(gate_up), gate)
        up_grad = h_grad * ACTIVATIONS[problem.activation](gate)
        for chunk, values in ((gate_chunk, gate_grad), (up_chunk, up_grad)):
            if grad_columnwise:
                grad_columnwise.write_transposed(chunk, values, None)
            if grad_rowwise:
                grad_rowwise.write_(chunk, values, None)
        if activation_columnwise:
            h = apply_gating(gate_chunk.read(gate_up), up_chunk.read(gate_up), gating)
            activation_columnwise.write_transposed(gate_chunk, h, None)
    for writer in filter(None, writers):
        writer.finish_scales()
