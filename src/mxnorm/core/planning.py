"""Validates a call of the quantisation pipeline and derives its outputs. Nothing here reads a tensor's contents."""

from typing import NamedTuple

import torch

from ..utils.arguments import check_choice, check_flag, check_number
from . import rebasing
from .activations import ACTIVATIONS
from .formats import Format
from .layouts import PUBLIC_LAYOUTS, TE_LAYOUTS, check_public_layout, get_quantized_meta
from .norm import Norm
from .problems import (
    GatedGradientProblem,
    GatedOperands,
    GatedTransform,
    NormTransform,
    OperandSpec,
    QuantizeInputs,
    QuantizeOutputs,
    QuantizeProblem,
)
from .tensor_meta import TensorMeta, make_contiguous_meta
from .validation import INPUT_DTYPES, TensorInfo, TensorKey, check_dtype, check_tensor_key


class QuantizeOptions(NamedTuple):
    """A call's options as the user gave them. They are validated once for each distinct value."""

    norm: str | Norm | None
    format: str | Format | None
    layout: str = "compact"
    eps: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False
    fold_norm_weight: bool = False
    rowwise: bool = True
    columnwise: bool = False
    keep_values: bool = False  # return the normalised rows too or, with no norm, only the dequantised values
    keep_rstd: bool = True
    has_row_scale: bool = False  # one second-level scale for each row, in place of the tensor scale
    raw_data: bool = False  # return FP8 codes as uint8
    raw_scale: bool = False  # return one-byte scales as uint8
    is_layout_public: bool = True  # refuse the layouts that only this package requests
    sm_margin: int = 0
    activation: str | None = None  # applied to x, which `up` then multiplies


class GatedGradientOptions(NamedTuple):
    activation: str
    grad_format: Format
    input_format: Format
    dgrad_layout: str | None
    wgrad_layout: str | None


# What the width of a gated activation must be a multiple of, for its backward pass to be fused
GATED_WIDTH_MULTIPLE = 128


def check_options(options: QuantizeOptions) -> tuple[Norm | None, Format | None]:
    norm = None if options.norm is None else Norm.get(options.norm)
    format = None if options.format is None else Format.get(options.format)
    if format is not None and options.is_layout_public:
        check_public_layout(options.layout, format)
    if options.activation is not None:
        check_choice("activation", options.activation, ACTIVATIONS)
    check_number("eps", options.eps, minimum=0.0)
    check_number("weight_offset", options.weight_offset)
    check_flag("round_first", options.round_first)
    check_flag("keep_normed", options.keep_values)
    check_flag("rowwise", options.rowwise)
    check_flag("columnwise", options.columnwise)
    if not options.rowwise and not options.columnwise:
        raise ValueError("rowwise and columnwise are both False, which leaves nothing to quantise")
    if isinstance(options.sm_margin, bool) or not isinstance(options.sm_margin, int) or options.sm_margin < 0:
        raise ValueError(f"sm_margin must be a whole number, 0 or more; got {options.sm_margin!r}")
    return norm, format


def require_format(format: str | Format) -> str | Format:
    """In QuantizeOptions, None means no quantisation. The public functions refuse it."""
    return Format.get(format) if format is None else format


def build_quantize_problem(
    options: QuantizeOptions,
    x: TensorKey,
    weight: TensorKey | None = None,
    residual: TensorKey | None = None,
    residual_out: TensorKey | None = None,
    tensor_scale_type: torch.dtype | type[float] | None = None,
    is_row_scale_given: bool = False,
    is_rstd_given: bool = False,
    up: TensorKey | None = None,
    stacked: tuple[TensorKey, ...] = (),
) -> QuantizeProblem:
    norm, format = check_options(options)
    shape, strides, dtype, device = x
    _check_input("x" if up is None else "gate", TensorInfo(*x), norm, options.sm_margin)
    if (up is None) != (options.activation is None):
        raise ValueError("up and activation must be given together")
    if up is not None and (norm is not None or weight is not None or stacked or options.keep_values):
        raise ValueError("gating cannot be combined with a norm, a weight, stacked rows or keep_values")
    if stacked and (norm is not None or options.keep_values):
        raise ValueError("stacked cannot be combined with a norm or keep_values")
    if weight is None and options.weight_offset != 0:
        raise ValueError("weight_offset is added to weight, and no weight was given")
    if residual is None and residual_out is not None:
        raise ValueError("residual_out receives x + residual, and no residual was given")
    has_tensor_scale = format is not None and format.has_tensor_scale and not options.has_row_scale
    if tensor_scale_type is not None and not has_tensor_scale:
        raise ValueError("tensor_scale applies only to formats with e4m3 scales, such as 'nvfp4'")
    is_rowwise_cast = norm is None and weight is None and not options.columnwise and not options.keep_values
    if options.has_row_scale and not (is_rowwise_cast and format is not None and format.supports_row_scale):
        raise ValueError("row_scale applies only to a row-wise copy with e4m3 scales, with no norm or weight")

    x_meta = TensorMeta(tuple(shape), strides, dtype)
    row_vector = make_contiguous_meta((x_meta.rows,), torch.float32)
    inputs: QuantizeInputs[TensorMeta] = QuantizeInputs(
        x_meta,
        weight=weight and _check_meta("weight", weight, shape[-1:], device),
        residual=residual and _check_meta("residual", residual, shape, device),
        tensor_scale=_describe_tensor_scale(tensor_scale_type),
        row_scale=row_vector if is_row_scale_given else None,
        rstd=row_vector if is_rstd_given else None,
    )
    if up is not None:
        inputs = inputs._replace(up=_check_up(TensorInfo(*up), TensorInfo(*x)))
    if stacked:
        _check_format("stacked", format)
        x2, x3 = _check_stacked([TensorInfo(*key) for key in stacked], TensorInfo(*x))
        inputs = inputs._replace(x2=x2, x3=x3)
        shape = (shape[0] + x2.rows + (x3.rows if x3 else 0), shape[1])
    rstd = row_vector if options.layout in TE_LAYOUTS else make_contiguous_meta(shape[:-1], torch.float32)
    outputs = QuantizeOutputs(
        row_scale=row_vector if options.has_row_scale else None,
        tensor_scale=TensorMeta((), (), torch.float32) if has_tensor_scale else None,
        rstd=rstd if norm is not None and options.keep_rstd and not is_rstd_given else None,
        values=x_meta.to_contiguous() if options.keep_values else None,
        residual=inputs.residual and inputs.residual.to_contiguous(),
    )
    if inputs.residual is not None and residual_out is not None:
        meta = _check_meta("residual_out", residual_out, shape, device, (inputs.residual.dtype,))
        outputs = outputs._replace(residual=meta)
    if format is not None and (norm is not None or not options.keep_values):
        outputs = _add_quantized_outputs(outputs, shape, format, options)
    eps, weight_offset = float(options.eps), float(options.weight_offset)
    transform = NormTransform(norm, eps, weight_offset, options.fold_norm_weight, options.round_first) if norm else None
    gating = GatedTransform(options.activation, options.round_first) if options.activation else None
    return QuantizeProblem(device, transform, format, options.layout, options.sm_margin, inputs, outputs, gating)


def build_gated_gradient_problem(
    options: GatedGradientOptions, gate_up_key: TensorKey, grad_key: TensorKey
) -> GatedGradientProblem:
    gate_up, grad = TensorInfo(*gate_up_key), TensorInfo(*grad_key)
    check_choice("activation", options.activation, ACTIVATIONS)
    _check_format("grad_format", options.grad_format)
    _check_format("input_format", options.input_format)
    check_dtype("gate_up", gate_up.dtype)
    check_dtype("grad", grad.dtype)
    if len(grad.shape) != 2 or grad.shape[1] % GATED_WIDTH_MULTIPLE:
        raise ValueError(
            f"grad must be a matrix whose width is a multiple of {GATED_WIDTH_MULTIPLE}; got shape {tuple(grad.shape)}"
        )
    rows, width = grad.shape
    if tuple(gate_up.shape) != (rows, 2 * width):
        raise ValueError(f"gate_up must have shape {(rows, 2 * width)} to match grad; got {tuple(gate_up.shape)}")
    if gate_up.device != grad.device:
        raise ValueError(f"gate_up is on {gate_up.device}, but grad is on {grad.device}")
    operands = GatedOperands(
        _describe_operand("dgrad_layout", options.dgrad_layout, options.grad_format, (rows, 2 * width)),
        _describe_operand("wgrad_layout", options.wgrad_layout, options.grad_format, (2 * width, rows)),
        _describe_operand("wgrad_layout", options.wgrad_layout, options.input_format, (width, rows)),
    )
    return GatedGradientProblem(grad.device, options.activation, _get_meta(gate_up), _get_meta(grad), operands)


def _describe_operand(name: str, layout: str | None, format: Format, shape: tuple[int, int]) -> OperandSpec | None:
    """`name` is the argument that gave `layout`."""
    if layout is None:
        return None
    check_choice(name, layout, (*PUBLIC_LAYOUTS, "rebased"))
    if layout != "rebased":
        check_public_layout(layout, format)
    elif not rebasing.supports_rebasing(format):
        raise ValueError(f"{name}='rebased' needs e8m0 scales and an element other than int8; got {format}")
    return OperandSpec(format, layout, torch.Size(shape))


def _check_format(name: str, format: Format | None) -> None:
    if not isinstance(format, Format) or format.has_tensor_scale or format.square:
        raise ValueError(f"{name} needs a Format with no tensor scale and no square blocks; got {format!r}")


def _get_meta(tensor: TensorInfo) -> TensorMeta:
    return TensorMeta(tuple(tensor.shape), tensor.strides, tensor.dtype)


def _check_up(up: TensorInfo, gate: TensorInfo) -> TensorMeta:
    if up.dtype != gate.dtype:
        raise TypeError(f"up must have gate's dtype, {gate.dtype}; got {up.dtype}")
    if tuple(up.shape) != tuple(gate.shape):
        raise ValueError(f"up must have gate's shape, {tuple(gate.shape)}; got {tuple(up.shape)}")
    if up.device != gate.device:
        raise ValueError(f"up is on {up.device}, but gate is on {gate.device}")
    return _get_meta(up)


def _check_stacked(stacked: list[TensorInfo], x: TensorInfo) -> tuple[TensorMeta, TensorMeta | None]:
    """Return the metas of x2 and x3."""
    if len(x.shape) != 2:
        raise ValueError(f"x must be a matrix if stacked is given; got shape {tuple(x.shape)}")
    for matrix in stacked:
        if matrix.dtype != x.dtype:
            raise TypeError(f"stacked must have x's dtype, {x.dtype}; got {matrix.dtype}")
        if len(matrix.shape) != 2 or matrix.shape[1] != x.shape[1]:
            raise ValueError(f"stacked must hold matrices of x's width, {x.shape[1]}; got shape {tuple(matrix.shape)}")
        if matrix.device != x.device:
            raise ValueError(f"stacked is on {matrix.device}, but x is on {x.device}")
    x2, *others = stacked
    return _get_meta(x2), _get_meta(*others) if others else None


def _describe_tensor_scale(scale_type: torch.dtype | type[float] | None) -> TensorMeta | float | None:
    if scale_type is None:
        return None
    return TensorMeta((), (), scale_type) if isinstance(scale_type, torch.dtype) else 1.0


def _check_input(name: str, x: TensorInfo, norm: Norm | None, sm_margin: int) -> None:
    check_dtype(name, x.dtype)
    if not x.shape:
        raise ValueError(f"{name} must have at least one dimension; got a scalar")
    if norm is not None:
        norm.check_width("x's last dimension", x.shape[-1])
    if sm_margin and x.device.type == "cuda":
        count = torch.cuda.get_device_properties(x.device).multi_processor_count
        if sm_margin >= count:
            raise ValueError(f"sm_margin must be under the GPU's {count} multiprocessors; got {sm_margin}")


def _check_meta(
    name: str,
    key: TensorKey,
    shape: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = INPUT_DTYPES,
) -> TensorMeta:
    check_tensor_key(name, key, shape, device, dtypes)
    return _get_meta(TensorInfo(*key))


def _add_quantized_outputs(
    outputs: QuantizeOutputs[TensorMeta], shape: tuple[int, ...], format: Format, options: QuantizeOptions
) -> QuantizeOutputs[TensorMeta]:
    def get_metas(is_columnwise: bool) -> tuple[TensorMeta, TensorMeta, TensorMeta | None]:
        data, scale, row_scale = get_quantized_meta(shape, format, options.layout, is_columnwise)
        if options.raw_data and format.encoding.is_fp8:
            data = data._replace(dtype=torch.uint8)
        if options.raw_scale and format.scale != "fp32":
            scale = scale._replace(dtype=torch.uint8)
        return data, scale, row_scale

    if options.rowwise:
        data, scale, row_scale = get_metas(is_columnwise=False)
        outputs = outputs._replace(data=data, scale=scale, row_scale=row_scale or outputs.row_scale)
    if options.columnwise:
        data, scale, row_scale = get_metas(is_columnwise=True)
        outputs = outputs._replace(column_data=data, column_scale=scale, column_row_scale=row_scale)
    return outputs
