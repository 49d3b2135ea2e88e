"""Which format each operand of a linear layer takes."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ..utils.arguments import check_choice, check_flag
from .formats import FORMATS, Format

_OPERANDS = ("input", "weight", "grad")


class OperandConfig(NamedTuple):
    """How one operand of a GEMM is produced. It is blocked along the dimension that the GEMM sums over."""

    format: Format | None  # None leaves it unquantised
    # One second-level scale for each row, in place of one for the tensor, unless a norm bounds the values
    has_row_scale: bool = False
    # The operand is the dequantised transpose of the forward pass's operand, and is not quantised again
    is_transposed_fprop: bool = False


class GemmConfig(NamedTuple):
    """The operands of `a @ b.T`."""

    a: OperandConfig
    b: OperandConfig
    exact: bool


@dataclass(frozen=True, init=False)
class Recipe:
    """The formats of a linear layer's operands, each a Format, its name, or None to leave it unquantised.

    Args:
        input: the layer's input.
        weight: its weight.
        grad: its output's gradient. With None, the backward pass keeps the other two blocked as they are going
            forward, as in quantisation-aware training.
        exact: multiply the dequantised values, on any device, and take no faster path.
        saved: a format in which a fused gated MLP keeps gate and up for the backward pass. None keeps them unquantised.

    It resolves to a GemmConfig for each GEMM: `fprop` (input x weight), `dgrad` (gradient x weight) and `wgrad`
    (gradient x input).
    """

    input: Format | None
    weight: Format | None
    grad: Format | None
    exact: bool
    saved: Format | None
    if TYPE_CHECKING:
        code: ClassVar[str]
        fprop: ClassVar[GemmConfig]
        dgrad: ClassVar[GemmConfig]
        wgrad: ClassVar[GemmConfig]

    def __init__(
        self,
        input: str | Format | None = "mxfp8",
        weight: str | Format | None = "mxfp8",
        grad: str | Format | None = "mxfp8",
        exact: bool = False,
        saved: str | Format | None = None,
    ) -> None:
        check_flag("exact", exact)
        formats = [_resolve_format(name, value) for name, value in zip(_OPERANDS, (input, weight, grad), strict=True)]
        # The code is the fields as one string, which an op can take. Dynamo could not build it.
        saved = _resolve_format("saved", saved)
        code = ",".join([*(format.code if format else "" for format in (*formats, saved)), "exact" if exact else ""])
        vars(self).update(zip(_OPERANDS, formats, strict=True), exact=exact, saved=saved, code=code)
        input_config, weight_config = (
            OperandConfig(each, is_transposed_fprop=self.grad is None) for each in (self.input, self.weight)
        )
        has_row_scale = self.input is not None and self.input.supports_row_scale
        vars(self).update(
            fprop=GemmConfig(OperandConfig(self.input, has_row_scale), OperandConfig(self.weight), exact),
            dgrad=GemmConfig(OperandConfig(self.grad), weight_config, exact),
            wgrad=GemmConfig(OperandConfig(self.grad), input_config, exact),
        )

    @staticmethod
    def get(recipe: "str | Format | Recipe") -> "Recipe":
        """The recipe itself, or one with that format for input and weight and MXFP8 for the gradient.

        A format with fp32 scales is the gradient's too, as no hardware multiplies it by MXFP8.
        """
        if isinstance(recipe, Recipe):
            return recipe
        format = _resolve_format("recipe", recipe)
        return Recipe(format, format, format if format is None or format.scale == "fp32" else "mxfp8")

    @staticmethod
    @lru_cache
    def from_code(code: str) -> "Recipe":
        *codes, exact = code.split(",")
        input, weight, grad, saved = (Format.from_code(each) if each else None for each in codes)
        return Recipe(input, weight, grad, bool(exact), saved)

    @property
    def supports_stacking(self) -> bool:
        """Whether every operand is quantised, with no scale that two stacked matrices would share."""
        return all(
            each and not each.has_tensor_scale and not each.square for each in (self.input, self.weight, self.grad)
        )

    def can_share_input(self, consumer: "Recipe") -> bool:
        """Return whether a layer with recipe `consumer` can take an input that was quantised with this one."""
        # Rebasing may have changed values that an exact GEMM must see.
        return self.input is not None and self.input == consumer.input and (self.exact or not consumer.exact)

    def __str__(self) -> str:
        names = {format: name for name, format in FORMATS.items()}
        if self.input in names and self == Recipe.get(self.input):
            return repr(names[self.input])
        parts = [f"{name}={names.get(value := getattr(self, name), value)!r}" for name in _OPERANDS]
        parts += [f"saved={names.get(self.saved, self.saved)!r}"] if self.saved else []
        return f"Recipe({', '.join(parts)}{', exact=True' if self.exact else ''})"


def _resolve_format(name: str, value: str | Format | None) -> Format | None:
    if value is None or isinstance(value, Format):
        return value
    check_choice(name, value, FORMATS)
    return FORMATS[value]
