"""Reading text from plain, JSON Lines and Parquet files, and loading tokenizers."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import UserError, format_error, require_module

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIX = ".parquet"
TEXT_SUFFIXES = (".txt", *JSON_LINES_SUFFIXES, PARQUET_SUFFIX)
_UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys((".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"), "an archive: extract it first"),
    **dict.fromkeys((".csv", ".tsv", ".arrow"), "a table: convert it to JSON Lines or Parquet, or rename it to .txt"),
}


def has_records(path: Path, text_field: str | None) -> bool:
    """Return whether `path` is read as JSON Lines or Parquet. A `text_field` implies records, whatever the suffix."""
    return text_field is not None or path.suffix.lower() in (*JSON_LINES_SUFFIXES, PARQUET_SUFFIX)


def read_documents(path: Path, text_field: str | None, chunk_size: int = 1 << 20) -> Iterator[Iterable[str]]:
    """Yield each document as its chunks. A plain file is one document, and so is each non-empty record."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path} is {_UNSUPPORTED_SUFFIXES[suffix]}")
    if not has_records(path, text_field):
        yield _read_chunks(path, chunk_size)
        return
    field = "text" if text_field is None else text_field
    for location, value in (_read_parquet if suffix == PARQUET_SUFFIX else _read_json_lines)(path, field):
        if not isinstance(value, str):
            actual = "null" if value is None else type(value).__name__
            raise UserError(f"{location}: --text-field {field!r} must hold a string; got {actual}")
        if value:
            yield [value]


def read_text(path: Path, text_field: str | None, chunk_size: int) -> Iterator[str]:
    """Yield the file's text in chunks, with a newline after each record."""
    for document in read_documents(path, text_field, chunk_size):
        yield from document
        if has_records(path, text_field):
            yield "\n"


@contextmanager
def _report_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: {error.reason}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or format_error(error)}") from None


def _read_chunks(path: Path, chunk_size: int) -> Iterator[str]:
    with _report_read_errors(path), path.open(encoding="utf-8-sig") as file:
        while chunk := file.read(chunk_size):
            chunk += file.readline(chunk_size)  # End at a line break, so that no word is split.
            if "\0" in chunk:
                raise UserError(f"{path} is not UTF-8 text: it contains NUL bytes, as binary and UTF-16 files do")
            yield chunk


def _check_field(location: str, field: str, fields: list[str]) -> None:
    if field not in fields:
        raise UserError(f"{location} has no field {field!r}: set --text-field to one of {fields}")


def _read_json_lines(path: Path, field: str) -> Iterator[tuple[str, object]]:
    with _report_read_errors(path), path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(file, 1):
            if line.isspace():
                continue
            location = f"{path}, line {line_number}"
            try:
                record = json.loads(line)
            except ValueError as error:
                raise UserError(f"{location} is not JSON Lines (one UTF-8 JSON object per line): {error}") from None
            if not isinstance(record, dict):
                raise UserError(f"{location} must be a JSON object; got {type(record).__name__}")
            _check_field(location, field, list(record))
            try:
                str(record[field]).encode()
            except UnicodeEncodeError:
                raise UserError(f"{location}: field {field!r} contains an unpaired surrogate escape") from None
            yield location, record[field]


def _read_parquet(path: Path, field: str) -> Iterator[tuple[str, object]]:
    require_module(f"reading {path}", "pyarrow")
    import pyarrow.parquet

    try:
        with _report_read_errors(path), pyarrow.parquet.ParquetFile(path) as file:
            _check_field(str(path), field, file.schema_arrow.names)
            batches = file.iter_batches(1024, columns=[field])
            values = (value for batch in batches for value in batch.column(field).to_pylist())
            for row_number, value in enumerate(values, 1):
                yield f"{path}, row {row_number}", value
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {format_error(error)}") from None


def load_tokenizer(name: str | Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
        raise UserError(f"the tokenizer of {name} cannot be loaded: {format_error(error)}") from None
    # Transformers builds an empty tokenizer for a directory that has only a config.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer")
    return tokenizer
