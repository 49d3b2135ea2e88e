"""Rules and constants for choosing tilings, which several kernels share. They were tuned on an H100.

On a GPU, only a GEMM's tiling depends on the number of rows. So a new token count compiles nothing, and a row's sum is
taken in the same order in any batch. `value_bytes` is the number of bytes read for each value, the residual's included.
"""

from ...core.layouts import ceil_div
from ..runtime.device import INTERPRETER
from .config import VECTOR_SIZE

# Threads in a CTA, unless a row needs more.
DEFAULT_THREAD_COUNT = 128

# Prefetch distances. If one is too long, the L2 cache evicts lines before they are read.
TILE_PREFETCH_BYTES = 4 << 20
ROW_PREFETCH_BYTES = 6 << 20
SHORT_ROW_PREFETCH_BYTES = 3 << 20  # beside a full-size output, whose lines also occupy the cache


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def fills_one_chunk(vector_count: int) -> bool:
    """Return whether a row of `vector_count` vectors, held as one chunk, leaves under a quarter of its threads idle."""
    return 4 * vector_count > 3 * round_up_to_power_of_two(vector_count)


def choose_threads_per_row(vector_count: int, *, max_chunks: int, block: int, max_threads: int) -> int:
    """Return the fewest threads such that a block lies within a chunk, and a row of over 16 vectors has at least 16."""
    needed = max(
        ceil_div(vector_count, max_chunks), block // VECTOR_SIZE, 16 if vector_count > 16 else min(4, vector_count)
    )
    return min(max_threads, round_up_to_power_of_two(needed))


def choose_tile_rows(threads_per_row: int, row_count: int, arch: int) -> int:
    if arch == INTERPRETER:  # whose time depends on the number of CTAs, not of values
        return max(1, min(8192 // threads_per_row, round_up_to_power_of_two(row_count)))
    return max(1, DEFAULT_THREAD_COUNT // threads_per_row)
