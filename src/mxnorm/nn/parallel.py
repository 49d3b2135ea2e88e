"""Tensor parallelism for NormLinear. Linear and the norms take PyTorch's own styles."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel

from .linear import NormLinear


class NormLinearParallel(ColwiseParallel):
    """ColwiseParallel, with its arguments, for a NormLinear: norm_weight is replicated and the rest sharded."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if not isinstance(module, NormLinear) or module.is_frozen:
            raise TypeError(f"NormLinearParallel takes a NormLinear that is not frozen; got {type(module).__name__}")

        def shard_parameters(_: str, layer: torch.nn.Module, mesh: DeviceMesh) -> None:
            for name, parameter in list(layer.named_parameters()):
                placement = Replicate() if name == "norm_weight" else Shard(0)
                sharded = distribute_tensor(parameter, mesh, [placement], src_data_rank=self.src_data_rank)
                layer.register_parameter(name, torch.nn.Parameter(sharded, parameter.requires_grad))

        def prepare_input(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...], mesh: DeviceMesh) -> object:
            return self._prepare_input_fn(self.input_layouts, self.desired_input_layouts, layer, inputs, mesh)

        def prepare_output(layer: torch.nn.Module, outputs: object, mesh: DeviceMesh) -> object:
            if isinstance(outputs, tuple):
                return tuple(prepare_output(layer, output, mesh) for output in outputs)
            return self._prepare_output_fn(self.output_layouts, self.use_local_output, layer, outputs, mesh)

        return distribute_module(module, device_mesh, shard_parameters, prepare_input, prepare_output)  # type: ignore[arg-type]
