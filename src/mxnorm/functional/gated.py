"""A gated activation, h = activation(gate) * up, fused with block quantisation."""

from typing import NamedTuple

import torch

from ..core.activations import ACTIVATIONS
from ..core.formats import Format
from ..core.planning import GatedGradientOptions, QuantizeOptions, require_format
from ..core.problems import GatedOperands as GatedOperands
from ..core.problems import QuantizeInputs
from ..core.qtensor import QTensor
from ..core.validation import get_tensor_key
from ..ops.gated import launch_gated_gradients
from ..ops.quantize import launch_quantize
from ..utils.arguments import check_choice
from .operands import wrap_outputs


class GatedOutput(NamedTuple):
    """What gated_quantize returns. A field is None where it was not requested."""

    rowwise: QTensor | None
    columnwise: QTensor | None


def gated_quantize(
    gate: torch.Tensor,
    up: torch.Tensor,
    *,
    activation: str = "silu",
    format: str | Format = "mxfp8",
    rowwise: bool = True,
    columnwise: bool = False,
    layout: str = "compact",
) -> GatedOutput:
    """Quantise h = activation(gate) * up, computed in float32. No gradient flows.

    Args:
        gate: bfloat16, float16 or float32, of any shape and strides. Rows lie along the last dimension.
        up: of gate's shape and dtype, with any strides.
        activation: "silu", "gelu" or "gelu_tanh".
        format: a Format or its name.
        rowwise: return h quantised along its rows.
        columnwise: return h's transpose quantised along its rows, with the leading dimensions folded.
        layout: the scales' order: "compact", or "swizzled" for Blackwell's matmuls.
    """
    # The pipeline takes None for either to mean that there is no activation.
    if activation is None:
        check_choice("activation", activation, ACTIVATIONS)
    if up is None:
        get_tensor_key("up", up)
    options = QuantizeOptions(
        None, require_format(format), layout, rowwise=rowwise, columnwise=columnwise, activation=activation
    )
    return GatedOutput(*wrap_outputs(launch_quantize(options, QuantizeInputs(gate, up=up)), format, gate.shape, layout))


def quantize_gated_gradients(
    gate_up: torch.Tensor,
    grad: torch.Tensor,
    activation: str,
    grad_format: Format,
    input_format: Format,
    dgrad_layout: str | None,
    wgrad_layout: str | None,
) -> GatedOperands[QTensor]:
    """Return the operands of a gated MLP's backward GEMMs, with no high-precision intermediate.

    They are the matrix [d_gate | d_up], computed in float32, in both directions, and h column-wise. h is rounded as
    eager PyTorch rounds it. Neither format may have a tensor scale or square blocks.

    Args:
        gate_up: of shape (T, 2 * I), gate first. I is a multiple of 128.
        grad: the gradient of h, of shape (T, I).
        grad_format: the format of [d_gate | d_up].
        input_format: the format of h.
        dgrad_layout: the layout of the row-wise operand, or None to omit it.
        wgrad_layout: the layout of the two column-wise operands, or None to omit them.
    """
    options = GatedGradientOptions(activation, grad_format, input_format, dgrad_layout, wgrad_layout)
    return launch_gated_gradients(options, gate_up, grad)
