"""The arguments of the quantisation kernels: `ptrs`, `params` and `CONFIG`."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ...core import rebasing
from ...core.formats import Format
from ..common.config import KernelConfig, Tiling, make_codec
from ..norm.statistics import NormConfig


class QuantizePointers[T](NamedTuple):
    """A `QuantizeProblem`'s tensors or their dtypes, with None for each that it lacks."""

    x: T | None = None
    weight: T | None = None
    residual: T | None = None
    user_scale: T | None = None  # the caller's tensor scale or row scales
    input_rstd: T | None = None
    # From here to `scratch`, the fields are in the order of `QuantizeOutputs`.
    data: T | None = None
    scale: T | None = None
    row_scale: T | None = None
    column_data: T | None = None
    column_scale: T | None = None
    column_row_scale: T | None = None
    tensor_scale: T | None = None
    rstd: T | None = None
    out: T | None = None  # the problem's `values`, a name that Triton's tuples reserve
    residual_out: T | None = None
    scratch: T | None = None
    up: T | None = None
    x2: T | None = None
    x3: T | None = None


class QuantizeParams(NamedTuple):
    row_count: int
    width: int
    # See `RowAddressing`.
    row_sizes: tuple[int, ...]
    x_strides: tuple[int, ...]
    residual_strides: tuple[int, ...]
    residual_out_strides: tuple[int, ...]
    weight_stride: int
    eps: float
    weight_offset: float
    work_count: int = 0  # work items: one for each CTA, unless the kernel is persistent
    tile_count: int = 0  # how many of the work items are tiles
    tiles_per_row: int = 1
    prefetch_distance: int = 0  # in tiles
    consumer_offset: int = 0  # in tile rows, between a row's statistic and the 2-D tiles that read it
    prefetch_length: int = 0  # values in each segment that a 2-D tile prefetches
    scratch_size: int = 0  # in 32-bit words
    is_precomputed: int = 0  # whether the prologue has computed the tensor scale or, for 2-D tiles, every rstd
    up_strides: tuple[int, ...] = ()
    x2_strides: tuple[int, ...] = ()
    x3_strides: tuple[int, ...] = ()
    stacked_first_rows: tuple[int, ...] = ()  # in the stacked matrix, of each of `ptrs.x2` and `ptrs.x3` that exists


@dataclass(frozen=True, kw_only=True)
class InputTransform:
    """What transforms.py applies to `x` before it is encoded. `ptrs` says if there is a residual or a weight."""

    norm: NormConfig | None = None
    computes_rstd: bool = False  # false without a norm, and if rstd is in `ptrs.input_rstd`
    fold_norm_weight: bool = False  # whether the weight applies to `ptrs.out` only, as a layer folds it into its own
    round_first: bool = False  # whether values are rounded to the dtype of `x` before they are encoded
    activation: str | None = None  # applied to `x`, which `ptrs.up` then multiplies
    rounds_gating: bool = False  # whether the activation, and then the product, are rounded to the dtype of `x`


@dataclass(frozen=True, kw_only=True)
class RebaseConfig:
    """How a format's values are stored for the FP8 tensor cores. core/rebasing.py defines the fields."""

    storage: KernelConfig  # has the codec of the result
    headroom: int
    min_block_amax: float
    needs_rounding: bool  # whether a cast to the storage format would give other values than the format's


def make_rebase_config(format: Format, arch: int, tiling: Tiling) -> RebaseConfig:
    codec = make_codec(rebasing.get_storage_format(format), "rebased")
    return RebaseConfig(
        storage=KernelConfig(arch=arch, tiling=tiling, is_vectorized=True, codec=codec),
        headroom=rebasing.get_headroom(format),
        min_block_amax=rebasing.get_min_block_amax(format),
        needs_rounding=format.saturates or not format.encoding.is_fp8,
    )


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig(KernelConfig):
    transform: InputTransform = InputTransform()
    rebase: RebaseConfig | None = None
    # Where the tensor scale comes from: "scalar" or "tensor" (the caller's), "amax" (of the input), or "bound" (on the
    # norm's output). It is empty if there is no tensor scale.
    tensor_scale_source: str = ""
    # For fake quantisation, which stores dequantised values in `ptrs.out`: the magnitude at which they saturate.
    fake_quantize_limit: float | None = None
    is_persistent: bool = False  # whether there may be fewer CTAs than work items

    @property
    def storage(self) -> KernelConfig:
        """The config whose codec describes the stored result."""
        return self if self.rebase is None else self.rebase.storage

    @property
    def statistics(self) -> Self:
        """This config, for the CTAs that compute rstd ahead of the 2-D tiles."""
        return replace(self, tile_2d=None)

    @property
    def uses_work_counter(self) -> bool:
        """Whether CTAs take their work items from an atomic counter: see tile_2d.py."""
        if not self.transform.computes_rstd or self.tile_2d is None:
            return False
        return self.is_persistent or not self.tile_2d.has_whole_rows
