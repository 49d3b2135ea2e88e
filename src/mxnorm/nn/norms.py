"""Replacements for torch.nn.RMSNorm, with the same parameter and attributes."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import torch

from ..core.formats import Format
from ..core.norm import Norm
from ..core.problems import NormTransform
from ..core.recipe import Recipe
from ..functional.input_cache import apply_cached_norm, find_eager_cache
from ..functional.norms import apply_norm
from ..utils.arguments import check_flag, check_number
from .frozen_weight import TensorFunction, keep_integer_dtypes

FROZEN_WEIGHT_KEY = "folded_weight"


class _Norm(torch.nn.Module):
    weight: torch.nn.Parameter | None
    _recipe: Recipe | None = None
    # Whether the quantised output excludes this norm's weight, which the layers then fold into their own
    fold_norm_weight = False

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float | None,
        norm: Norm,
        weight_offset: float,
        elementwise_affine: bool,
        recipe: str | Format | Recipe | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        shape = tuple(dim) if isinstance(dim, Sequence) else (dim,)
        if not shape or not all(isinstance(size, Integral) and int(size) > 0 for size in shape):
            raise ValueError(f"dim must be one or more positive sizes; got {dim!r}")
        shape = tuple(map(int, shape))
        norm.check_width("dim", math.prod(shape))
        if eps is not None:
            check_number("eps", eps, minimum=0.0)
        check_number("weight_offset", weight_offset)
        check_flag("elementwise_affine", elementwise_affine)
        if weight_offset != 0 and not elementwise_affine:
            raise ValueError("weight_offset is added to the weight, and elementwise_affine=False leaves none")
        self.normalized_shape, self.eps, self.norm = shape, eps, norm
        self.weight_offset, self.elementwise_affine = weight_offset, elementwise_affine
        weight = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if elementwise_affine else None
        self.register_parameter("weight", weight)
        self.recipe, self.fold_norm_weight = recipe, norm.kind == "mx"
        self.reset_parameters()

    @property
    def recipe(self) -> Recipe | None:
        """That of the linear layers which this norm feeds. They then share one quantisation, fused with the norm."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: str | Format | Recipe | None) -> None:
        if recipe is not None and len(self.normalized_shape) > 1:
            raise ValueError(f"recipe needs a norm over the last dimension alone; dim is {self.normalized_shape}")
        self._recipe = None if recipe is None else Recipe.get(recipe)

    @property
    def frozen_weight(self) -> torch.Tensor | None:
        """weight_offset + weight as frozen layers have folded it in: float32, with its bits as int32."""
        return self._buffers.get(FROZEN_WEIGHT_KEY)

    def set_frozen_weight(self, frozen_weight: torch.Tensor | None) -> None:
        self._buffers.pop(FROZEN_WEIGHT_KEY, None)
        if frozen_weight is not None:
            self.register_buffer(FROZEN_WEIGHT_KEY, frozen_weight)
            self.fold_norm_weight = True

    def _apply(self, fn: TensorFunction, recurse: bool = True) -> Self:
        return super()._apply(keep_integer_dtypes(fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *rest: Any) -> None:
        """Follow the state dict in whether the frozen layers hold this norm's weight. Those from 0.5 never do."""
        if self.weight is not None and prefix + "weight" in state_dict:
            has_frozen_weight = prefix + FROZEN_WEIGHT_KEY in state_dict
            if has_frozen_weight and self.frozen_weight is None:
                self.set_frozen_weight(torch.zeros(self.normalized_shape, dtype=torch.int32, device=self.weight.device))
            elif not has_frozen_weight and self.frozen_weight is not None:
                self.set_frozen_weight(None)
                self.fold_norm_weight = False
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def reset_parameters(self) -> None:
        """Set weight_offset + weight to one."""
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shape, weight = self.normalized_shape, self.weight
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"x's shape must end in {shape}; got {tuple(x.shape)}")
        # As in PyTorch, None is the epsilon of the type that the arithmetic is done in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        recipe = self._recipe
        if recipe is not None and recipe.input is not None:
            transform = NormTransform(self.norm, eps, self.weight_offset, self.fold_norm_weight)
            y = apply_cached_norm(x, weight, self.frozen_weight, transform, recipe)
            if self.fold_norm_weight and (cache := find_eager_cache(y)) is not None:
                cache.norm_module = self
            return y
        if len(shape) == 1:
            return apply_norm(x, weight, self.norm, eps, self.weight_offset)
        flat_weight = None if weight is None else weight.flatten()
        return apply_norm(x.flatten(-len(shape)), flat_weight, self.norm, eps, self.weight_offset).view(x.shape)

    def extra_repr(self) -> str:
        estimate = f", p={self.norm.p}, block={self.norm.block}" if self.norm.kind == "mx" else ""
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        affine = f"elementwise_affine={self.elementwise_affine}"
        recipe = f", recipe={self.recipe}" if self.recipe else ""
        return f"{self.normalized_shape}, eps={self.eps}{estimate}{offset}, {affine}{recipe}"


class RMSNorm(_Norm):
    """Exact RMSNorm over the trailing dimensions `dim`. See mxnorm.rms_norm."""

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        *,
        weight_offset: float = 0.0,
        recipe: str | Format | Recipe | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, eps, Norm("rms"), weight_offset, elementwise_affine, recipe, device, dtype)


class MXNorm(_Norm):
    """MXNorm over the trailing dimensions `dim`, for models that are trained with it. See mxnorm.mx_norm."""

    def __init__(
        self,
        dim: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        *,
        p: int = 2,
        block: int = 32,
        weight_offset: float = 0.0,
        recipe: str | Format | Recipe | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, eps, Norm("mx", p, block), weight_offset, elementwise_affine, recipe, device, dtype)
