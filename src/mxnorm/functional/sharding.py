"""Runs norms and layers on DTensors. Each process computes on its shard, and the placements say how results combine."""

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from ..core.tensor_meta import make_contiguous_meta

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))


class LayerMesh(NamedTuple):
    """The processes that run one linear layer."""

    device_mesh: "DeviceMesh"
    feature_dims: tuple[int, ...]  # the mesh dimensions that shard the input features

    def reduce_tensor_max(self, value: torch.Tensor) -> torch.Tensor:
        """Return the maximum of `value` over all processes."""
        return self._reduce_max(value, range(self.device_mesh.ndim))

    def reduce_row_max(self, row_values: torch.Tensor) -> torch.Tensor:
        """Return each row's maximum over the processes that hold parts of the same input rows."""
        return self._reduce_max(row_values, self.feature_dims)

    def _reduce_max(self, values: torch.Tensor, mesh_dims: Container[int]) -> torch.Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate

        placements = [Partial("max") if dim in mesh_dims else Replicate() for dim in range(self.device_mesh.ndim)]
        return DTensor.from_local(values, self.device_mesh, placements, run_check=False).full_tensor()


class LayerTensors(NamedTuple):
    x: torch.Tensor
    norm_weight: torch.Tensor | None
    weight: torch.Tensor
    bias: torch.Tensor | None


class _Placements(NamedTuple):
    """Along one mesh dimension."""

    value: "Placement"
    grad: "Placement"


class _LayerPlacements(NamedTuple):
    x: _Placements
    norm_weight: _Placements
    weight: _Placements
    bias: _Placements
    output: "Placement"


def has_dtensor(*tensors: object) -> bool:
    """Return whether any argument is a DTensor, without importing that class."""
    for tensor in tensors:  # noqa: SIM110 - faster than a generator
        if type(tensor) not in _PLAIN_TYPES and hasattr(tensor, "device_mesh"):
            return True
    return False


def to_local[T](tensor: T) -> T | torch.Tensor:
    return cast("DTensor", tensor).to_local() if has_dtensor(tensor) else tensor


def from_local(
    local: torch.Tensor, mesh: "DeviceMesh", placements: Sequence["Placement"], shape: Sequence[int]
) -> "DTensor":
    """The global `shape` is explicit, as shards may differ in size."""
    from torch.distributed.tensor import DTensor

    strides = make_contiguous_meta(shape, local.dtype).strides
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)


def run_on_local_rows(
    norm: Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor], x: torch.Tensor, weight: torch.Tensor | None
) -> torch.Tensor:
    """Return norm(x, weight). x's rows may stay sharded, and everything else is gathered."""
    from torch.distributed.tensor import Partial, Replicate

    mesh = _get_common_mesh(x=x, weight=weight)
    rows = [each if _shards_rows(each, x) else Replicate() for each in cast("DTensor", x).placements]
    local_x = _redistribute_to_local(x, [_Placements(each, each) for each in rows])
    weight_placements = [_Placements(Replicate(), Replicate() if each.is_replicate() else Partial()) for each in rows]
    local_weight = None if weight is None else _redistribute_to_local(weight, weight_placements)
    return from_local(norm(local_x, local_weight), mesh, rows, x.shape)


def run_local_layer(
    layer: Callable[[LayerTensors, LayerMesh], torch.Tensor], tensors: LayerTensors, has_norm: bool
) -> torch.Tensor:
    """Run a linear layer. Along each mesh dimension, the weight's placement decides those of the other tensors."""
    x, norm_weight, weight, bias = tensors
    mesh = _get_common_mesh(**tensors._asdict())
    pairs = zip(cast("DTensor", x).placements, cast("DTensor", weight).placements, strict=True)
    plans = [_plan_placements(x_placement, placement, x, has_norm) for x_placement, placement in pairs]
    feature_dims = tuple(dim for dim, plan in enumerate(plans) if plan.output.is_partial())
    local = LayerTensors(
        _redistribute_to_local(x, [plan.x for plan in plans]),
        None if norm_weight is None else _redistribute_to_local(norm_weight, [plan.norm_weight for plan in plans]),
        _redistribute_to_local(weight, [plan.weight for plan in plans]),
        None if bias is None else _redistribute_to_local(bias, [plan.bias for plan in plans]),
    )
    if local.bias is not None and any(mesh.get_local_rank(dim) for dim in feature_dims):
        # Only the first partial sum includes the bias. The others add a zero that has the bias's gradient.
        local = local._replace(bias=local.bias - local.bias.detach())
    out = layer(local, LayerMesh(mesh, feature_dims))
    return from_local(out, mesh, [plan.output for plan in plans], (*x.shape[:-1], weight.shape[0]))


def _plan_placements(
    x_placement: "Placement", placement: "Placement", x: torch.Tensor, has_norm: bool
) -> _LayerPlacements:
    from torch.distributed.tensor import Partial, Replicate, Shard

    replicated, summed = _Placements(Replicate(), Replicate()), _Placements(Replicate(), Partial())
    features = Shard(x.ndim - 1)
    if placement.is_shard(0):
        return _LayerPlacements(
            summed, summed, _Placements(placement, placement), _Placements(Shard(0), Shard(0)), features
        )
    if placement.is_shard(1) and not has_norm:
        return _LayerPlacements(
            _Placements(features, features), replicated, _Placements(Shard(1), Shard(1)), replicated, Partial()
        )
    if _shards_rows(x_placement, x):
        return _LayerPlacements(_Placements(x_placement, x_placement), summed, summed, summed, x_placement)
    return _LayerPlacements(replicated, replicated, replicated, replicated, Replicate())


def _get_common_mesh(**tensors: torch.Tensor | None) -> "DeviceMesh":
    first = next(name for name, tensor in tensors.items() if has_dtensor(tensor))
    mesh = cast("DTensor", tensors[first]).device_mesh
    for name, tensor in tensors.items():
        if tensor is not None and getattr(tensor, "device_mesh", None) != mesh:
            raise TypeError(f"{first} is a DTensor, so {name} must be one too, on the same device mesh")
    return mesh


def _shards_rows(placement: "Placement", x: torch.Tensor) -> bool:
    return placement.is_shard() and placement.dim % x.ndim < x.ndim - 1  # type: ignore[attr-defined]


def _redistribute_to_local(tensor: torch.Tensor, placements: Sequence[_Placements]) -> torch.Tensor:
    dtensor, values = cast("DTensor", tensor), tuple(each.value for each in placements)
    if tuple(dtensor.placements) != values:
        dtensor = dtensor.redistribute(placements=values)
    return dtensor.to_local(grad_placements=[each.grad for each in placements])
