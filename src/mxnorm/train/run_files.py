"""The files of a run directory, and which of them the trainer owns. It replaces and deletes no others.

run.json         the stored version, the settings and the corpus
tokens.npy       tokenized text, with tokenizer/ unless tokens are bytes
initial/         the model at step 0, for --config and --pretrained
log.jsonl        one line per step, also in tensorboard/
checkpoints/N/   the latest checkpoint, in torch.distributed.checkpoint's format
model/           the result, for Transformers
.mxnorm-files    the manifest: a JSON list of the files that the trainer wrote

Files are written in a staging directory, added to the manifest, and then renamed. The run directory itself is never
renamed, as it may be a mount point.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..utils.errors import UserError, format_error

DESCRIPTION, LOG, TOKENS = "run.json", "log.jsonl", "tokens.npy"
TOKENIZER, INITIAL_MODEL, MODEL = "tokenizer", "initial", "model"
CHECKPOINTS, TENSORBOARD = "checkpoints", "tensorboard"
MANIFEST, LOCK, STAGING = ".mxnorm-files", ".mxnorm-lock", ".mxnorm-partial"

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja")
_MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json")


def is_run_directory(directory: Path) -> bool:
    """Return whether it has a run.json with the trainer's keys. Other tools use the same file name."""
    try:
        return {"version", "settings", "corpus"} <= json.loads((directory / DESCRIPTION).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def list_owned_files(run: Path) -> list[Path]:
    """Return the existing files that the trainer wrote."""
    if (run / MANIFEST).exists():
        try:
            paths = [Path(name) for name in json.loads((run / MANIFEST).read_bytes())]
        except (ValueError, TypeError) as error:
            raise UserError(f"{run / MANIFEST} is damaged: {error}") from None
    else:
        paths = [path.relative_to(run) for path in _infer_owned_files(run)] if is_run_directory(run) else []
    return [run / path for path in paths if not path.anchor and ".." not in path.parts and (run / path).is_file()]


def list_reserved_files(run: Path) -> list[Path]:
    """Return the paths that no output option may name: the run's files, and those that it has yet to write."""
    return [*list_owned_files(run), *(run / name for name in (DESCRIPTION, LOG, TOKENS, MANIFEST, LOCK, MODEL))]


def _infer_owned_files(run: Path) -> Iterator[Path]:
    """Runs of stored versions 1 and 2 have no manifest, so list the names that those versions wrote."""
    description = json.loads((run / DESCRIPTION).read_bytes())
    patterns = [DESCRIPTION, LOG, f"{TENSORBOARD}/events.out.tfevents.*", f"{MODEL}/model-*-of-*.safetensors"]
    patterns += [f"{MODEL}/{name}" for name in _MODEL_FILES]
    has_tokens, has_tokenizer = description["corpus"]["arrays"] == [TOKENS], description["settings"]["tokenizer"]
    if has_tokens:
        patterns.append(TOKENS)
    if has_tokenizer:
        patterns += [f"{directory}/{name}" for directory in (TOKENIZER, MODEL) for name in _TOKENIZER_FILES]
    elif has_tokens:
        patterns += [f"{MODEL}/tokenizer.json", f"{MODEL}/tokenizer_config.json"]
    # What a killed process left in those versions' staging directories.
    patterns += [f".{MODEL}{STAGING}/*", f"{CHECKPOINTS}/.*{STAGING}/*"]
    for pattern in patterns:
        yield from run.glob(pattern)
    for pattern in (".metadata", "__*.distcp"):
        yield from (path for path in run.glob(f"{CHECKPOINTS}/*/{pattern}") if path.parent.name.isdecimal())


def record_files(run: Path, paths: Iterable[Path]) -> None:
    """Add `paths` to the manifest, and drop the entries whose files no longer exist."""
    names = sorted({path.relative_to(run).as_posix() for path in (*list_owned_files(run), *paths)})
    temporary = run / f"{MANIFEST}{STAGING}"
    temporary.write_text(json.dumps(names, indent=1) + "\n", encoding="utf-8")
    temporary.replace(run / MANIFEST)


def delete_files(run: Path, paths: Iterable[Path]) -> None:
    """Delete `paths` in order, and each directory below `run` that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in path.relative_to(run).parents:
                if parent.name:
                    (run / parent).rmdir()
    record_files(run, [])


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory inside `directory`, and remove it afterwards."""
    staging = reset_staging(directory)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def reset_staging(directory: Path) -> Path:
    """Create an empty staging directory. It is inside `directory`, so that renames stay on one file system."""
    shutil.rmtree(staging := directory / STAGING, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def check_conflicts(run: Path, staging: Path, destination: Path) -> dict[Path, Path]:
    """Return each staged file's target. Raise `UserError` if a target exists and the trainer did not write it."""
    targets = {path: destination / path.relative_to(staging) for path in staging.rglob("*") if path.is_file()}
    owned = set(list_owned_files(run))
    for target in targets.values():
        if os.path.lexists(target) and target not in owned:
            raise UserError(f"{target} was not written by mxnorm train, which needs that name: move it")
    return targets


def publish_files(run: Path, staging: Path, destination: Path, commit_file: str) -> None:
    """Move the staged files to `destination`. `commit_file` moves last, so it exists only if all the others do."""
    targets = check_conflicts(run, staging, destination)
    record_files(run, targets.values())
    for source in sorted(targets, key=lambda path: path == staging / commit_file):
        targets[source].parent.mkdir(parents=True, exist_ok=True)
        source.replace(targets[source])
    shutil.rmtree(staging)


@contextmanager
def report_write_errors(destination: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # On a full disk, safetensors and tokenizers raise errors that are not OSError.
        raise UserError(f"{destination} cannot be written: {format_error(error)}{advice}") from None
