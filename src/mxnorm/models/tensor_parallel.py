"""Prepares our layers for Transformers' tensor parallelism."""

from typing import TYPE_CHECKING, Any

from ..core import rebasing
from ..functional.local_shard import WeightShard
from ..nn.linear import QuantizedLinear
from .names import get_pattern

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_MESH_NAME = "tp"


def record_shard(layer: Any) -> None:
    """Record how a DTensor weight is split, as Transformers replaces it with the local tensor during a call."""
    mesh = getattr(layer.weight, "device_mesh", None)
    # Transformers wraps `forward`. PyTorch's own styles use hooks, and pass DTensors.
    if mesh is None or "forward" not in vars(layer) or layer.is_weight_transposed:
        return
    names = mesh.mesh_dim_names or ()
    if mesh.ndim == 1 or _MESH_NAME in names:
        index = names.index(_MESH_NAME) if mesh.ndim > 1 else 0
        if (dim := getattr(layer.weight.placements[index], "dim", None)) is not None:
            layer.shard = WeightShard(_get_tp_mesh(mesh), dim % 2, tuple(layer.weight.shape))


def shard_frozen_layer(name: str, layer: QuantizedLinear, plan: dict[str, str], mesh: "DeviceMesh") -> None:
    """Keep this process's part of a frozen weight. Transformers splits only parameters, and it has none."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    keys = (key + suffix for key in (name, get_pattern(name)) for suffix in ("", ".weight"))
    style = next((plan[key] for key in keys if key in plan), "")
    if "colwise" not in style and "rowwise" not in style:
        return
    weight, mesh, dim = layer.weight, _get_tp_mesh(mesh), int("rowwise" in style)
    multiple = 1 if dim == 0 else rebasing.PADDING if weight.is_rebased else weight.format.block
    if "packed" in style or weight.matrix_shape[dim] % (multiple * mesh.size()):
        raise ValueError(
            f"{name} is frozen, and cannot be split in style {style!r} over tp_size={mesh.size()}: each process needs "
            f"a contiguous part of its {weight.matrix_shape[dim]} features that is a multiple of {multiple}"
        )
    whole = Replicate()
    placements = {
        "codes": Shard(dim),
        "scale": Shard(1 - dim if weight.format.scale == "fp32" else dim),
        "base": whole if dim else Shard(0),
        "norm_weight": Shard(0) if dim else whole,
    }
    for key, buffer in list(weight.named_buffers()):
        if key in placements:
            # The copy lets the whole tensor be freed.
            setattr(weight, key, distribute_tensor(buffer, mesh, [placements[key]], src_data_rank=None).clone())
    layer.shard = WeightShard(mesh, dim, tuple(weight.matrix_shape))
    # Transformers then passes local tensors with gradients enabled too.
    vars(layer)["_hf_quantized_needs_local_tp"] = True


def _get_tp_mesh(mesh: "DeviceMesh") -> "DeviceMesh":
    return mesh if mesh.ndim == 1 else mesh[_MESH_NAME]
