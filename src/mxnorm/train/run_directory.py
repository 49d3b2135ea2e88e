"""Locking, creating and reading a run directory. `run_files` lists its contents."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..utils.errors import UserError, require_module
from . import run_files
from .run_files import CHECKPOINTS, DESCRIPTION, LOCK, LOG, MANIFEST, is_run_directory
from .settings import Corpus, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STORED_VERSION = 3

# One line of log.jsonl. A validation metric that is not finite is null.
LogRecord = dict[str, float]


def find_runs(path: Path) -> list[Path]:
    """Return `path` if it is a run directory, or else the run directories directly inside it."""
    candidates = [path] if is_run_directory(path) else sorted(path.glob("[!.]*"))
    # A run whose run.json is damaged is included, so that reading it reports the damage.
    runs = [run for run in candidates if is_run_directory(run) or all((run / n).exists() for n in (DESCRIPTION, LOG))]
    if not runs:
        raise UserError(f"{path} is not a run of mxnorm train, and holds none")
    return runs


@contextmanager
def lock_run(run: Path) -> Iterator[None]:
    """Create `run` if necessary and lock it. Raise `UserError` if it is locked, or is not empty and not a run."""
    require_module("training", "filelock")
    import filelock

    is_new = not run.exists()
    if not is_new and not is_run_directory(run) and not (run / MANIFEST).exists():
        # The root of an ext4 volume has lost+found.
        names = (path.name for path in run.iterdir() if not path.name.startswith(".mxnorm-"))
        if not run.is_dir() or any(name != "lost+found" for name in names):
            raise UserError(f"--out {run} is not a run directory of mxnorm train or an empty directory")
    run.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"--out {run} is in use by another mxnorm train: stop it, or pass another --out") from None
    try:
        yield
    finally:
        if not is_run_directory(run):
            with suppress(OSError):
                (run / LOCK).unlink()
                if is_new:
                    run.rmdir()
        lock.release()


def create_run(run: Path, settings: Settings, data_files: Sequence[Path]) -> None:
    """Prepare a run, and only then delete the files of the run that it replaces. The caller holds the lock."""
    from .corpus import prepare_corpus
    from .initial_model import check_vocabulary, create_initial_model

    for source in (*data_files, settings.tokenizer, settings.config, settings.pretrained):
        if source and Path(source).exists() and Path(source).resolve().is_relative_to(run):
            raise UserError(f"{source} is inside --out {run}, and could be overwritten")
    with run_files.stage_files(run) as staging:
        model = create_initial_model(settings) if settings.model_source else None
        tokenizer = _load_tokenizer(settings, data_files)
        if tokenizer:
            settings = replace(settings, tokenizer=settings.tokenizer or settings.pretrained)
        corpus = prepare_corpus(settings, data_files, tokenizer, staging)
        if model:
            check_vocabulary(model, settings, corpus.vocabulary)
        with run_files.report_write_errors(run):
            if tokenizer:
                tokenizer.save_pretrained(staging / run_files.TOKENIZER)
            if model:
                model.save_pretrained(staging / run_files.INITIAL_MODEL)
        description = {"version": STORED_VERSION, "settings": asdict(settings), "corpus": corpus._asdict()}
        (staging / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", encoding="utf-8")
        (staging / LOG).touch()

        run_files.check_conflicts(run, staging, run)
        old_files = run_files.list_owned_files(run)
        for metadata in run.glob(f"{CHECKPOINTS}/*/.metadata"):
            if metadata.parent.name.isdecimal() and metadata not in old_files:
                raise UserError(f"{metadata.parent} was not written by this run, and a new run would load it: move it")
        # Delete run.json first, so that a partly deleted run cannot be resumed. The manifest lists the rest.
        run_files.record_files(run, [])
        run_files.delete_files(run, sorted(old_files, key=lambda path: path != run / DESCRIPTION))
        run_files.publish_files(run, staging, run, commit_file=DESCRIPTION)


def _load_tokenizer(settings: Settings, data_files: Sequence[Path]) -> "PreTrainedTokenizerBase | None":
    """Load --tokenizer, or else the pretrained model's, which is optional if the data is already tokenized."""
    from ..utils.texts import load_tokenizer
    from .corpus import is_token_file

    if settings.tokenizer or not settings.pretrained:
        return load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    try:
        return load_tokenizer(settings.pretrained)
    except UserError as error:
        if all(is_token_file(file, settings) for file in data_files):
            return None
        raise UserError(f"{error}. Pass --tokenizer") from None


def read_description(run: Path) -> tuple[Settings, Corpus]:
    try:
        description = json.loads((run / DESCRIPTION).read_text(encoding="utf-8-sig"))
        if description["version"] > STORED_VERSION:
            raise UserError(f"{run} has stored version {description['version']}, from a newer mxnorm")
        return Settings.from_stored(description["settings"]), Corpus(**description["corpus"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{run} is not a run of mxnorm train: {error}") from None


def read_log(run: Path) -> list[LogRecord]:
    """Ignore a last line with no newline, which a killed process may have truncated."""
    path = run / LOG
    try:
        *lines, _ = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else [""]
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def find_latest_checkpoint(run: Path) -> int:
    """Return the step of the latest complete checkpoint, or 0 if there is none."""
    names = (metadata.parent.name for metadata in run.glob(f"{CHECKPOINTS}/*/.metadata"))
    return max((int(name) for name in names if name.isdecimal()), default=0)
