"""Loading a torch.distributed.checkpoint without running code from it.

PyTorch unpickles two things without restriction: the .metadata file, and each value that is not a tensor.
"""

import io
import pickle
from pathlib import Path, PurePosixPath, PureWindowsPath

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata

from ..utils.errors import UserError, format_error

METADATA = ".metadata"

_ALLOWED_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
_PATH_CLASSES = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module in ("pathlib", "pathlib._local") and name in _PATH_CLASSES:  # Python 3.13 uses pathlib._local.
            return _PATH_CLASSES[name]
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"loading it would run code ({module}.{name})")
        return super().find_class(module, name)


class RestrictedReader(dcp.FileSystemReader):
    """Reads the metadata when constructed, as `dcp.load` would log a failure and then try another file."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        try:
            with (directory / METADATA).open("rb") as file:
                self._metadata: Metadata = _MetadataUnpickler(file).load()
            is_self_contained = all(
                Path(entry.relative_path).name == entry.relative_path for entry in self._metadata.storage_data.values()
            )
        except Exception as error:  # A damaged pickle raises errors of many types.
            raise UserError(f"{directory / METADATA} cannot be read: {format_error(error)}") from None
        if not is_self_contained:
            raise UserError(f"{directory / METADATA} refers to files outside {directory}")

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return self._metadata


class RestrictedPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        """Load with `weights_only=True`, and hand the base class a new pickle of the plain data that results."""
        try:
            data = torch.load(value, weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{read_item.dest_index.fqn} is damaged, or loading it would run code") from None
        torch.save(data, buffer := io.BytesIO())
        buffer.seek(0)
        super().load_bytes(read_item, buffer)
