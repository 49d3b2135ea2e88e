"""A weight that is kept only in quantised form, and how a state dict stores it."""

from collections.abc import Callable
from typing import Any, Self

import torch

from ..core.qtensor import QTensor
from ..functional.frozen import FrozenTensors, divide_by_norm_weight
from ..reference.rebase import rebase_codes

STORED_VERSION = 1
BUFFER_NAMES = ("codes", "scale", "tensor_scale", "base", "norm_weight")

type TensorFunction = Callable[[torch.Tensor], torch.Tensor]


def keep_integer_dtypes(function: TensorFunction) -> TensorFunction:
    """Wrap the argument of `Module._apply`, so that not even `Module.type` casts a buffer that holds raw bits."""

    def apply_function(tensor: torch.Tensor) -> torch.Tensor:
        result = function(tensor)
        return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

    return apply_function


class FrozenWeight(torch.nn.Module):
    """A frozen layer's `weight`. Every buffer has an integer dtype, so that casting the module leaves it alone.

    Args:
        quantized: compact, of shape (out_features, in_features).
        parameter: the weight that it replaces, for its shape, dtype and `requires_grad`. If that shape is
            (in_features, out_features), pass `is_transposed`.
        holds_norm_weight: the layer's own norm weight is folded into the columns.
        separate_norm_weight: the float32 weight of a separate norm, if it is folded into the columns. It is stored
            too, as that norm's output still includes it.
    """

    codes: torch.Tensor
    scale: torch.Tensor
    tensor_scale: torch.Tensor | None
    norm_weight: torch.Tensor | None

    def __init__(
        self,
        quantized: QTensor,
        parameter: torch.Tensor,
        *,
        holds_norm_weight: bool = False,
        separate_norm_weight: torch.Tensor | None = None,
        is_transposed: bool = False,
    ) -> None:
        super().__init__()
        self.format, self.matrix_shape, self.is_transposed = quantized.format, quantized.shape, is_transposed
        self.shape, self.dtype, self.was_trainable = parameter.shape, parameter.dtype, parameter.requires_grad
        self.holds_norm_weight = holds_norm_weight
        # What a loader passed to `set_extra_state`
        self.loaded_description: str | None = None
        self.register_buffer("codes", quantized.data.view(torch.uint8))
        # Contiguous as safetensors requires, which for fp32 scales is their transpose.
        is_fp32 = self.format.scale == "fp32"
        self.register_buffer(
            "scale", quantized.scale.T.view(torch.int32) if is_fp32 else quantized.scale.view(torch.uint8)
        )
        for name, values in (("tensor_scale", quantized.tensor_scale), ("norm_weight", separate_norm_weight)):
            self.register_buffer(name, None if values is None else values.view(torch.int32).clone())

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def data(self) -> torch.Tensor:
        """PEFT merges an adapter by writing here. Quantising the sum again would round most of the adapter away."""
        raise RuntimeError("a frozen weight cannot be changed: call mxnorm.unfreeze(model) before merging adapters")

    @property
    def is_rebased(self) -> bool:
        return "base" in self._buffers

    def rebase(self) -> None:
        """Rebase in place. `rebasing.preserves_format` must hold for the format and width."""
        self.codes, self.scale, row_scale = rebase_codes(self.codes, self.scale, self.format)
        self.register_buffer("base", row_scale.view(torch.int32))

    def forward(self) -> FrozenTensors:
        buffers = self._buffers
        second_level_scale = buffers["base"] if "base" in buffers else buffers["tensor_scale"]
        return FrozenTensors._make((buffers["codes"], buffers["scale"], second_level_scale, buffers["norm_weight"]))

    def quantized(self) -> QTensor:
        """Return a view of the bytes, of shape (out_features, in_features)."""
        q = self.forward().to_qtensor(self.format, self.matrix_shape[1])
        return QTensor(q.data, q.scale, self.format, shape=self.matrix_shape, tensor_scale=q.tensor_scale)

    def dequantize(self) -> torch.Tensor:
        """Return the values in the weight's own shape and dtype, without a separate norm's weight."""
        norm_weight = self.forward().norm_weight
        quantized = self.quantized()
        matrix = (
            quantized.dequantize(self.dtype)
            if norm_weight is None
            else self._remove_norm_weight(quantized.dequantize(), norm_weight)
        )
        return matrix.T.contiguous() if self.is_transposed else matrix

    def _remove_norm_weight(self, values: torch.Tensor, norm_weight_bits: torch.Tensor) -> torch.Tensor:
        """Round each quotient in the direction that keeps its block's scale when the norm weight is folded in again."""
        quotients = divide_by_norm_weight(values, norm_weight_bits).to(self.dtype)
        excess = (quotients * norm_weight_bits.view(torch.float32)).abs() - values.abs()
        is_floor = self.format.rounding == "floor"
        neighbors = quotients.nextafter(quotients * (2 if is_floor else 0))
        return torch.where(excess < 0 if is_floor else excess > 0, neighbors, quotients)

    def _apply(self, fn: TensorFunction, recurse: bool = True) -> Self:
        """`dtype`, which other libraries read from a weight, follows a cast. The bytes do not."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(keep_integer_dtypes(fn), recurse)

    def get_extra_state(self) -> torch.Tensor:
        """Return what the bytes mean, as ASCII in a tensor, which every checkpoint format can hold."""
        # Of one length, as distributed checkpoints load in place.
        return torch.tensor(list(self.get_description().ljust(80).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.loaded_description = decode_description(state)

    def get_description(self, keeps_norm_weight: bool | None = None) -> str:
        rows, columns = self.matrix_shape
        keeps_norm_weight = self._buffers["norm_weight"] is not None if keeps_norm_weight is None else keeps_norm_weight
        notes = " gain" * self.holds_norm_weight + " folded" * keeps_norm_weight + " rebased" * self.is_rebased
        return f"mxnorm {STORED_VERSION}: {rows}x{columns} {self.format.code}{notes}"

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *rest: Any) -> None:
        """Refuse bytes that mean something else, or only some of the tensors, before any is copied."""
        saved, errors = state_dict.get(prefix + "_extra_state"), rest[-1]
        if saved is None and not any(prefix + name in state_dict for name in BUFFER_NAMES):
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        actual = "no description" if saved is None else decode_description(saved)
        # Whether a separate norm's weight is folded in is up to the state dict.
        keeps_norm_weight = actual == self.get_description(keeps_norm_weight=True)
        if not keeps_norm_weight and actual != self.get_description(keeps_norm_weight=False):
            expected = self.get_description()
            return errors.append(f"{prefix[:-1]} was saved as '{actual}', but this layer holds '{expected}'")
        norm_weight = self.codes.new_zeros(self.matrix_shape[1], dtype=torch.int32) if keeps_norm_weight else None
        for name, buffer in (self._buffers | {"norm_weight": norm_weight}).items():
            if buffer is not None and (problem := get_mismatch(state_dict.get(prefix + name), buffer)):
                return errors.append(f"{prefix}{name} {problem}")
        self.norm_weight = norm_weight
        return super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        has_norm_weight = self.holds_norm_weight or self.norm_weight is not None
        notes = ", with the norm weight" * has_norm_weight + ", rebased" * self.is_rebased
        return f"shape={tuple(self.shape)}, {self.format}{notes}"


def decode_description(state: torch.Tensor) -> str:
    return bytes(state.byte().flatten().tolist()).decode("ascii", "replace").strip()


def get_mismatch(loaded: torch.Tensor | None, expected: torch.Tensor) -> str | None:
    """Return why `loaded` cannot replace the buffer `expected`, as the rest of a sentence about it."""
    if loaded is None:
        return "is missing, and a frozen weight needs all of its tensors"
    if loaded.dtype != expected.dtype:
        return f"must have dtype {expected.dtype}, as it was saved with; got {loaded.dtype}"
    if loaded.shape != expected.shape:
        return f"must have shape {tuple(expected.shape)}; got {tuple(loaded.shape)}"
    return None
