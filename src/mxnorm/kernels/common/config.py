"""The compile-time constants that the shared device functions read. Each kernel family extends `KernelConfig`."""

from dataclasses import dataclass, replace
from typing import Self

from ...core import rebasing
from ...core.formats import ELEMENTS, Element, Format
from ...core.layouts import TILE_BLOCKS, round_up

# The consecutive values of a row that one thread holds: 16 bytes of bfloat16.
VECTOR_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How a CTA's threads cover a tile of rows."""

    threads_per_row: int
    rows: int
    chunk_count: int  # chunks that are in registers at once
    max_registers: int | None = None  # for each thread, so that more CTAs are resident on an SM
    preloaded_weight_chunks: int = 2  # loaded before the row reduction, which is faster but takes registers

    @property
    def thread_count(self) -> int:
        return self.threads_per_row * self.rows

    @property
    def chunk_width(self) -> int:
        return self.threads_per_row * VECTOR_SIZE

    @property
    def tile_width(self) -> int:
        return self.chunk_count * self.chunk_width


@dataclass(frozen=True, kw_only=True)
class Tile2D:
    """A tile that is a whole number of blocks in both directions. A warp holds 32 of its rows."""

    rows: int
    columns: int
    has_whole_rows: bool = False  # under a norm, whether the tile is as wide as the tensor
    evict_first: bool = False  # whether its loads and stores are the first to be evicted from the L2 cache
    vectors_per_thread: int = 8  # 4 or 8, in consecutive rows. A norm needs 8.

    @property
    def warp_width(self) -> int:
        """The number of columns that a warp holds."""
        return self.vectors_per_thread * VECTOR_SIZE

    @property
    def thread_count(self) -> int:
        return self.rows * self.columns // (self.vectors_per_thread * VECTOR_SIZE)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a quantised tensor's codes and block scales are stored. layouts.py computes the addresses."""

    # "rows": one row of scales for each row of data. "padded": the same in the orientation of `x`, padded to whole
    # tiles of 128 rows by 4 blocks. "swizzled": those tiles, one after another.
    scale_order: str = "rows"
    pads_data: bool = True  # whether a row's data is padded to whole blocks
    transposes_data: bool = True  # whether the column-wise copy's data is stored as the transpose
    is_rebased: bool = False

    @property
    def pads_scales(self) -> bool:
        return self.scale_order != "rows"

    def get_padded_width(self, width: int, block: int) -> int:
        """Return the number of columns that threads must cover: those with a stored scale, padding included."""
        return round_up(
            width, rebasing.PADDING if self.is_rebased else block * TILE_BLOCKS if self.pads_scales else block
        )


# By the names in core/layouts.py
LAYOUTS = {
    "compact": Layout(),
    "swizzled": Layout(scale_order="swizzled"),
    "te": Layout(scale_order="padded", pads_data=False, transposes_data=False),
    "te_swizzled": Layout(scale_order="swizzled", pads_data=False, transposes_data=False),
    "rebased": Layout(is_rebased=True),
}


@dataclass(frozen=True, kw_only=True)
class Codec:
    """A `Format` and a `Layout`, with the constants that follow from them."""

    element: Element
    block: int
    scale: str
    square: bool
    exponent_carry: int
    scaled_max: float
    saturates: bool
    layout: Layout
    has_partial_block: bool  # whether a row's stored data ends within a block
    has_user_scale: bool  # whether the second-level scale is the caller's, and so may have any magnitude
    e4m3: Element = ELEMENTS["e4m3"]  # the element type of NVFP4's block scales

    @property
    def has_fp32_scales(self) -> bool:
        return self.scale == "fp32"

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale == "e4m3"


def make_codec(format: Format, layout: str, *, width: int = 0, has_user_scale: bool = False) -> Codec:
    """`width` matters only in a layout that does not pad its data."""
    return Codec(
        element=format.encoding,
        block=format.block,
        scale=format.scale,
        square=format.square,
        exponent_carry=format.exponent_carry,
        scaled_max=format.scaled_max,
        saturates=format.saturates,
        layout=LAYOUTS[layout],
        has_partial_block=not LAYOUTS[layout].pads_data and width % format.block != 0,
        has_user_scale=has_user_scale,
    )


@dataclass(frozen=True, kw_only=True)
class RowConfig:
    """The constants of a kernel that is compiled for one row width."""

    width: int
    tile_count: int  # along a row
    adds_weight_offset: bool = False


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """The base class of every kernel's `CONFIG`."""

    arch: int  # 90 is sm_90
    tiling: Tiling
    is_vectorized: bool  # whether every row of every tensor is contiguous and starts on a multiple of 16 bytes
    codec: Codec | None = None
    row: RowConfig | None = None
    tile_2d: Tile2D | None = None
    is_width_aligned: bool = False  # whether the width is a multiple of 128

    @property
    def compile_options(self) -> dict[str, object]:
        warp_count = self.tiling.thread_count // 32
        return {"num_warps": warp_count, "maxnreg": self.tiling.max_registers, "launch_pdl": self.arch >= 90}

    @property
    def vectorized(self) -> Self:
        """This config, for a tensor that is always contiguous and aligned."""
        return replace(self, is_vectorized=True)

    @property
    def unvectorized(self) -> Self:
        """This config, for a tensor with any strides."""
        return replace(self, is_vectorized=False)

    @property
    def eviction_policy(self) -> str:
        return "evict_first" if self.tile_2d is not None and self.tile_2d.evict_first else ""

    @property
    def can_prefetch(self) -> bool:
        return self.arch >= 90 and self.is_vectorized
