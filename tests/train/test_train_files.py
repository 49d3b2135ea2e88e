"""mxnorm train: it loses none of the user's files, and runs no code from a checkpoint."""

import errno
import io
import json
import os
import pickle
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from train_support import (
    SMALLEST,
    TEXT,
    copy_stored_run,
    invoke_command,
    read_files,
    read_losses,
    run_processes,
    train_one_step,
)

pytest.importorskip("transformers")


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "squares.txt").write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def run(text, tmp_path):
    train_one_step(text, "--out", tmp_path / "run")
    return tmp_path / "run"


def resume_run(run, *options, exit_code=0):
    return invoke_command("train", "--out", run, "--resume", "--device", "cpu", *options, exit_code=exit_code)


def add_user_files(run, *names):
    for name in names:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("the user's")
    return {run / name: b"the user's" for name in names}


@pytest.mark.parametrize("version", [1, 2])
def test_stored_runs_compare_and_resume(tmp_path, version):
    run = copy_stored_run(version, tmp_path / "run")
    user_files, description = add_user_files(run, "checkpoints/2/notes"), (run / "run.json").read_bytes()
    assert "unfinished" in invoke_command("compare", run)
    resume_run(run)
    assert read_losses(run) == pytest.approx(json.loads((run / "expected.json").read_text()), rel=1e-3)
    assert read_files(run / "checkpoints/2") == user_files and (run / "run.json").read_bytes() == description
    assert " finished" in invoke_command("compare", run) and (run / "model/model.safetensors").exists()


def test_overwrite_refuses_another_tools_directory(text, tmp_path):
    add_user_files(other := tmp_path / "other", "results.csv")
    (other / "run.json").write_text('{"version": 1}')
    before = read_files(tmp_path)
    assert "not a run" in train_one_step(text, "--out", other, "--overwrite", exit_code=1)
    assert read_files(tmp_path) == before and len(list(other.iterdir())) == 2


@pytest.mark.parametrize("has_manifest", [True, False])
def test_overwrite_deletes_only_the_files_that_the_run_wrote(text, tmp_path, has_manifest):
    run = copy_stored_run(2, tmp_path / "run")
    if has_manifest:
        resume_run(run)
    user_files = add_user_files(run, "notes", "model/README.md", "checkpoints/2/notes", "checkpoints/99/notes")
    user_files |= read_files(copy_stored_run(1, run / "nested"))
    train_one_step(text, "--out", run, "--overwrite")
    assert user_files.items() <= read_files(run).items()
    assert len(read_losses(run)) == 1 and list(run.glob("checkpoints/*/.metadata")) == [run / "checkpoints/1/.metadata"]


def test_resuming_a_finished_run_keeps_additions_and_edits(run):
    add_user_files(run, "model/README.md", "model/generation_config.json")
    before = read_files(run / "model")
    resume_run(run)
    assert read_files(run / "model") == before


def test_export_does_not_replace_a_users_file(tmp_path):
    run = copy_stored_run(2, tmp_path / "run")
    train_one_step(copy_stored_run(1, tmp_path / "data") / "tokens.npy", "--out", run, "--overwrite")
    user_files = add_user_files(run, "model/tokenizer.json")
    (text := tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    assert "tokenizer.json was not written by" in train_one_step(text, "--out", run, "--overwrite", exit_code=1)
    assert read_files(run / "model") == user_files


def test_outputs_cannot_name_an_input(text, run, tmp_path):
    os.link(text, link := tmp_path / "hard-link.json")
    (plot := tmp_path / "link.svg").symlink_to(run / "log.jsonl")
    before, new_run = read_files(tmp_path), ["train", text, *SMALLEST, "--out", tmp_path / "new"]
    model = [run / "model", "--text", text, "--tokens", 16, "--format", "mxfp8"]
    for arguments in (
        [*new_run, "--json", text],
        [*new_run, "--json", link],
        [*new_run, "--tokenizer", run / "model", "--json", run / "model/tokenizer.json"],
        ["train", "--out", run, "--resume", "--json", run / "run.json"],
        ["train", "--out", run, "--resume", "--json", text],
        ["compare", run, "--json", run / "log.jsonl"],
        ["compare", run, "--plot", plot],
        ["census", *model, "--csv", run / "model/config.json"],
        ["eval", *model, "--json", run / "model/model.safetensors"],
        ["eval", *model, "--json", run / "model/tokenizer_config.json"],
    ):
        assert "would be overwritten" in invoke_command(*arguments, exit_code=1)
    for name in ("estimator", "bench"):
        assert "--plot" in invoke_command(name, "--json", plot, "--plot", plot, exit_code=2)
    assert read_files(tmp_path) == before


def test_a_second_trainer_is_refused(text, tmp_path, monkeypatch):
    run, step, outputs = tmp_path / "run", torch.optim.AdamW.step, []

    def start_second_trainer(optimizer):
        monkeypatch.setattr(torch.optim.AdamW, "step", step)
        outputs.append(resume_run(run, exit_code=1))
        outputs.append(train_one_step(text, "--out", run, "--overwrite", exit_code=1))
        return step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", start_second_trainer)
    train_one_step(text, "--out", run, "--steps", 2)
    assert ["is in use by another" in output for output in outputs] == [True, True] and len(read_losses(run)) == 2


def test_nodes_without_a_shared_directory_are_refused(text, tmp_path):
    """The ranks have different working directories, so the relative --out differs as it would on two local disks."""
    program = """
import functools, os, sys, torch.distributed as dist
from mxnorm.cli import app
_, directory, rank, *arguments = sys.argv
os.chdir(f"{directory}/{rank}")
os.environ.update(RANK=rank, WORLD_SIZE="2")
sys.stderr = open("errors", "w", buffering=1)
store = f"file://{directory}/store"
dist.init_process_group = functools.partial(dist.init_process_group, init_method=store, rank=int(rank), world_size=2)
app(arguments)
"""
    for rank in "01":
        (tmp_path / rank).mkdir()
    arguments = ["train", text, *SMALLEST, "--out", "run"]
    assert run_processes(program, [tmp_path, 0, *arguments], [tmp_path, 1, *arguments]) == [1, 1]
    for rank in "01":
        assert "all nodes share: rank 1 cannot see" in (tmp_path / rank / "errors").read_text()
    assert not list(tmp_path.glob("*/run"))


def test_only_the_wait_for_rank_zero_has_a_long_timeout(text, tmp_path, monkeypatch):
    timeouts = {}

    def create_group(backend, timeout):
        timeouts[backend] = timeout
        raise OSError("stopped by the test")

    monkeypatch.setenv("WORLD_SIZE", "2")
    for name, value in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, timeout: timeouts.update({backend: timeout}))
    monkeypatch.setattr(dist, "new_group", create_group)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    train_one_step(text, "--out", tmp_path / "run", "--device", "cuda", exit_code=1)
    assert timeouts["cpu:gloo,cuda:nccl"] <= timedelta(minutes=10) and timeouts["gloo"] >= timedelta(hours=6)


@pytest.mark.parametrize("location", ["metadata", "value"])
def test_a_checkpoint_runs_no_code(tmp_path, location):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    checkpoint = copy_stored_run(2, tmp_path / "run") / "checkpoints/2"
    metadata = CreatesDirectory()
    if location == "value":
        torch.save(CreatesDirectory(), payload := io.BytesIO())
        (checkpoint / "__1_0.distcp").write_bytes(payload.getvalue())
        metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
        (entry,) = (entry for index, entry in metadata.storage_data.items() if index.fqn == "version")
        entry.relative_path, entry.offset, entry.length = "__1_0.distcp", 0, len(payload.getvalue())
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "would run code" in resume_run(tmp_path / "run", exit_code=1)
    assert not (tmp_path / "executed").exists()


def test_out_may_be_a_mount_point(text, tmp_path, monkeypatch):
    """As on a mount point, the directory cannot be renamed, and nothing can be renamed into it from outside."""
    ((volume := tmp_path / "volume") / "lost+found").mkdir(parents=True)

    def rename_within_volume(source, target, rename=os.replace):
        if volume not in Path(source).parents or volume not in Path(target).parents:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_within_volume)
    monkeypatch.setattr(os, "replace", rename_within_volume)
    train_one_step(text, "--out", volume)
    train_one_step(text, "--out", volume, "--overwrite", "--steps", 2)
    assert len(read_losses(volume)) == 2 and (volume / "model/model.safetensors").exists()


def test_a_failed_export_is_reported_and_can_be_resumed(run):
    """A limit on file size makes writes fail as on a full disk."""
    resource, expected = pytest.importorskip("resource"), read_files(run / "model")
    shutil.rmtree(run / "model")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, hard_limit))
    try:
        output = resume_run(run, exit_code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert "model cannot be written" in output and "--resume" in output and not read_files(run / "model")
    resume_run(run)
    assert read_files(run / "model") == expected
