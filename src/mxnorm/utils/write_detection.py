"""Detects every write to a tensor's memory, which the tensor's version counter does not.

A write through `.data`, NumPy, DLPack, a collective or another library's kernel leaves `_version` unchanged. Each of
them first requests a mutable pointer from the storage, and that request clears the storage's copy-on-write flag. A
storage with one owner is not copied when the flag is cleared.

Under torch.compile tensors have no memory. Functionalization counts the writes to each storage there.
"""

from functools import cache

import torch

from . import torch_internals
from .torch_internals import FunctionalTensor


def track_writes(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a tensor with the same values, for `get_write_count`, or None if writes to it cannot be detected.

    The caller must drop every reference to `tensor`. Otherwise the first write to the result copies the storage.
    """
    if type(tensor) is FunctionalTensor:
        return tensor
    if type(tensor) is not torch.Tensor or tensor.is_meta:
        return None
    if tensor.is_cuda:
        _register_record_stream_kernel()
    return torch_internals.clone_lazily(tensor)


def get_write_count(tensor: torch.Tensor) -> int | None:
    """Return a value that stays equal while the storage of a result of `track_writes` is not written to."""
    if type(tensor) is FunctionalTensor:
        return torch_internals.count_functional_mutations(tensor)
    return 0 if torch_internals.is_copy_on_write(tensor) else None


@cache
def _register_record_stream_kernel() -> torch.library.Library:
    """Clear the copy-on-write flag before `Tensor.record_stream`.

    The caching allocator does not recognise a copy-on-write storage as its own, and would ignore the call.
    """

    def clear_flag(tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and torch_internals.is_copy_on_write(tensor):
            tensor.data_ptr()

    return torch_internals.register_record_stream_hook(clear_flag)
