"""Runs a layer under Transformers' tensor parallelism, which passes local tensors and reduces the output itself."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from ..core.recipe import Recipe
from .frozen import FrozenTensors
from .linear import apply_linear
from .sharding import from_local

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class WeightShard(NamedTuple):
    """How a weight of the full `shape`, (out_features, in_features), is split over a one-dimensional mesh."""

    mesh: "DeviceMesh"
    dim: int
    shape: tuple[int, int]


def run_on_shard(
    shard: WeightShard,
    x: torch.Tensor,
    weight: torch.Tensor | FrozenTensors,
    bias: torch.Tensor | None,
    recipe: Recipe | None,
) -> torch.Tensor:
    """Return this process's output features if `shard.dim` is 0, and its partial sum if it is 1."""
    if not _needs_collective(shard, isinstance(weight, FrozenTensors), recipe):
        return apply_linear(x, weight.to_local() if isinstance(weight, FrozenTensors) else weight, bias, recipe)
    from torch.distributed.tensor import Replicate, Shard

    out_features, in_features = shard.shape
    x = from_local(x, shard.mesh, [Shard(x.ndim - 1) if shard.dim else Replicate()], (*x.shape[:-1], in_features))
    if not isinstance(weight, FrozenTensors):
        weight = from_local(weight, shard.mesh, [Shard(shard.dim)], shard.shape)
    if bias is not None:
        bias = from_local(bias, shard.mesh, [Replicate() if shard.dim else Shard(0)], (out_features,))
    output = apply_linear(x, weight, bias, recipe)
    return output.to_local(grad_placements=[Replicate()] if shard.dim else None)  # type: ignore[attr-defined]


def _needs_collective(shard: WeightShard, is_frozen: bool, recipe: Recipe | None) -> bool:
    """Return whether a second-level scale depends on other processes' values."""
    if recipe is None:
        return False
    if shard.dim == 1 and recipe.input is not None and recipe.input.has_tensor_scale:
        return True
    # With gradients, Transformers passes local weights only to packed layers. It sums x's gradient for them, and a
    # replicated DTensor would sum it again.
    is_inference = not torch.is_grad_enabled()
    return is_inference and not is_frozen and recipe.weight is not None and recipe.weight.has_tensor_scale
