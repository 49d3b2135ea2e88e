"""Resolving a path, or a model's name on the Hugging Face hub, to its files."""

import json
import re
from pathlib import Path

from ..utils.errors import UserError, format_error, require_module

FILE_TYPES = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "pytorch"),
}
_INDEX_SUFFIX = ".index.json"

# In order of preference, as a model may hold the same weights in several forms.
_DIRECTORY_PATTERNS = (
    ("model.safetensors",),
    ("model.safetensors" + _INDEX_SUFFIX,),
    ("*.safetensors",),
    ("pytorch_model.bin" + _INDEX_SUFFIX,),
    ("pytorch_model*.bin",),
    ("*.pt", "*.pth", "*.ckpt", "*.bin", "*.npy", "*.npz"),
)
_MODEL_FILE_PATTERNS = (
    *("*config.json", "tokenizer*", "*vocab*", "merges.txt", "*tokens*.json", "chat_template.*", "tekken.json"),
    *("*.model", "*.tiktoken", f"*{_INDEX_SUFFIX}", *(f"*{suffix}" for suffix in FILE_TYPES)),
)
_HUB_PATTERNS = ("model*.safetensors*", "*.safetensors", "pytorch_model*.bin*")


def list_input_files(source: str) -> list[Path]:
    """Return the tensor files of `source`, with the index, config and tokenizer files that belong to them."""
    files = find_tensor_files(source)
    return [*files, *list_model_files(source if Path(source).exists() else files[0].parent)]


def find_tensor_files(source: str) -> list[Path]:
    path = Path(source)
    if not path.exists():
        files = _download_model(source)
    elif path.is_dir():
        files = _search_directory(path)
    else:
        files = [path]
    if not files:
        raise UserError(f"{source} holds no tensor file ({', '.join(FILE_TYPES)})")
    shards = [
        shard
        for file in files
        for shard in (_list_shards(file) if file.name.lower().endswith(_INDEX_SUFFIX) else [file])
    ]
    for file in shards:
        _check_tensor_file(file)
    return shards


def list_model_files(source: str | Path | None) -> list[Path]:
    """Return the local files that Transformers may read for `source`: its config, tokenizer and weights."""
    if source is None or not Path(source).is_dir():
        return [Path(source)] if source else []
    return [file for pattern in _MODEL_FILE_PATTERNS for file in Path(source).glob(pattern)]


def _search_directory(directory: Path) -> list[Path]:
    for patterns in _DIRECTORY_PATTERNS:
        # Skip hidden files, such as the ._ metadata files that macOS creates.
        if matches := sorted(file for pattern in patterns for file in directory.glob(pattern) if file.name[0] != "."):
            return matches
    return []


def _download_model(name: str) -> list[Path]:
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and Path(name).suffix.lower() not in (
        *FILE_TYPES,
        ".json",
    )
    if not is_hub_name:
        raise UserError(f"{name} does not exist")
    require_module(f"{name} is not a path, and downloading it", "huggingface_hub")
    from huggingface_hub import snapshot_download

    for pattern in _HUB_PATTERNS:
        try:
            directory = snapshot_download(name, allow_patterns=pattern, ignore_patterns="*/*")
        except Exception as error:  # The errors of the hub and of its HTTP client share no narrower base class.
            raise UserError(f"{name} is not a path, and the hub did not give it: {format_error(error)}") from None
        if files := _search_directory(Path(directory)):
            return files
    return []


def _list_shards(index: Path) -> list[Path]:
    _check_content(index)
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return sorted(index.parent / name for name in names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} is not an index of shards: {type(error).__name__}: {format_error(error)}") from None


def _check_tensor_file(file: Path) -> None:
    _check_content(file)
    if file.suffix.lower() not in FILE_TYPES:
        raise UserError(f"{file} is not a tensor file: its name must end in one of {', '.join(FILE_TYPES)}")


def _check_content(file: Path) -> None:
    if not file.is_file():
        raise UserError(f"{file} is not a file" if file.exists() else f"{file} does not exist")
    with file.open("rb") as opened:
        header = opened.read(32)
    if not header:
        raise UserError(f"{file} is empty")
    if header.startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer, and not the file itself: run `git lfs pull`")
