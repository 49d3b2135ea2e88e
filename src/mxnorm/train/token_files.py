"""Token arrays on disk: .npy files, and raw files of little-endian integers."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..utils.errors import UserError

_SCAN_LENGTH = 1 << 24


class TokenFile:
    """A one-dimensional array that is mapped only during a read, as each mapping holds a file descriptor."""

    def __init__(self, path: Path, raw_dtype: str | None) -> None:
        self.path = path
        if path.suffix.lower() == ".npy":
            try:
                array = np.lib.format.open_memmap(path, mode="r")
            except (OSError, ValueError) as error:
                raise UserError(f"{path} cannot be read as a .npy array: {error}") from None
            if array.dtype.kind not in "iu" or array.size == 0 or not array.flags.c_contiguous:
                raise UserError(f"{path} must hold integers in C order; got {array.dtype} of shape {array.shape}")
            self._dtype, self._offset, self._length = array.dtype, array.offset, array.size
        elif raw_dtype is None:
            raise UserError(f"{path} is a raw token file: give its dtype, such as --token-dtype uint16")
        else:
            self._dtype, self._offset, byte_count = np.dtype(raw_dtype).newbyteorder("<"), 0, path.stat().st_size
            self._length, remainder = divmod(byte_count, self._dtype.itemsize)
            if remainder or not byte_count:
                raise UserError(f"{path} has {byte_count:,} bytes, which is not an array of --token-dtype {raw_dtype}")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: slice) -> np.ndarray:
        return np.array(np.memmap(self.path, self._dtype, "r", self._offset, (self._length,))[index])

    def find_max_token(self, vocabulary_size: int) -> int:
        """Raise `UserError` if a token is outside `range(vocabulary_size)`."""
        max_token = 0
        for start in range(0, len(self), _SCAN_LENGTH):
            chunk = self[start : start + _SCAN_LENGTH]
            min_token, max_token = int(chunk.min()), max(max_token, int(chunk.max()))
            if min_token < 0 or max_token >= vocabulary_size:
                invalid = min_token if min_token < 0 else max_token
                raise UserError(f"{self.path} holds token {invalid}, and tokens run from 0 to {vocabulary_size - 1}")
        return max_token


def compute_fingerprint(arrays: Iterable[TokenFile]) -> str:
    """Hash each array's length and a strided sample of its tokens, which detects a replaced array."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.append(array[:: 1 + len(array) // 4096].astype("<i8"), len(array)).tobytes())
    return digest.hexdigest()
