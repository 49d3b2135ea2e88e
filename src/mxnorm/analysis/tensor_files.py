"""Reading tensor files one tensor at a time, without running code from them."""

import argparse
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..utils.errors import UserError, format_error, require_module
from .model_files import FILE_TYPES

Array = torch.Tensor | np.ndarray

# Mapped pages count toward resident memory until the file is unmapped, so reopen it after this many bytes.
_REOPEN_BYTES = 128 << 20

# Patterns in PyTorch's and NumPy's errors for files that they cannot load safely, and the messages to report.
_UNSAFE_FILE_MESSAGES = {
    r"GLOBAL (\S+)": r"would run code (\1) to load",
    r"pickle protocol (\d)": r"is a pickle of protocol \1, which cannot be read without letting it run code",
    r"TorchScript archive": "is a TorchScript program, and would run code to load",
    r"not in the zipfile format": "is truncated, damaged or not a zip archive, as torch.save writes from 1.6 on. "
    "This PyTorch reads no other kind without letting it run code",
    r"allow_pickle": "holds pickled objects, which could run code",
}


class FileContents(NamedTuple):
    entries: list[tuple[str, Callable[[], Array]]]  # Each tensor's name, and a function that reads it.
    is_mapped: bool = False


class TensorFiles:
    """The constructor lists every file's tensors, so that a damaged shard is reported before any measurement."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._names = {file: [name for name, _ in _open_file(file).entries] for file in files}
        names = [name for file_names in self._names.values() for name in file_names]
        if not names:
            raise UserError(f"{files[0]} holds no tensor")
        if len(files) > 1 and len(set(names)) < len(names):
            self._names = {
                file: [f"{file.name}: {name}" for name in file_names] for file, file_names in self._names.items()
            }
        self.names = [name for file_names in self._names.values() for name in file_names]

    def read_tensors(self, is_selected: Callable[[str], bool]) -> Iterator[tuple[str, Array]]:
        """Yield the name and the value of each tensor for which `is_selected(name)` is true."""
        for file, names in self._names.items():
            contents, mapped_bytes = None, 0
            for index, name in enumerate(names):
                if not is_selected(name):
                    continue
                contents = contents or _open_file(file)
                _, read_tensor = contents.entries[index]
                with _report_read_errors(file):
                    tensor = read_tensor()
                if (
                    contents.is_mapped
                    and (mapped_bytes := mapped_bytes + math.prod(tensor.shape) * tensor.itemsize) > _REOPEN_BYTES
                ):
                    contents, mapped_bytes = None, 0
                yield name, tensor
                del tensor


def _open_file(file: Path) -> FileContents:
    with _report_read_errors(file):
        return _READERS[FILE_TYPES[file.suffix.lower()]](file)


@contextmanager
def _report_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The parsers raise errors of many types for damaged files.
        message = format_error(error)
        for pattern, problem in _UNSAFE_FILE_MESSAGES.items():
            if match := re.search(pattern, message):
                raise UserError(f"{file} {match.expand(problem)}. Save its tensors alone") from None
        cause = message.rpartition("WeightsUnpickler error: ")[2].split(". ")[0]
        raise UserError(f"{file} is truncated, damaged or not a {file.suffix} file: {cause}") from None


def _open_safetensors(file: Path) -> FileContents:
    require_module(f"reading {file}", "safetensors")
    from safetensors import safe_open

    opened = safe_open(file, "pt")
    names = opened.keys()
    return FileContents([(name, partial(opened.get_tensor, name)) for name in names], is_mapped=True)


def _open_npy(file: Path) -> FileContents:
    def read_array() -> np.ndarray:
        with file.open("rb") as opened:
            return np.lib.format.read_array(opened, allow_pickle=False)

    return FileContents([(file.stem, read_array)])


def _open_npz(file: Path) -> FileContents:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    arrays = np.load(file, allow_pickle=False)
    return FileContents([(name, partial(arrays.__getitem__, name)) for name in names])


def _open_pytorch(file: Path) -> FileContents:
    """Files from before PyTorch 1.6 are not archives, and cannot be mapped."""
    is_mapped = zipfile.is_zipfile(file)
    # A Namespace is plain data, and many checkpoints hold one.
    with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Detected pickle protocol [45]")  # The later error has no cause.
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=is_mapped)
    return FileContents(
        [(name or file.stem, partial(torch.as_tensor, t)) for name, t in _find_nested_tensors(stored)], is_mapped
    )


def _find_nested_tensors(stored: object) -> Iterator[tuple[str, torch.Tensor]]:
    pending, seen = [("", stored)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))  # A container may contain itself.
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += reversed([(f"{name}.{key}" if name else str(key), item) for key, item in items])


_READERS = {"safetensors": _open_safetensors, "npy": _open_npy, "npz": _open_npz, "pytorch": _open_pytorch}
