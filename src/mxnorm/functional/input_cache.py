"""Lets the linear layers that follow a separate norm share one quantisation of its output.

The norm returns an ordinary tensor with the normalised values, so hooks, adapters and autograd see nothing unusual.
The quantised operands are cached in an attribute of that tensor's storage. A layer finds them from any contiguous view
of the whole storage, until the storage is written to. Nothing is attached to a storage that the caller allocated.
"""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from .. import __version__
from ..core.norm import Norm
from ..core.problems import GemmOperand, NormTransform
from ..core.recipe import Recipe
from ..core.validation import check_dtype, check_tensor
from ..ops.library import is_recording_graph, register_op
from ..reference.norms import add_weight_offset
from ..utils.torch_internals import get_version
from ..utils.write_detection import get_write_count, track_writes
from . import sharding
from .norms import NormFunction, apply_norm
from .operands import get_layout, quantize_operands

_ATTRIBUTE = "_mxnorm_quantized_input"


class NormSource(NamedTuple):
    """What the quantised operands of a norm's output can be computed from."""

    transform: NormTransform
    x: torch.Tensor
    rstd: torch.Tensor
    weight: torch.Tensor | None  # float32, with the offset added. It is None if the layers fold it.

    def quantize_columnwise(self, recipe: Recipe, layout: str, depends_on: torch.Tensor | None = None) -> GemmOperand:
        transform, x, rstd, weight = self
        operands = quantize_operands(
            x, recipe.wgrad.b, None, layout, weight=weight, transform=transform, rstd=rstd, depends_on=depends_on
        )
        return operands.columnwise  # type: ignore[return-value]


class PendingOutput(NamedTuple):
    """A layer's output that a merged GEMM has computed before the layer is called."""

    x: weakref.ref[torch.Tensor]  # weak, as x's storage owns the cache
    parameters: tuple[torch.Tensor, ...]
    versions: tuple[int, ...]
    recipe: Recipe
    output: torch.Tensor

    def is_result_of(self, x: torch.Tensor, parameters: Sequence[object], recipe: Recipe) -> bool:
        is_same_call = self.x() is x and list(map(id, parameters)) == list(map(id, self.parameters))
        return is_same_call and self.versions == tuple(map(get_version, self.parameters)) and self.recipe == recipe


class QuantizedInputCache:
    """A norm's output as GEMM operands. The column-wise operand is made for the first layer that needs it.

    Args:
        frozen_weight: the float32 norm weight that frozen layers have folded into their own. The operands then hold the
            normalised input times norm_weight / frozen_weight, which is exactly one until the norm's weight changes.
    """

    rowwise: GemmOperand | None

    def __init__(self, recipe: Recipe, transform: NormTransform, frozen_weight: torch.Tensor | None) -> None:
        self.recipe, self.is_for_frozen_layers = recipe, frozen_weight is not None
        # The float32 vector that a layer must multiply into its weight's columns, as the operands do not include it
        self.weight_to_fold = frozen_weight
        # The module that produced the tensor. It is not set under torch.compile.
        self.norm_module: torch.nn.Module | None = None
        self._transform = transform
        self._columnwise: dict[str, GemmOperand] = {}
        # Set only if gradients are enabled
        self.source: NormSource | None = None
        # By the id of each layer's weight
        self.pending_outputs: dict[int, PendingOutput] = {}
        self._is_tracked = False

    def compute_output(
        self, x: torch.Tensor, weight: torch.Tensor | None, needs_grad: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return rstd and the normalised rows."""
        rows, transform, config = flatten_to_matrix(x), self._transform, self.recipe.fprop.a
        layout = get_layout(x.device, self.recipe.fprop)
        # A copy: FSDP may free the norm's parameter before the layers run.
        needs_copy = weight is not None and (needs_grad or transform.fold_norm_weight)
        norm_weight = (
            add_weight_offset(weight.detach(), transform.weight_offset) if weight is not None and needs_copy else None
        )
        values: torch.Tensor
        applied_weight, unfolded = None, NormTransform(transform.norm, transform.eps)
        if weight is not None and norm_weight is not None and self.weight_to_fold is not None:
            # 0 / 0 becomes one, so that a block's scale is the one that it had before freezing.
            applied_weight = norm_weight.div_(self.weight_to_fold).nan_to_num_(1.0, 1.0, 1.0)
            operands = quantize_operands(rows, config, layout, weight=applied_weight, transform=unfolded)
            values = apply_norm(rows.detach(), weight.detach(), transform.norm, transform.eps, transform.weight_offset)
        else:
            if transform.fold_norm_weight:
                self.weight_to_fold = norm_weight
            else:
                applied_weight = norm_weight
            operands = quantize_operands(rows, config, layout, weight=weight, transform=transform, keep_values=True)
            values = operands.values  # type: ignore[assignment]
        self.rowwise, rstd = operands.rowwise, cast(torch.Tensor, operands.rstd)
        if needs_grad and not x.is_inference():
            self.source = NormSource(unfolded, rows.detach(), rstd, applied_weight)
            self._source_version = get_version(rows)
        # Detached, so that it is no view: autograd forbids writing to a view that a Function returns.
        values = values.view(x.shape).detach()
        tracked = track_writes(values)
        self._is_tracked = tracked is not None
        return rstd, values if tracked is None else tracked

    def attach_to(self, y: torch.Tensor) -> None:
        if self._is_tracked and get_write_count(y) is not None:
            self._state = _get_state(y)
            setattr(y.untyped_storage(), _ATTRIBUTE, self)

    def holds_values_of(self, x: torch.Tensor) -> bool:
        """x must use the storage that this cache is attached to."""
        return x.is_contiguous() and not x.is_neg() and self._state == _get_state(x)

    @property
    def has_columnwise(self) -> bool:
        return self.source is not None and get_version(self.source.x) == self._source_version

    def get_columnwise(self, layout: str) -> GemmOperand:
        """`has_columnwise` must be true."""
        if layout not in self._columnwise and self.source is not None:
            self._columnwise[layout] = self.source.quantize_columnwise(self.recipe, layout)
        return self._columnwise[layout]


def apply_cached_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    frozen_weight: torch.Tensor | None,
    transform: NormTransform,
    recipe: Recipe,
    is_inside_op: bool = False,
) -> torch.Tensor:
    """Return the norm's output, with its quantised operands attached. `frozen_weight` holds float32 bits as int32."""
    if not is_inside_op and is_recording_graph():
        # Dynamo cannot follow storage attributes. Inside the op, this function runs on traced tensors.
        options = transform.norm.code, transform.eps, transform.weight_offset, transform.fold_norm_weight, recipe.code
        return torch.ops.mxnorm.cached_norm(x, weight, frozen_weight, *options, __version__)
    if sharding.has_dtensor(x, weight):
        return sharding.run_on_local_rows(
            lambda x, weight: apply_cached_norm(x, weight, frozen_weight, transform, recipe, True), x, weight
        )
    check_dtype("x", x.dtype)
    if weight is not None:
        check_tensor("weight", weight, x.shape[-1:], x.device)
    cache = QuantizedInputCache(recipe, transform, None if frozen_weight is None else frozen_weight.view(torch.float32))
    if torch.is_grad_enabled():
        y = NormFunction.apply(x, weight, transform.weight_offset, cache.compute_output)
    else:
        _, y = cache.compute_output(x, weight, needs_grad=False)
    cache.attach_to(y)
    return y


def find_cache(x: torch.Tensor) -> QuantizedInputCache | None:
    """Return the cache of x's current values, if a norm attached one."""
    cache = getattr(x.untyped_storage(), _ATTRIBUTE, None)
    return cache if cache is not None and cache.holds_values_of(x) else None


def find_eager_cache(x: torch.Tensor) -> QuantizedInputCache | None:
    """As `find_cache`, for the modules, which also run under Dynamo and on DTensors. It returns None there."""
    return None if torch.compiler.is_compiling() or type(x) is not torch.Tensor else find_cache(x)


def flatten_to_matrix(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _get_state(y: torch.Tensor) -> tuple[object, ...]:
    """A CUDA graph that captures the layer without the norm must read y, which its user refills between replays."""
    is_capturing = y.is_cuda and torch.cuda.is_current_stream_capturing()
    return get_write_count(y), y.dtype, y.numel(), y.shape[-1], is_capturing


def _run_op(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    frozen_weight: torch.Tensor | None,
    norm: str,
    eps: float,
    weight_offset: float,
    fold_norm_weight: bool,
    recipe: str,
    _version: str,
) -> torch.Tensor:
    transform = NormTransform(Norm.from_code(norm), eps, weight_offset, fold_norm_weight)
    return apply_cached_norm(x, weight, frozen_weight, transform, Recipe.from_code(recipe), is_inside_op=True)


register_op(
    "cached_norm(Tensor x, Tensor? weight, Tensor? frozen_weight, str norm, float eps, float weight_offset, "
    "bool fold_norm_weight, str recipe, str version) -> Tensor",
    _run_op,
)
