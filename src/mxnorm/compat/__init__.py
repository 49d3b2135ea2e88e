"""mxnorm's kernels behind the calling conventions of other libraries."""

from . import te, vllm

__all__ = ["te", "vllm"]
