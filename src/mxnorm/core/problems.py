"""What a back end is asked to compute: a validated call, described without its tensors' contents.

A back end turns a problem into a *runner*, a function of the tensors, which `ops` caches. The named tuples of inputs
and outputs are generic: a problem holds them with TensorMeta fields, and its runner takes them with tensors. A field is
None where the call has no such tensor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .formats import Format
from .norm import Norm
from .qtensor import QTensor
from .tensor_meta import TensorMeta


class NormTransform(NamedTuple):
    """The input transform ((x + residual) * rstd) * (weight_offset + weight)."""

    norm: Norm
    eps: float = 0.0
    weight_offset: float = 0.0
    # Apply the weight to `values` alone, and not to the quantised outputs: a layer will fold it into its own weight.
    fold_norm_weight: bool = False
    # Round to x's dtype before quantising.
    round_first: bool = False


class GatedTransform(NamedTuple):
    """The input transform activation(x) * up."""

    activation: str  # a key of ACTIVATIONS
    # Round the activation to x's dtype, and then the product, as eager PyTorch does.
    round_first: bool = False


class QuantizeInputs[T](NamedTuple):
    x: T
    weight: T | None = None  # multiplies the columns: the norm's weight or, with no transform, one to fold into x
    residual: T | None = None
    tensor_scale: T | float | None = None  # the caller's. In a problem, any float stands for a number.
    row_scale: T | None = None  # valid float32 scales for `outputs.row_scale`, which processes have agreed on
    rstd: T | None = None  # from an earlier call, for a column-wise output alone. It replaces the norm's reduction.
    up: T | None = None  # multiplies activation(x)
    # Matrices whose rows follow those of the matrix x: the input is torch.cat([x, x2, x3]).
    x2: T | None = None
    x3: T | None = None


class QuantizeOutputs[T](NamedTuple):
    data: T | None = None
    scale: T | None = None
    row_scale: T | None = None  # in the rebased layout, or in place of `tensor_scale`
    column_data: T | None = None
    column_scale: T | None = None
    column_row_scale: T | None = None  # in the rebased layout
    tensor_scale: T | None = None
    rstd: T | None = None
    values: T | None = None  # in x's dtype: the transformed rows or, with no transform, the dequantised ones
    residual: T | None = None  # x + residual


class QuantizeProblem(NamedTuple):
    """One pass over x: load, apply `transform`, encode in `format` and store in `layout`.

    The rebased layout takes a matrix with no residual and no square blocks. With a transform, it gives the row-wise
    output or, from `inputs.rstd`, the column-wise one. Only the Triton back end writes it.

    A problem has at most one of `transform`, `gating` and stacked rows (`inputs.x2`).
    """

    device: torch.device
    transform: NormTransform | None
    format: Format | None
    layout: str
    sm_margin: int
    inputs: QuantizeInputs[TensorMeta]
    outputs: QuantizeOutputs[TensorMeta]
    gating: GatedTransform | None = None

    @property
    def stacked(self) -> list[TensorMeta]:
        """The matrices whose rows follow x's."""
        return [meta for meta in (self.inputs.x2, self.inputs.x3) if meta]

    @property
    def rows(self) -> int:
        return self.inputs.x.rows + sum(meta.rows for meta in self.stacked)

    @property
    def width(self) -> int:
        return self.inputs.x.shape[-1]


type QuantizeRunner = Callable[[QuantizeInputs[torch.Tensor], QuantizeOutputs[torch.Tensor]], None]


class GatedOperands[T](NamedTuple):
    """The operands of the backward GEMMs around h = activation(gate) * up. A field is None where it is omitted."""

    grad_rowwise: T | None  # [d_gate | d_up]
    grad_columnwise: T | None
    activation_columnwise: T | None  # h


class OperandSpec(NamedTuple):
    """A matrix to quantise along its rows. A column-wise operand has the shape of the transpose."""

    format: Format
    layout: str
    shape: torch.Size


class GatedGradientProblem(NamedTuple):
    """The backward pass of h = activation(gate) * up, where `gate_up` is [gate | up] and `grad` is h's gradient."""

    device: torch.device
    activation: str
    gate_up: TensorMeta
    grad: TensorMeta
    operands: GatedOperands[OperandSpec]


# Takes gate_up, grad and the operands to fill.
type GatedGradientRunner = Callable[[torch.Tensor, torch.Tensor, GatedOperands[QTensor]], None]


class DequantizeProblem(NamedTuple):
    device: torch.device
    format: Format
    layout: str  # compact or swizzled
    out: TensorMeta


# Takes data, scale, tensor_scale and out.
type DequantizeRunner = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor], None]


class NormBackwardInputs[T](NamedTuple):
    grad: T
    x: T
    weight: T | None
    rstd: T  # contiguous


class NormBackwardOutputs[T](NamedTuple):
    x_grad: T | None
    weight_grad: T | None


class NormBackwardProblem(NamedTuple):
    device: torch.device
    weight_offset: float
    inputs: NormBackwardInputs[TensorMeta]
    outputs: NormBackwardOutputs[TensorMeta]


type NormBackwardRunner = Callable[[NormBackwardInputs[torch.Tensor], NormBackwardOutputs[torch.Tensor]], None]

# A matrix that is blocked along the summed dimension, or an unquantised one
type GemmOperand = QTensor | torch.Tensor


class OperandMeta(NamedTuple):
    format: Format | None  # None for an unquantised operand
    layout: str = "compact"
    has_row_scale: bool = False  # as in the rebased layout, or in place of a tensor scale (operand `a` only)
    dtype: torch.dtype = torch.uint8  # of an unquantised operand


class GemmProblem(NamedTuple):
    """a @ b.T * output_scale + bias, where a is (m, k), b is (n, k), and the last two have n values."""

    device: torch.device
    a: OperandMeta
    b: OperandMeta
    m: int
    n: int
    k: int
    out_dtype: torch.dtype
    has_output_scale: bool = False  # it is float32
    bias_dtype: torch.dtype | None = None
    exact: bool = False
    is_b_stored: bool = False  # b was quantised in advance, so for a small m, reading it is the whole cost


# Takes a, b, output_scale and bias, and returns a new tensor.
type GemmRunner = Callable[[GemmOperand, GemmOperand, torch.Tensor | None, torch.Tensor | None], torch.Tensor]
