"""Irregular shapes and options, chosen before any tuning on them. Cases may be added to the list, never removed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

import torch

from ..core.formats import FORMATS
from .cases import KERNEL_OPS, KernelCase
from .layer_cases import LayerCase

WIDTHS = (128, 576, 896, 2304, 3584, 12_288, 53_248)
SMALL_SHAPES = ((1, 3584), (333, 896))
LAYER_SHAPES = {
    "layer": ((2047, 3584, 18_944), (16_383, 576, 1536), (333, 2304, 9216)),
    "frozen": ((1, 896, 4864), (7, 12_288, 12_288), (333, 3584, 18_944), (4097, 2304, 9216)),
}

# The size of a large input, by device type: 500,000 rows of 128 on a GPU.
_LARGE_NUMEL = {"cuda": 64_000_000, "cpu": 4_000_000}


def build_sweep_cases(device: torch.device, ops: Sequence[str], formats: Sequence[str]) -> list[KernelCase | LayerCase]:
    """Return the sweep's cases that match `ops` and `formats`. An empty filter matches every case."""
    cases = [
        case
        for case in _generate_cases(device)
        if (not ops or case.op in ops) and (not formats or case.format_name in formats)
    ]
    if not cases:
        raise ValueError("--op and --format match no case of the sweep")
    return cases


def _generate_cases(device: torch.device) -> Iterator[KernelCase | LayerCase]:
    widths = cycle(WIDTHS)

    def make_case(op: str, rows: int, width: int) -> KernelCase:
        has_weight = KERNEL_OPS[op].has_norm
        return KernelCase(op, rows, width, "mxfp8", torch.bfloat16, device, has_weight, has_residual=False)

    def make_large_case(op: str, width: int) -> KernelCase:
        return make_case(op, (_LARGE_NUMEL[device.type] // width - 1) | 1, width)

    for op in KERNEL_OPS:
        yield from (make_large_case(op, width) for width in WIDTHS)
        yield from (make_case(op, *shape) for shape in SMALL_SHAPES)
    for op in ("rowwise", "both", "quantize", "dequantize"):
        yield from (replace(make_large_case(op, next(widths)), format_name=name) for name in FORMATS if name != "mxfp8")
        next(widths)  # so that each format gets a different width in the next op
    for op in ("rowwise", "both", "fake-quantize", "forward", "backward"):
        yield from (replace(make_large_case(op, next(widths)), dtype=dtype) for dtype in (torch.float16, torch.float32))
        yield from (replace(make_large_case(op, next(widths)), strides=strides) for strides in ("sliced", "transposed"))
    for op in ("rowwise", "both"):
        yield replace(make_large_case(op, next(widths)), has_residual=True)
        yield replace(make_large_case(op, next(widths)), has_weight=False)
    token_divisor = 1 if device.type == "cuda" else 16
    for op, shapes in LAYER_SHAPES.items():
        for tokens, in_features, out_features in shapes:
            yield LayerCase(
                op, tokens // token_divisor | 1, in_features, out_features, "mxfp8", torch.bfloat16, device, 0.0
            )
