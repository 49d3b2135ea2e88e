"""Control flow: loops that also run in the interpreter, and programmatic dependent launch."""

import triton
import triton.language as tl

from ..runtime.triton_api import IS_INTERPRETING, get_interpreted_value


def _make_interpreted_range(*bounds: tl.tensor | int, num_stages: int = 1) -> range:
    """The interpreter holds a scalar as an array of one element, which NumPy does not convert to an index."""
    return range(*(get_interpreted_value(bound) if isinstance(bound, tl.tensor) else bound for bound in bounds))


# `tl.range`, for a loop whose bounds are known only at run time.
dynamic_range = _make_interpreted_range if IS_INTERPRETING else tl.range

# `while loop_condition(condition, disable_licm=True)` stops the compiler from hoisting addresses out of a long loop,
# which costs more in registers than it saves. The interpreter does not implement `tl.condition`.
loop_condition = (lambda condition, disable_licm: condition) if IS_INTERPRETING else tl.condition


@triton.jit
def wait_for_previous_kernel(CONFIG: tl.constexpr) -> None:
    """Wait for the previous kernel in the stream, then let the next one start. Call this before any load or store."""
    if CONFIG.arch >= 90:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def release_next_kernel_and_wait(CONFIG: tl.constexpr) -> None:
    """`wait_for_previous_kernel` for a very short kernel: the next one may start prefetching before the wait.

    That is safe because the next kernel waits for this one, and therefore for the previous one.
    """
    if CONFIG.arch >= 90:
        tl.extra.cuda.gdc_launch_dependents()
    wait_for_previous_kernel(CONFIG)


@triton.jit
def prefetch_and_wait(
    prefetch_tile: tl.constexpr,
    ptrs: tl.tuple,
    params: tl.tuple,
    tile: tl.tensor,
    next_tile: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Start a CTA that processes `tile`, and prefetch `next_tile` for a later CTA.

    No earlier CTA prefetches for the first `params.prefetch_distance` CTAs, so they also prefetch their own tiles.
    """
    if tl.program_id(0) < params.prefetch_distance:
        prefetch_tile(ptrs, params, tile, CONFIG)
    wait_for_previous_kernel(CONFIG)
    if next_tile >= 0:
        prefetch_tile(ptrs, params, next_tile, CONFIG)
