"""Quantises a matrix into GEMM operands, in the layouts that their GEMMs take on its device."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from ..core import rebasing
from ..core.activations import ACTIVATIONS
from ..core.formats import FORMATS, MIN_TENSOR_SCALE, Format
from ..core.planning import QuantizeOptions
from ..core.problems import GemmOperand, NormTransform, QuantizeInputs, QuantizeOutputs
from ..core.qtensor import QTensor, make_qtensor
from ..core.recipe import GemmConfig, OperandConfig
from ..gemm.table import select_layout
from ..kernels.backend import requested_backend
from ..ops.quantize import launch_quantize
from ..reference import scales
from .sharding import LayerMesh


class Operands(NamedTuple):
    """A field is None where it was not requested."""

    rowwise: GemmOperand | None = None
    columnwise: GemmOperand | None = None
    rstd: torch.Tensor | None = None
    values: torch.Tensor | None = None  # normalised, with the norm weight applied


class Gating(NamedTuple):
    """Replaces x with activation(x) * up. The activation and the product are rounded to x's dtype, as in PyTorch."""

    up: torch.Tensor
    activation: str  # a key of ACTIVATIONS


def get_layout(device: torch.device, config: GemmConfig) -> str:
    return select_layout(requested_backend.get(), device, config)


def quantize_operands(
    x: torch.Tensor,
    config: OperandConfig,
    rowwise_layout: str | None,
    columnwise_layout: str | None = None,
    *,
    weight: torch.Tensor | None = None,
    transform: NormTransform | None = None,
    rstd: torch.Tensor | None = None,
    keep_values: bool = False,
    mesh: LayerMesh | None = None,
    depends_on: torch.Tensor | None = None,
    gating: Gating | None = None,
    stacked: tuple[torch.Tensor, ...] = (),
) -> Operands:
    """Return the operands whose layouts are given, of the matrix x after `transform`. `config.format` must be set.

    Args:
        weight: multiplies the columns. It is the norm's weight if there is a transform.
        rstd: for a column-wise operand alone under a transform, the result of the row-wise call.
        mesh: the processes that hold the rest of x. They agree on the second-level scales.
        depends_on: as in launch_quantize.
        gating: a gated activation to apply to x. It excludes `weight` and `transform`.
        stacked: up to two matrices of x's width and dtype. The result is that for torch.cat([x, *stacked]), which is
            not made. It excludes `transform`, `gating`, and formats with a tensor scale or square blocks.
    """
    format: Format = config.format  # type: ignore[assignment]
    if x.stride(1) != 1:
        x = x.contiguous()  # as for the gradient of a sum: one more pass is faster than reading element by element
    shape, up, activation, x2, x3 = x.shape, None, None, None, None
    if gating is not None and mesh and format.has_tensor_scale:
        x = ACTIVATIONS[gating.activation](x) * gating.up  # the processes must agree on its amax first
    elif gating is not None:
        up, activation = gating
    if stacked:
        if len(stacked) > 2:
            raise ValueError(f"stacked must hold at most 2 matrices; got {len(stacked)}")
        x2, x3 = stacked if len(stacked) == 2 else (*stacked, None)
        shape = torch.Size((x.shape[0] + sum([matrix.shape[0] for matrix in stacked]), x.shape[1]))
    if transform and transform.fold_norm_weight and not keep_values:
        weight, transform = None, NormTransform(transform.norm, transform.eps)
    # Under a norm, the tensor scale comes from the norm's bound, and so depends on no other row either.
    has_row_scale = config.has_row_scale and transform is None
    tensor_scale = row_scale = None
    if mesh and has_row_scale:
        row_scale = _agree_on_row_scale(x, format, mesh)
    elif mesh and format.has_tensor_scale and transform is None:
        tensor_scale = _agree_on_tensor_scale(x, weight, format, mesh)

    # One launch writes both operands if they have one layout and neither needs a result of the other.
    is_dependent = has_row_scale or (rowwise_layout == "rebased" and transform is not None)
    is_fused = rowwise_layout == columnwise_layout and not is_dependent
    rowwise = columnwise = values = None
    if rowwise_layout:
        options = _build_options(
            format, rowwise_layout, transform, True, is_fused, keep_values, has_row_scale, activation
        )
        inputs = QuantizeInputs(x, weight, None, tensor_scale, row_scale, None, up, x2, x3)
        outputs = launch_quantize(options, inputs, None, depends_on)
        rowwise, columnwise = wrap_outputs(outputs, format, shape, options.layout)
        rstd, values, row_scale = outputs.rstd, outputs.values, outputs.row_scale
    if columnwise_layout and not is_fused:
        if has_row_scale and row_scale is not None:
            # The largest row scale is the tensor scale, so this operand needs no amax pass over x.
            tensor_scale = row_scale.amax() if x.shape[0] else row_scale.new_full((), MIN_TENSOR_SCALE)
            tensor_scale = mesh.reduce_tensor_max(tensor_scale) if mesh else tensor_scale
        if transform and transform.fold_norm_weight:
            weight, transform = None, NormTransform(transform.norm, transform.eps)
        options = _build_options(format, columnwise_layout, transform, False, True, False, False, activation)
        inputs = QuantizeInputs(
            x, weight, None, tensor_scale, None, rstd if options.layout == "rebased" else None, up, x2, x3
        )
        _, columnwise = wrap_outputs(launch_quantize(options, inputs, None, depends_on), format, shape, options.layout)
    return Operands(rowwise, columnwise, rstd, values)


def wrap_outputs(
    outputs: QuantizeOutputs[torch.Tensor], format: str | Format, shape: torch.Size, layout: str
) -> tuple[QTensor | None, QTensor | None]:
    """Return the row-wise and the column-wise QTensor of the pipeline's outputs for an input of `shape`."""
    data, scale, row_scale, column_data, column_scale, column_row_scale, tensor_scale, _, _, _ = outputs
    format = FORMATS[format] if isinstance(format, str) else format
    if layout == "rebased":
        format = rebasing.get_storage_format(format)
    rowwise = columnwise = None
    if data is not None and scale is not None:
        rowwise = make_qtensor(data, scale, format, shape, layout, tensor_scale, row_scale)
    if column_data is not None and column_scale is not None:
        transposed = torch.Size((shape[-1], math.prod(shape[:-1])))
        columnwise = make_qtensor(column_data, column_scale, format, transposed, layout, tensor_scale, column_row_scale)
    return rowwise, columnwise


@lru_cache(maxsize=1024)
def _build_options(
    format: Format,
    layout: str,
    transform: NormTransform | None,
    rowwise: bool,
    columnwise: bool,
    keep_values: bool,
    has_row_scale: bool,
    activation: str | None,
) -> QuantizeOptions:
    options = QuantizeOptions(
        None,
        format,
        "compact" if layout == "rebased" and format.square else layout,  # the GEMM rebases square blocks
        rowwise=rowwise,
        columnwise=columnwise,
        keep_values=keep_values,
        has_row_scale=has_row_scale,
        is_layout_public=False,
        round_first=activation is not None,
        activation=activation,
    )
    return options._replace(**transform._asdict()) if transform else options


def _agree_on_row_scale(x: torch.Tensor, format: Format, mesh: LayerMesh) -> torch.Tensor | None:
    if not mesh.feature_dims:
        return None
    row_amax = scales.compute_row_amax(x) if x.shape[1] else x.new_zeros(x.shape[0], dtype=torch.float32)
    return scales.compute_row_scale(mesh.reduce_row_max(row_amax), format)


def _agree_on_tensor_scale(
    x: torch.Tensor, weight: torch.Tensor | None, format: Format, mesh: LayerMesh
) -> torch.Tensor:
    if x.numel():
        amax = scales.compute_finite_amax(x if weight is None else x * weight)
    else:
        amax = x.new_zeros((), dtype=torch.float32)
    return scales.compute_tensor_scale(mesh.reduce_tensor_max(amax), format)
