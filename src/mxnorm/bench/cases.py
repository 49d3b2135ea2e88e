"""Kernel benchmark cases: an operation, a shape, a format and options, validated before any work starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .. import Format, QTensor, quantize
from ..core.formats import FORMATS
from ..core.norm import MAX_WIDTH
from ..utils.arguments import check_choice

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
STRIDES = ("contiguous", "sliced", "transposed")
EPS = 1e-6
MAX_NUMEL = 2**31


class Op(NamedTuple):
    has_norm: bool
    quantized_output_count: int  # 0, 1 (row-wise) or 2 (row-wise and column-wise)

    @property
    def has_format(self) -> bool:
        return self.quantized_output_count > 0 or not self.has_norm


KERNEL_OPS = {
    "rowwise": Op(has_norm=True, quantized_output_count=1),
    "both": Op(has_norm=True, quantized_output_count=2),
    "te": Op(has_norm=True, quantized_output_count=2),
    "quantize": Op(has_norm=False, quantized_output_count=1),
    "quantize-both": Op(has_norm=False, quantized_output_count=2),
    "fake-quantize": Op(has_norm=False, quantized_output_count=0),
    "dequantize": Op(has_norm=False, quantized_output_count=0),
    "forward": Op(has_norm=True, quantized_output_count=0),
    "backward": Op(has_norm=True, quantized_output_count=0),
}

LAYER_OPS = ("layer", "frozen", "decoder")


class KernelInputs(NamedTuple):
    """The arguments of one call of a kernel provider."""

    x: torch.Tensor | QTensor  # a QTensor only for "dequantize"
    weight: torch.Tensor | None
    residual_or_grad: torch.Tensor | None  # the output's gradient for "backward", otherwise the residual


@dataclass(frozen=True)
class KernelCase:
    op: str
    rows: int
    hidden: int
    format_name: str
    dtype: torch.dtype
    device: torch.device
    has_weight: bool
    has_residual: bool
    strides: str = "contiguous"  # of x

    @property
    def has_format(self) -> bool:
        return KERNEL_OPS[self.op].has_format

    @property
    def has_norm(self) -> bool:
        return KERNEL_OPS[self.op].has_norm

    @property
    def quantized_output_count(self) -> int:
        return KERNEL_OPS[self.op].quantized_output_count

    @property
    def has_residual_or_grad(self) -> bool:
        return self.has_residual or self.op == "backward"

    @property
    def needs_amax_pass(self) -> bool:
        """Whether the tensor scale is computed from the amax of x, which requires a second read of x."""
        return not self.has_norm and self.op != "dequantize" and self.format.has_tensor_scale

    @property
    def format(self) -> Format:
        return Format.get(self.format_name)

    @property
    def layout(self) -> str:
        """The scale layout that a GEMM requires for this format."""
        return "compact" if self.format.scale == "fp32" else "swizzled"

    @property
    def input_bytes(self) -> int:
        if self.op == "dequantize":
            return self._quantized_bytes
        return self.rows * self.hidden * self.dtype.itemsize * (1 + self.has_residual_or_grad)

    @property
    def _quantized_bytes(self) -> int:
        """The size of one quantised output: its data and its compact scales."""
        format = self.format
        block_bytes = format.block // format.encoding.per_byte + (4 if format.scale == "fp32" else 1)
        return self.rows * math.ceil(self.hidden / format.block) * block_bytes

    @property
    def min_traffic_bytes(self) -> int:
        """Each input read once (twice if `needs_amax_pass`), and each output except rstd written once."""
        row_bytes = self.hidden * self.dtype.itemsize
        has_unquantized_output = self.has_residual or not self.quantized_output_count
        read = self.input_bytes * (1 + self.needs_amax_pass) + row_bytes * self.has_weight
        written = self.quantized_output_count * self._quantized_bytes + self.rows * row_bytes * has_unquantized_output
        return read + written

    @property
    def title(self) -> str:
        return f"{self.op} at {self.rows}x{self.hidden}" + (f" in {self.format_name}" if self.has_format else "")

    def make_inputs(self, count: int) -> list[KernelInputs]:
        """Return `count` distinct Gaussian inputs that share one norm weight."""
        generator = torch.Generator(self.device).manual_seed(0)

        def sample_gaussian(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=self.dtype, device=self.device, generator=generator)

        weight = 1 + sample_gaussian(self.hidden) / 4 if self.has_weight else None
        shape = (self.rows, self.hidden)

        def make_x() -> torch.Tensor | QTensor:
            if self.op == "dequantize":
                return quantize(sample_gaussian(*shape), self.format)
            if self.strides == "sliced":
                return sample_gaussian(self.rows, self.hidden + 256)[:, 256:]
            if self.strides == "transposed":
                return sample_gaussian(self.hidden, self.rows).T
            return sample_gaussian(*shape)

        return [
            KernelInputs(make_x(), weight, sample_gaussian(*shape) if self.has_residual_or_grad else None)
            for _ in range(count)
        ]


def validate_names(ops: Sequence[str], formats: Sequence[str], dtype: str) -> None:
    """Raise `ValueError` for an unknown op, format or dtype. The case builders assume that this has passed."""
    check_choice("--dtype", dtype, DTYPES)
    for op in ops:
        check_choice("--op", op, (*KERNEL_OPS, *LAYER_OPS, "model"))
    for name in formats:
        check_choice("--format", name, FORMATS)


def build_kernel_cases(
    ops: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    formats: Sequence[str],
    dtype: str,
    device: torch.device,
    *,
    has_weight: bool,
    has_residual: bool,
    strides: str,
) -> list[KernelCase]:
    check_choice("--strides", strides, STRIDES)
    for op in ops:
        if op == "dequantize" and strides != "contiguous":
            raise ValueError("--strides does not apply to --op dequantize")
        if has_residual and op not in ("rowwise", "both"):
            raise ValueError(f"--residual applies to --op rowwise and both, not to {op}")
        if op == "te" and (set(formats) != {"mxfp8"} or not has_weight):
            raise ValueError("--op te requires --format mxfp8, and does not accept --no-gain")
    shapes = shapes or ([(16, 6144), (4096, 4096)] if device.type == "cuda" else [(4096, 4096)])
    if any(len(shape) != 2 for shape in shapes):
        raise ValueError(f"--shape must be ROWSxHIDDEN for --op {ops[0]}")
    for rows, hidden in shapes:
        if rows * hidden > MAX_NUMEL or hidden > MAX_WIDTH:
            raise ValueError(
                f"--shape {rows}x{hidden} is too large: the limits are {MAX_NUMEL:,} values and {MAX_WIDTH:,} in a row"
            )
    return [
        KernelCase(
            op,
            rows,
            hidden,
            name,
            DTYPES[dtype],
            device,
            has_weight=has_weight and KERNEL_OPS[op].has_norm,
            has_residual=has_residual,
            strides=strides,
        )
        for op in ops
        for name in (formats if KERNEL_OPS[op].has_format else [formats[0]])
        for rows, hidden in shapes
    ]


def split_blocks(values: torch.Tensor, block: int) -> torch.Tensor:
    """Zero-pad the last dimension to a multiple of `block`, and split it into (block count, `block`)."""
    return F.pad(values, (0, -values.shape[-1] % block)).unflatten(-1, (-1, block))
