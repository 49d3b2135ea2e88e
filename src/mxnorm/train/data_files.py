"""Expanding the data arguments of `mxnorm train` into a list of files."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ..utils.errors import UserError
from . import run_files
from .settings import Settings

DEFAULT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".parquet", ".npy", ".bin")


def list_data_files(settings: Settings) -> list[Path]:
    """Return the files in reading order. Without data arguments, return the standard library's source files."""
    files = [file for name in settings.data for file in _expand_path(Path(name), settings.glob)]
    return files or _list_standard_library()


def _expand_path(path: Path, glob: str | None) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        if path.is_file() and path.stat().st_size == 0:
            raise UserError(f"{path} is empty")
        return [path]
    patterns = [glob] if glob else [f"*{suffix}" for suffix in DEFAULT_SUFFIXES]
    unique_files: dict[Path, Path] = {}
    for file in sorted(_walk_directory(path)):
        if any(file.match(pattern, case_sensitive=False) for pattern in patterns):
            if not file.is_file():
                raise UserError(f"{file} is a broken link or not a regular file")
            unique_files.setdefault(file.resolve(), file)
    files = list(unique_files.values())
    if not files:
        raise UserError(f"{path} holds no file that matches --glob {', '.join(patterns)}")
    if not glob and len(suffixes := sorted({file.suffix.lower() for file in files})) > 1:
        raise UserError(f"{path} holds {' and '.join(suffixes)} files: select one type with --glob")
    return files


def _walk_directory(root: Path) -> Iterator[Path]:
    """Yield all files, following links. Skip hidden entries, run directories and directories already visited."""
    visited = set()
    for name, subdirectories, file_names in os.walk(root, onerror=_raise_error, followlinks=True):
        directory = Path(name)
        if directory.resolve() in visited or (directory != root and run_files.is_run_directory(directory)):
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (directory / name for name in file_names if not name.startswith("."))


def _raise_error(error: OSError) -> NoReturn:
    raise UserError(f"{error.filename} cannot be read: {error.strerror}")


def _list_standard_library() -> list[Path]:
    """Exclude its tests, some of which are deliberately not UTF-8."""
    root, excluded = Path(sysconfig.get_path("stdlib")), {"site-packages", "dist-packages", "test", "tests"}
    return sorted(file for file in root.rglob("*.py") if excluded.isdisjoint(file.relative_to(root).parts))
