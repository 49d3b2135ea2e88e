"""Element types and block formats, as plain data. Both back ends are driven by these tables."""

from dataclasses import dataclass, replace
from functools import lru_cache

from ..utils.arguments import check_choice, check_flag

BLOCKS = (16, 32, 64, 128)
SCALES = ("e8m0", "e4m3", "fp32")
ROUNDINGS = ("rceil", "floor", "ceil", "even")

# Below this, the smallest E4M3 scale (2^-9) times the tensor scale is not a normal float32.
MIN_TENSOR_SCALE = 2.0**-117


@dataclass(frozen=True)
class Element:
    """A small float (sign, exponent and mantissa bits) or, with no mantissa, an integer."""

    name: str
    bits: int
    max: float
    emax: int  # floor(log2(max))
    mantissa_bits: int = 0
    emin: int = 0  # exponent of the smallest normal float
    lowest_code: int = 0  # integers only
    codes_per_unit: int = 1  # integers only

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits == 0

    @property
    def is_fp8(self) -> bool:
        return self.bits == 8 and not self.is_integer

    @property
    def lowest(self) -> float:
        return self.lowest_code / self.codes_per_unit if self.is_integer else -self.max

    @property
    def smallest(self) -> float:
        """The least magnitude above zero."""
        return 1 / self.codes_per_unit if self.is_integer else 2.0 ** (self.emin - self.mantissa_bits)

    @property
    def per_byte(self) -> int:
        return 2 if self.name == "e2m1" else 1

    @property
    def nan_code(self) -> int:
        """The code of every element in a block that contained a NaN or an infinity."""
        return 0x7F if self.is_fp8 else 0


ELEMENTS = {
    element.name: element
    for element in (
        Element("e4m3", 8, 448.0, emax=8, mantissa_bits=3, emin=-6),
        Element("e5m2", 8, 57344.0, emax=15, mantissa_bits=2, emin=-14),
        Element("e2m3", 6, 7.5, emax=2, mantissa_bits=3, emin=0),
        Element("e3m2", 6, 28.0, emax=4, mantissa_bits=2, emin=-2),
        Element("e2m1", 4, 6.0, emax=2, mantissa_bits=1, emin=0),
        Element("int8", 8, 127 / 64, emax=0, lowest_code=-127, codes_per_unit=64),
        Element("int4", 4, 7.0, emax=2, lowest_code=-7),
        Element("int2", 2, 1.0, emax=0, lowest_code=-2),
        Element("ternary", 2, 1.0, emax=0, lowest_code=-1),
    )
}


@dataclass(frozen=True)
class Format:
    """A block format: `block` consecutive elements share one scale.

    Args:
        element: e4m3, e5m2, e2m3, e3m2, e2m1, int8, int4, int2 or ternary.
        block: 16, 32, 64 or 128.
        scale: "e8m0" (a power of two), "e4m3" (times a scale for the whole tensor) or "fp32".
        rounding: how an e8m0 scale follows from the block's maximum: rceil, floor, ceil or even.
        square: `block` rows by `block` columns share one scale, so that the transpose holds the same values.
    """

    element: str
    block: int = 32
    scale: str = "e8m0"
    rounding: str = "rceil"
    square: bool = False

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("block", self.block, BLOCKS)
        check_choice("scale", self.scale, SCALES)
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_flag("square", self.square)
        if self.scale != "e8m0" and self.rounding != "rceil":
            raise ValueError(f"rounding={self.rounding!r} applies to e8m0 scales, not to {self.scale}")
        if self.rounding == "even" and self.encoding.is_integer:
            raise ValueError(f"rounding='even' needs a mantissa, and element {self.element!r} is an integer")

    @staticmethod
    def get(name: "str | Format", **changes: str | int | bool) -> "Format":
        """The format of that name (or the format itself), with any fields changed."""
        if not isinstance(name, Format):
            check_choice("format", name, FORMATS)
            name = FORMATS[name]
        if not changes:
            return name
        return replace(name, **changes)  # type: ignore[arg-type]

    @property
    def code(self) -> str:
        """The fields as one string. It is how a format crosses an op boundary, and how a state dict stores it."""
        return f"{self.element} {self.block} {self.scale} {self.rounding} {'square' if self.square else 'rows'}"

    @staticmethod
    @lru_cache
    def from_code(code: str) -> "Format":
        element, block, scale, rounding, shape = code.split()
        return Format(element, int(block), scale, rounding, shape == "square")

    @property
    def encoding(self) -> Element:
        return ELEMENTS[self.element]

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale == "e4m3"

    @property
    def supports_row_scale(self) -> bool:
        """Whether the format has a second-level scale, and blocks that lie within one row."""
        return self.has_tensor_scale and not self.square

    @property
    def scaled_max(self) -> float:
        """The largest element times the largest E4M3 scale: 2688 for NVFP4."""
        return self.encoding.max * ELEMENTS["e4m3"].max

    @property
    def saturates(self) -> bool:
        """Whether a value over its scale can exceed the largest element."""
        # An element that stops at one can do so under any rounding, where the scale itself is at its largest.
        return self.scale != "e8m0" or self.rounding in ("floor", "even") or self.encoding.emax == 0

    @property
    def exponent_carry(self) -> int:
        """Added to a block maximum's float32 bits, this carries into the exponent when it must round up."""
        element = self.encoding
        if self.rounding == "floor":
            return 0
        if self.rounding == "even":
            return 1 << (22 - element.mantissa_bits)
        threshold = element.max / 2**element.emax if self.rounding == "rceil" else 1.0
        return 0x7FFFFF - int((threshold - 1) * 2**23)


FORMATS = {
    "mxfp8": Format("e4m3"),
    "mxfp8_e5m2": Format("e5m2"),
    "mxfp6_e2m3": Format("e2m3"),
    "mxfp6_e3m2": Format("e3m2"),
    "mxfp4": Format("e2m1"),
    "mxint8": Format("int8"),
    "nvfp4": Format("e2m1", 16, "e4m3"),
    "fp8_block128": Format("e4m3", 128, "fp32"),
}
