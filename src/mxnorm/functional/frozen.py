"""The tensors that a frozen layer passes in place of a weight."""

from typing import NamedTuple

import torch

from ..core.formats import Format
from ..core.qtensor import QTensor, make_qtensor
from .sharding import to_local


class FrozenTensors(NamedTuple):
    """A FrozenWeight's buffers. Float32 values are stored as their bits, in int32."""

    codes: torch.Tensor
    scale: torch.Tensor  # transposed if it is float32
    second_level_scale: torch.Tensor | None  # the tensor scale or, if the weight is rebased, the row scales
    norm_weight: torch.Tensor | None  # of a separate MXNorm, if the weight's columns are multiplied by it

    def to_local(self) -> "FrozenTensors":
        return FrozenTensors._make(map(to_local, self))

    def to_qtensor(self, format: Format, width: int) -> QTensor:
        """Return a view whose one-byte parts stay uint8."""
        scale = self.scale.view(torch.float32).T if format.scale == "fp32" else self.scale
        shape = torch.Size((self.codes.shape[0], width))
        if self.second_level_scale is None:
            return make_qtensor(self.codes, scale, format, shape, "compact")
        second_level_scale = self.second_level_scale.view(torch.float32)
        if format.has_tensor_scale:
            return make_qtensor(self.codes, scale, format, shape, "compact", tensor_scale=second_level_scale)
        return make_qtensor(self.codes, scale, format, shape, "rebased", row_scale=second_level_scale)


def divide_by_norm_weight(values: torch.Tensor, norm_weight_bits: torch.Tensor) -> torch.Tensor:
    """Divide each column by its norm weight, in float32. A column whose reciprocal overflows becomes zero."""
    return values * norm_weight_bits.view(torch.float32).reciprocal().nan_to_num(float("nan"), 0.0, 0.0)
