"""Device functions that reduce over a vector, a block or a row. Every thread receives its group's result."""

import triton
import triton.language as tl


@triton.jit
def _compute_max_with_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def merge_amax(amax: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Return the elementwise maximum of `amax` and the magnitudes of `values`, or NaN."""
    return _compute_max_with_nan(amax, tl.abs(values))


@triton.jit
def _reduce_magnitudes(magnitudes: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the maximum along axis 1, or NaN. `tl.max` drops NaN, and `tl.reduce` is slow in the interpreter."""
    if CONFIG.arch:
        return tl.reduce(magnitudes, 1, _compute_max_with_nan)
    else:
        return tl.max(magnitudes.to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)


@triton.jit
def _broadcast_groups(groups: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(groups[:, None], (groups.shape[0], SIZE)).reshape(groups.shape[0] * SIZE)


@triton.jit
def compute_block_amax(values: tl.tensor, BLOCK: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the maximum magnitude in each thread's block, or NaN if the block contains one."""
    THREADS: tl.constexpr = BLOCK // values.shape[1]  # in a block
    amax = _reduce_magnitudes(tl.abs(values), CONFIG)
    if THREADS > 1:
        amax = _broadcast_groups(_reduce_magnitudes(amax.reshape(values.shape[0] // THREADS, THREADS), CONFIG), THREADS)
    return amax


@triton.jit
def compute_square_amax(block_amax: tl.tensor, BLOCK: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Reduce a 2-D tile's row-wise `block_amax` over square blocks, to the shape (rows / BLOCK, columns / BLOCK)."""
    TILE: tl.constexpr = CONFIG.tile_2d
    return _reduce_magnitudes(block_amax.reshape(TILE.rows // BLOCK, BLOCK, TILE.columns // BLOCK), CONFIG)


@triton.jit
def compute_thread_amax(chunks: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the maximum finite magnitude that each thread holds."""
    amax = tl.zeros((CONFIG.tiling.thread_count,), tl.float32)
    for i in tl.static_range(len(chunks)):
        # Zero times an infinity is NaN, which tl.max and tl.maximum drop.
        amax = tl.maximum(amax, tl.max(tl.abs(tl.fma(chunks[i], 0.0, chunks[i])), 1))
    return amax


@triton.jit
def compute_cta_amax(chunks: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the maximum finite magnitude that the CTA holds."""
    # A warp reduces integers in one instruction.
    return tl.max(compute_thread_amax(chunks, CONFIG).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def accumulate_dot(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Add `a * b` to `total`, which is a quarter as wide, with one instruction for each value.

    Kernels are compiled without multiply-add fusion. It is explicit here, where a skipped rounding is harmless.
    """
    a_even, a_odd = a.reshape(total.shape[0], total.shape[1], 2, 2).split()
    b_even, b_odd = b.reshape(total.shape[0], total.shape[1], 2, 2).split()
    a_quarters, b_quarters = a_even.split() + a_odd.split(), b_even.split() + b_odd.split()
    for i in tl.static_range(4):
        total = tl.fma(a_quarters[i], b_quarters[i], total)
    return total


@triton.jit
def compute_row_sum(partial_sum: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return _reduce_row(partial_sum, CONFIG, IS_MAX=False)


@triton.jit
def compute_row_max(integers: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return _reduce_row(integers, CONFIG, IS_MAX=True)


@triton.jit
def _reduce_row(values: tl.tensor, CONFIG: tl.constexpr, IS_MAX: tl.constexpr) -> tl.tensor:
    THREADS: tl.constexpr = CONFIG.tiling.threads_per_row
    WARPS: tl.constexpr = THREADS // 32
    GROUP: tl.constexpr = WARPS if WARPS > 1 else THREADS
    if WARPS > 1:
        # Every warp combines all the warps' results itself. tl.sum would need a second barrier.
        thread = tl.arange(0, CONFIG.tiling.thread_count)
        values = tl.gather(_reduce_groups(values, 32, IS_MAX), thread // THREADS * WARPS + thread % WARPS, 0)
    return _broadcast_groups(_reduce_groups(values, GROUP, IS_MAX), GROUP)


@triton.jit
def _reduce_groups(values: tl.tensor, SIZE: tl.constexpr, IS_MAX: tl.constexpr) -> tl.tensor:
    groups = values.reshape(values.shape[0] // SIZE, SIZE)
    if IS_MAX:
        return tl.max(groups, 1)
    else:
        return tl.sum(groups, 1)
