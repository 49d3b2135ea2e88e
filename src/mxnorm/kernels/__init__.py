"""The Triton back end, for Ampere and later.

    runtime/    compiles, caches and launches a kernel
    common/     device functions, and the config and host-side addressing that they need
    norm/       the norms' row statistic and their backward pass
    quantize/   the quantisation pipeline, dequantisation and rebasing
    gemm/       the small-M GEMM and the fix-up of a rebased GEMM

Every kernel has the signature `(ptrs, scalar, params, CONFIG)`: a named tuple of pointers, one float that may change
with each call, a named tuple of scalars that are fixed when the launch is planned, and a dataclass of compile-time
constants.

Each thread holds a *vector*: 8 consecutive values of one row. Values have the shape (threads, 8) and everything else
(threads,), so data moves between threads only in reductions. The vectors of `threads_per_row` consecutive threads form
a *chunk* of the row. A row of any width is a few chunks, and is not padded to the next power of two.
"""
