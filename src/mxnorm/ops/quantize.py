"""The quantisation pipeline's entry point, and its ops: mxnorm::quantize, and mxnorm::quantize_ for `residual_out`.

An eager call is validated and planned once for each combination of shapes and options, so that a repeated call costs a
dictionary lookup, the allocations and the launch.
"""

from functools import lru_cache, partial

import torch

from ..core.formats import Format
from ..core.layouts import PUBLIC_LAYOUTS, SCALE_DTYPES, get_data_dtype
from ..core.norm import Norm
from ..core.planning import QuantizeOptions, build_quantize_problem, check_options
from ..core.problems import QuantizeInputs, QuantizeOutputs, QuantizeProblem
from ..core.tensor_meta import allocate, allocate_untraced
from ..core.validation import TensorKey, check_tensor_scale, get_tensor_key
from ..kernels.backend import requested_backend, select_quantize_runner
from . import aliasing
from .library import needs_dispatcher, register_op

type _Tensor = torch.Tensor | None
type _Outputs = QuantizeOutputs[torch.Tensor]
# The arguments of build_quantize_problem that follow `options`
type _CallKey = tuple[
    TensorKey,
    TensorKey | None,
    TensorKey | None,
    TensorKey | None,
    torch.dtype | type[float] | None,
    bool,
    bool,
    TensorKey | None,
    tuple[TensorKey, ...],
]

# The boolean options, which an op takes as one string of the names that are set
_FLAGS = ("round_first", "fold_norm_weight", "rowwise", "columnwise", "keep_values", "keep_rstd", "has_row_scale")


def launch_quantize(
    options: QuantizeOptions,
    inputs: QuantizeInputs[torch.Tensor],
    residual_out: _Tensor = None,
    depends_on: _Tensor = None,
    is_inside_op: bool = False,
) -> _Outputs:
    """Run the pipeline. No gradient flows.

    Args:
        residual_out: where to write x + residual.
        depends_on: a tensor that is not read. It keeps torch.compile from moving the call before its producer.
    """
    if not is_inside_op:
        if getattr(residual_out, "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError("residual_out requires grad, and writing to it here would break its gradient")
        if needs_dispatcher(*inputs, residual_out):
            return _call_op(options, inputs, residual_out, depends_on)
    key = _get_call_key(inputs, residual_out)
    if inputs.tensor_scale is not None:
        inputs = inputs._replace(tensor_scale=check_tensor_scale(inputs.tensor_scale, inputs.x.device))
        key = _get_call_key(inputs, residual_out)
    try:
        plan = _get_plan(requested_backend.get(), options, key)  # type: ignore[arg-type]
    except TypeError:
        check_options(options)  # names an option that cannot be hashed
        raise
    tensors = allocate_untraced(plan.new_outputs, plan.device)
    if residual_out is not None:
        inputs = plan.copy_overwritten_inputs(inputs, residual_out)
        tensors[_RESIDUAL_INDEX] = residual_out
        torch.autograd.graph.increment_version(residual_out)
    outputs = QuantizeOutputs._make(tensors)
    plan.run(inputs, outputs)
    return outputs


_RESIDUAL_INDEX = QuantizeOutputs._fields.index("residual")


class _Plan:
    def __init__(self, backend_name: str | None, options: QuantizeOptions, key: _CallKey) -> None:
        problem = build_quantize_problem(options, *key)
        self.device, self.new_outputs = problem.device, _get_new_outputs(problem, key)
        self.run = select_quantize_runner(backend_name, problem)
        if self.new_outputs.residual is None and problem.outputs.residual is not None:
            aliasing.check_writable("residual_out", problem.outputs.residual)
            metas = problem.inputs.x, problem.inputs.weight, problem.inputs.residual, problem.outputs.residual
            self._extents = [aliasing.get_byte_extent(meta) if meta else 0 for meta in metas]

    def copy_overwritten_inputs(
        self, inputs: QuantizeInputs[torch.Tensor], out: torch.Tensor
    ) -> QuantizeInputs[torch.Tensor]:
        x_extent, weight_extent, residual_extent, out_extent = self._extents
        x, weight, residual = (
            aliasing.copy_if_overwritten(inputs.x, x_extent, out, out_extent),
            inputs.weight,
            inputs.residual,
        )
        if weight is not None:
            weight = aliasing.copy_if_overwritten(weight, weight_extent, out, out_extent)
        if residual is not None and residual is not out:
            residual = aliasing.copy_if_overwritten(residual, residual_extent, out, out_extent)
        if x is inputs.x and weight is inputs.weight and residual is inputs.residual:
            return inputs
        return inputs._replace(x=x, weight=weight, residual=residual)


_get_plan = lru_cache(maxsize=4096)(_Plan)


def _get_new_outputs(problem: QuantizeProblem, key: _CallKey) -> QuantizeOutputs:
    _x, _weight, _residual, residual_out, *_ = key
    return problem.outputs if residual_out is None else problem.outputs._replace(residual=None)


def _get_call_key(inputs: QuantizeInputs[torch.Tensor], residual_out: _Tensor) -> _CallKey:
    x, weight, residual, tensor_scale, row_scale, rstd, up, x2, x3 = inputs
    residual_key = None if residual is None else get_tensor_key("residual", residual)
    if residual_out is None:
        out_key = None
    else:
        out_key = residual_key if residual_out is residual else get_tensor_key("residual_out", residual_out)
    return (
        get_tensor_key("x" if up is None else "gate", x),
        None if weight is None else get_tensor_key("weight", weight),
        residual_key,
        out_key,
        None if tensor_scale is None else getattr(tensor_scale, "dtype", float),
        row_scale is not None,
        rstd is not None,
        None if up is None else get_tensor_key("up", up),
        () if x2 is None else tuple([get_tensor_key("stacked", each) for each in (x2, x3) if each is not None]),
    )


def _call_op(
    options: QuantizeOptions, inputs: QuantizeInputs[torch.Tensor], residual_out: _Tensor, depends_on: _Tensor
) -> _Outputs:
    norm, format = check_options(options)
    _get_call_key(inputs, residual_out)  # checks the types
    if inputs.residual is None and residual_out is not None:
        raise ValueError("residual_out receives x + residual, and no residual was given")
    x, weight, residual, tensor_scale, row_scale, rstd, up, x2, x3 = inputs
    is_scale_tensor = isinstance(tensor_scale, torch.Tensor)
    arguments: tuple[object, ...] = (
        x.detach(),
        None if weight is None else weight.detach(),
        None if residual is None or residual is residual_out else residual.detach(),
        tensor_scale.detach() if isinstance(tensor_scale, torch.Tensor) else None,
        None if is_scale_tensor else tensor_scale,
        row_scale,
        rstd,
        depends_on,
        None if norm is None else norm.code,
        None if format is None else format.code,
        options.layout,
        options.eps,
        options.weight_offset,
        options.sm_margin,
        " ".join([name for name in _FLAGS if getattr(options, name)]),
    )
    if up is not None or x2 is not None:
        arguments += (options.activation, *[None if each is None else each.detach() for each in (up, x2, x3)])
    if residual_out is None:
        outputs = QuantizeOutputs(*torch.ops.mxnorm.quantize.default(*arguments))
    else:
        outputs = QuantizeOutputs(*torch.ops.mxnorm.quantize_.default(residual_out, *arguments))
    data, scale, row_scale, column_data, column_scale, column_row_scale, tensor_scale, rstd, values, residual = outputs
    # The ops return one-byte floats as uint8: Inductor cannot lower a mutating op that returns them.
    if format is not None and options.layout in PUBLIC_LAYOUTS:
        if format.encoding.is_fp8 and not options.raw_data:
            data, column_data = _view_both(data, column_data, get_data_dtype(format))
        if format.scale != "fp32" and not options.raw_scale:
            scale, column_scale = _view_both(scale, column_scale, SCALE_DTYPES[format.scale])
    residual = residual if residual_out is None else residual_out
    return QuantizeOutputs(
        data, scale, row_scale, column_data, column_scale, column_row_scale, tensor_scale, rstd, values, residual
    )


def _view_both(rowwise: _Tensor, columnwise: _Tensor, dtype: torch.dtype) -> tuple[_Tensor, _Tensor]:
    return None if rowwise is None else rowwise.view(dtype), None if columnwise is None else columnwise.view(dtype)


@lru_cache(maxsize=1024)
def _decode_options(
    norm: str | None,
    format: str | None,
    layout: str,
    eps: float,
    weight_offset: float,
    sm_margin: int,
    flags: str,
    activation: str | None,
) -> QuantizeOptions:
    return QuantizeOptions(
        None if norm is None else Norm.from_code(norm),
        None if format is None else Format.from_code(format),
        layout,
        eps,
        weight_offset,
        raw_data=True,
        raw_scale=True,
        is_layout_public=False,
        sm_margin=sm_margin,
        activation=activation,
        **{name: name in flags.split() for name in _FLAGS},
    )


def _run_op(
    is_fake: bool,
    residual_out: _Tensor,
    x: torch.Tensor,
    weight: _Tensor,
    residual: _Tensor,
    tensor_scale: _Tensor,
    tensor_scale_value: float | None,
    row_scale: _Tensor,
    rstd: _Tensor,
    _depends_on: _Tensor,
    norm: str | None,
    format: str | None,
    layout: str,
    eps: float,
    weight_offset: float,
    sm_margin: int,
    flags: str,
    activation: str | None = None,
    up: _Tensor = None,
    x2: _Tensor = None,
    x3: _Tensor = None,
) -> tuple[_Tensor, ...]:
    """With `residual_out` and no `residual`, the update is in place."""
    options = _decode_options(norm, format, layout, eps, weight_offset, sm_margin, flags, activation)
    scale = tensor_scale_value if tensor_scale is None else tensor_scale
    inputs = QuantizeInputs(
        x, weight, residual_out if residual is None else residual, scale, row_scale, rstd, up, x2, x3
    )
    if is_fake:
        key = _get_call_key(inputs, residual_out)
        return tuple(allocate(_get_new_outputs(build_quantize_problem(options, *key), key), x.device))
    outputs = launch_quantize(options, inputs, residual_out, is_inside_op=True)
    return tuple(outputs if residual_out is None else outputs._replace(residual=None))


_SIGNATURE = (
    "Tensor x, Tensor? weight, Tensor? residual, Tensor? tensor_scale, float? tensor_scale_value, Tensor? row_scale, "
    "Tensor? rstd, Tensor? depends_on, str? norm, str? format, str layout, float eps, float weight_offset, "
    "int sm_margin, str flags, str? activation=None, Tensor? up=None, Tensor? x2=None, Tensor? x3=None) "
    f"-> ({', '.join(['Tensor'] * len(QuantizeOutputs._fields))})"
)
register_op(f"quantize({_SIGNATURE}", partial(_run_op, False, None), partial(_run_op, True, None))
register_op(f"quantize_(Tensor(a!) residual_out, {_SIGNATURE}", partial(_run_op, False), partial(_run_op, True))
