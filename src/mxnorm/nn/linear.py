"""Linear layers whose GEMMs run on block-quantised operands."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from ..core.formats import Format
from ..core.norm import Norm
from ..core.problems import NormTransform
from ..core.recipe import Recipe
from ..core.validation import get_tensor_key
from ..functional.frozen import FrozenTensors
from ..functional.input_cache import find_eager_cache
from ..functional.linear import apply_linear
from ..functional.local_shard import WeightShard, run_on_shard
from ..functional.merged_linear import apply_merged_linear
from ..functional.sharding import has_dtensor
from ..utils.arguments import check_flag, check_number
from ..utils.torch_internals import has_hooks
from .frozen_weight import FrozenWeight


class QuantizedLinear(torch.nn.Module):
    """What the linear layers share. Once frozen, `weight` is a FrozenWeight."""

    weight: Any  # a Parameter or a FrozenWeight, where torch.nn.Linear declares a Tensor
    bias: torch.nn.Parameter  # or None, which torch.nn.Linear does not declare
    in_features: int
    _recipe: Recipe | None
    # Whether `weight` has shape (in_features, out_features), as in Transformers' Conv1D
    is_weight_transposed = False
    # Set under Transformers' tensor parallelism, which calls the layer with local tensors
    shard: WeightShard | None = None

    @property
    def recipe(self) -> Recipe | None:
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: str | Format | Recipe | None) -> None:
        recipe = None if recipe is None else Recipe.get(recipe)
        if self.is_frozen and (recipe is None or recipe.weight != self.weight.format):
            raise ValueError("recipe must keep the weight's format, as the layer is frozen")
        self._recipe = recipe

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.weight, FrozenWeight)

    def _get_weight(self) -> torch.Tensor | FrozenTensors:
        weight = self.weight
        if isinstance(weight, FrozenWeight):
            return weight.forward()  # where Accelerate's hook loads offloaded buffers
        return weight.T if self.is_weight_transposed else weight

    def _check_input(self, x: torch.Tensor) -> None:
        shape, *_ = get_tensor_key("x", x)
        if not shape or shape[-1] != self.in_features:
            raise ValueError(f"x's last dimension must be in_features, {self.in_features}; got shape {tuple(shape)}")


class SeparateLinear(QuantizedLinear):
    """A layer without a norm of its own, which may take a separate norm's quantised output."""

    # The MXNorm modules whose weight this layer folds into its own, for `freeze`. `convert` sets it, and every eager
    # call corrects it. None means that it is not known.
    input_norms: tuple[torch.nn.Module, ...] | None = None

    # Later layers that take the same norm's output. This layer's GEMM computes their outputs too. `convert` sets it.
    merged_layers: tuple[torch.nn.Module, ...] = ()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._get_weight()
        if self.shard is not None and not has_dtensor(input, weight):
            self._record_input_norm(input)
            return run_on_shard(self.shard, input, weight, self.bias, self._recipe)
        self.inspect_input(input)
        if self.merged_layers and self._recipe and (layers := get_fusable_layers([self, *self.merged_layers])):
            biases = [layer.bias for layer in layers if layer.bias is not None]
            if len(biases) in (0, len(layers)):
                return apply_merged_linear(input, [layer.weight for layer in layers], biases, self._recipe)
        return apply_linear(input, weight, self.bias, self._recipe)

    def inspect_input(self, x: torch.Tensor) -> None:
        """Validate x, and record which norm produced it."""
        self._check_input(x)
        self._record_input_norm(x)

    def _record_input_norm(self, x: torch.Tensor) -> None:
        if torch.compiler.is_compiling() or self.is_frozen:
            return
        cache, known = find_eager_cache(x), self.input_norms or ()
        if cache is None or cache.norm_module is None:
            vars(self)["input_norms"] = ()
        elif cache.norm_module not in known:
            vars(self)["input_norms"] = (*known, cache.norm_module)

    @property
    def W_q(self) -> torch.Tensor:
        """PEFT takes a layer with this attribute to be quantised, and calls `dequantize` for DoRA's weight norm."""
        return self.weight.codes

    def dequantize(self) -> torch.Tensor:
        """Return the values of a frozen layer's weight."""
        return self.weight.dequantize()


class Linear(SeparateLinear, torch.nn.Linear):
    """A torch.nn.Linear that quantises the operands of its three GEMMs as `recipe` says.

    After one of our norms that has a recipe with the same input format, it takes that norm's quantised output.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: str | Format | Recipe | None = "mxfp8",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_flag("bias", bias)
        super().__init__(
            check_size("in_features", in_features), check_size("out_features", out_features), bias, device, dtype
        )
        self.recipe = recipe

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


class NormLinear(QuantizedLinear):
    """A norm and the linear layers that it feeds, with the norm fused into the quantisation of their input.

    Args:
        out_features: a size, or several, as for q, k and v. They share one weight, and the output is a tuple.
        norm: "rms", "mx" or a Norm. MXNorm's weight is folded into the layer's before that is quantised.
        weight_offset: added to `norm_weight`; 1.0 gives Gemma's (1 + weight).
    """

    norm_weight: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = False,
        *,
        norm: str | Norm,
        recipe: str | Format | Recipe | None = "mxfp8",
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.norm = check_size("in_features", in_features), Norm.get(norm)
        self.norm.check_width("in_features", in_features)
        self.out_features: int | tuple[int, ...]
        if isinstance(out_features, Sequence) and out_features:
            self.out_features = tuple(check_size("out_features", size) for size in out_features)
            rows = sum(self.out_features)
        else:
            self.out_features = rows = check_size("out_features", out_features)
        check_flag("bias", bias)
        check_number("eps", eps, minimum=0.0)
        check_number("weight_offset", weight_offset)
        self.eps, self.weight_offset = float(eps), float(weight_offset)

        def make_parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.norm_weight, self.weight = make_parameter(self.in_features), make_parameter(rows, self.in_features)
        self.register_parameter("bias", make_parameter(rows) if bias else None)
        self.recipe = recipe
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set weight_offset + norm_weight to one, and the weight and bias as torch.nn.Linear does."""
        if self.norm_weight is not None:
            torch.nn.init.constant_(self.norm_weight, 1 - self.weight_offset)
        bound = 1 / math.sqrt(self.in_features)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        self._check_input(x)
        weight, norm_weight = self._get_weight(), self.norm_weight
        fold_norm_weight = self.norm.kind == "mx" and not isinstance(weight, FrozenTensors)
        transform = NormTransform(
            self.norm, self.eps, 0.0 if norm_weight is None else self.weight_offset, fold_norm_weight
        )
        out = apply_linear(x, weight, self.bias, self._recipe, norm_weight, transform)
        return out.split(self.out_features, -1) if isinstance(self.out_features, tuple) else out

    def extra_repr(self) -> str:
        norm = repr(self.norm.kind) if self.norm == Norm(self.norm.kind) else self.norm
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"norm={norm}, recipe={self.recipe}, eps={self.eps}{offset}"
        )


def get_fusable_layers(modules: Sequence[torch.nn.Module]) -> list[Linear]:
    """Return `modules` if they are Linear layers with one recipe that need not be called, and otherwise no layer."""
    layers = [module for module in modules if type(module) is Linear and not module.is_frozen and not has_hooks(module)]
    if len(layers) < len(modules) or not torch.is_grad_enabled() or (recipe := layers[0].recipe) is None:
        return []
    return layers if all(layer.recipe is not None and layer.recipe.code == recipe.code for layer in layers) else []


def check_size(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more; got {value!r}")
    return int(value)
