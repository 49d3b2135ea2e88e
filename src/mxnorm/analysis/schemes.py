"""The quantization schemes that a census compares: block formats, and baselines with fewer scales.

All use the reference back end, on any device. It gives the same bytes as the kernels and needs no compilation.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import torch

from ..core.formats import BLOCKS, ELEMENTS, FORMATS, Format
from ..core.layouts import ceil_div
from ..reference import blocks, elements, scales
from ..utils.arguments import FLOAT32_MAX


@dataclass(frozen=True)
class Scheme:
    name: str
    format: Format
    scale_for: str = "block"  # Or "tensor" or "column", which ignore `format.block`.

    def count_bits(self, rows: int, width: int, has_row_scale: bool) -> int:
        """Return the storage size in bits, with packed elements and no padding."""
        format = self.format
        if self.scale_for == "block":
            count = ceil_div(rows, format.block if format.square else 1) * ceil_div(width, format.block)
        else:
            count = width if self.scale_for == "column" else 1
        second_level_count = rows if has_row_scale and format.supports_row_scale else int(format.has_tensor_scale)
        scale_bits = count * (32 if format.scale == "fp32" else 8) + 32 * second_level_count
        return rows * width * format.encoding.bits + scale_bits

    def fake_quantize(
        self, chunk_values: torch.Tensor, amax: torch.Tensor, column_amax: torch.Tensor, row_amax: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a finite chunk's dequantized values and each one's total scale. The maxima are the whole matrix's.

        With `row_amax`, a format that supports row scales takes them in place of its tensor scale.
        """
        format, width, values = self.format, chunk_values.shape[1], _copy_to_float32(chunk_values)
        if self.scale_for != "block":
            scale, inv_scale = scales.encode(
                _copy_to_float32(column_amax if self.scale_for == "column" else amax), format, None
            )
            codes = elements.encode_(values.mul_(inv_scale), format.encoding)
            return elements.decode(codes, format.encoding).to(chunk_values.dtype).mul_(scale), scale.expand(
                chunk_values.shape
            )
        if not format.square:
            # The same values, with less padding on rows as short as a convolution's.
            format = replace(format, block=next(size for size in BLOCKS if size >= min(width, format.block)))
        second_level_scale = None
        if row_amax is not None and format.supports_row_scale:
            second_level_scale = scales.compute_row_scale(_copy_to_float32(row_amax), format).unsqueeze(1)
        elif format.has_tensor_scale:
            second_level_scale = scales.compute_tensor_scale(_copy_to_float32(amax), format)
        codes, stored = blocks.quantize_(values, format, second_level_scale)
        scale = scales.decode(stored, format)
        if second_level_scale is not None:
            scale, second_level_scale = scale * second_level_scale, second_level_scale.unsqueeze(-1)
        rounded = blocks.dequantize(codes, stored, format, second_level_scale, chunk_values.dtype)
        return rounded[:, :width], scale.repeat_interleave(format.block, 1)[:, :width]


def _copy_to_float32(values: torch.Tensor) -> torch.Tensor:
    """Return a float32 copy, clamped to the finite range."""
    return values.clamp(-FLOAT32_MAX, FLOAT32_MAX).float()


DEFAULTS = {
    scheme.name: scheme
    for scheme in (
        *(Scheme(name, format) for name, format in FORMATS.items()),
        Scheme("fp8_tensor", Format("e4m3", scale="fp32"), "tensor"),
        Scheme("int8_column", Format("int8", scale="fp32"), "column"),
        Scheme("fp8_block32", Format("e4m3", scale="fp32")),
    )
}


def resolve_schemes(argument: str, formats: Iterable[str | Format] | str | Format) -> list[Scheme]:
    """Resolve `formats`: a Format, a name, or an iterable of them. "all" expands to `DEFAULTS`."""
    items = formats if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]
    schemes: list[Scheme] = []
    for item in items:
        if not isinstance(item, str | Format):
            raise TypeError(f"{argument} must hold Formats or names; got {item!r}")
        if item == "all":
            schemes += DEFAULTS.values()
        elif item in DEFAULTS:
            schemes.append(DEFAULTS[item])
        else:
            schemes.append(_get_scheme(item if isinstance(item, Format) else _parse_format(argument, item)))
    if not schemes:
        raise ValueError(f"{argument} is empty")
    return list(dict.fromkeys(schemes))


def _get_scheme(format: Format) -> Scheme:
    """Return the scheme for `format`, with a name that `_parse_format` accepts."""
    defaults = asdict(Format(format.element))
    changes = [f"{field}={value}".lower() for field, value in asdict(format).items() if value != defaults[field]]
    named = (scheme for scheme in DEFAULTS.values() if (scheme.format, scheme.scale_for) == (format, "block"))
    return next(named, Scheme(":".join([format.element, *changes]), format))


def _parse_format(argument: str, text: str) -> Format:
    """Parse a format or element name followed by field overrides, such as mxfp4:block=16:rounding=floor."""
    name, *parts = text.split(":")
    if name not in FORMATS and name not in ELEMENTS:
        raise ValueError(
            f"{argument} must be all, one of {', '.join(DEFAULTS)}, or a format or an element with changes, "
            f"such as mxfp4:block=16; got {text!r}"
        )
    changes: dict = {}
    for field, _, value in (part.partition("=") for part in parts):
        if field not in ("block", "scale", "rounding", "square"):
            raise ValueError(f"{argument} {text!r}: {field!r} is not one of block, scale, rounding and square")
        changes[field] = int(value) if value.isdecimal() else {"true": True, "false": False}.get(value.lower(), value)
    try:
        return Format.get(FORMATS.get(name) or Format(name), **changes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} {text!r}: {error}") from None
