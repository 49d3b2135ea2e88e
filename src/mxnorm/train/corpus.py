"""Turning the data files into token arrays on disk, in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..utils import texts
from ..utils.errors import UserError
from .run_files import TOKENS
from .settings import Corpus, Settings
from .token_files import TokenFile, compute_fingerprint

MAX_VOCABULARY = 2**20
_HEADER_BYTES = 128


def is_token_file(path: Path, settings: Settings) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".npy", ".bin") or (settings.token_dtype is not None and suffix not in texts.TEXT_SUFFIXES)


def prepare_corpus(
    settings: Settings, files: Sequence[Path], tokenizer: PreTrainedTokenizerBase | None, directory: Path
) -> Corpus:
    """Tokenize text files into `directory`. Token files are validated and stay where they are."""
    token_paths = [file for file in files if is_token_file(file, settings)]
    text_paths = [file for file in files if not is_token_file(file, settings)]
    if token_paths and text_paths:
        raise UserError(f"{token_paths[0]} holds tokens and {text_paths[0]} holds text: give one kind")
    if text_paths:
        if settings.token_dtype:
            raise UserError(f"--token-dtype applies to raw token files, and {text_paths[0]} holds text")
        vocabulary_size = len(tokenizer) if tokenizer else 256
        dtype = np.min_scalar_type(vocabulary_size - 1)
        _write_tokens(text_paths, settings.text_field, tokenizer, directory / TOKENS, dtype)
        names, arrays = [TOKENS], [TokenFile(directory / TOKENS, None)]
    else:
        names, arrays = list(map(str, token_paths)), [TokenFile(path, settings.token_dtype) for path in token_paths]
        limit = len(tokenizer) if tokenizer else MAX_VOCABULARY
        max_token = max(array.find_max_token(limit) for array in arrays)
        vocabulary_size = limit if tokenizer else max_token + 1
    if sum(len(array) // (settings.length + 1) for array in arrays) <= settings.batch:
        required = (settings.batch + 1) * (settings.length + 1)
        source = ", ".join(settings.data) or "the default text"
        raise UserError(f"{source}: too short. A batch and a validation sequence need {required:,} tokens")
    return Corpus(names, vocabulary_size, compute_fingerprint(arrays))


def open_corpus(corpus: Corpus, settings: Settings, run: Path) -> list[TokenFile]:
    arrays = [TokenFile(run / name, settings.token_dtype) for name in corpus.arrays]
    if compute_fingerprint(arrays) != corpus.fingerprint:
        raise UserError(f"{', '.join(settings.data) or TOKENS}: the tokens have changed since {run} began")
    return arrays


def create_byte_tokenizer() -> PreTrainedTokenizerBase:
    """Create a tokenizer in which each UTF-8 byte is one token."""
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def _encode_file(
    path: Path, text_field: str | None, tokenizer: PreTrainedTokenizerBase | None
) -> Iterator[Sequence[int]]:
    """The tokenizer's end token follows each document. If there is none, a newline follows each record."""

    def encode_text(text: str) -> Sequence[int]:
        if tokenizer is None:
            return bytearray(text.encode())
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    separator: Sequence[int] = encode_text("\n") if texts.has_records(path, text_field) else []
    if tokenizer and tokenizer.eos_token_id is not None:
        separator = [tokenizer.eos_token_id]
    for document in texts.read_documents(path, text_field):
        yield from map(encode_text, document)
        yield separator


def _write_tokens(
    paths: list[Path], text_field: str | None, tokenizer: PreTrainedTokenizerBase | None, target: Path, dtype: np.dtype
) -> None:
    with target.open("wb") as output:
        output.seek(_HEADER_BYTES)
        for path in paths:
            for tokens in _encode_file(path, text_field, tokenizer):
                output.write(np.asarray(tokens, dtype).tobytes())
        token_count = (output.tell() - _HEADER_BYTES) // dtype.itemsize
        if token_count == 0:
            raise UserError(f"{paths[0]} is empty" + (", as are the other files" if len(paths) > 1 else ""))
        output.seek(0)
        header = {"descr": dtype.str, "fortran_order": False, "shape": (token_count,)}
        np.lib.format.write_array_header_1_0(output, header)
