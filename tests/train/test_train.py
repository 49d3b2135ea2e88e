"""mxnorm train and mxnorm compare."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import invoke_cli, needs_gpu
from train_support import TEXT, read_files, run_processes

transformers = pytest.importorskip("transformers")

import mxnorm.hf  # noqa: E402
from mxnorm.train import model, run_directory  # noqa: E402
from mxnorm.train.batches import Batches  # noqa: E402
from mxnorm.train.settings import Settings  # noqa: E402

SHORT = ["--steps", "6", "--batch", "4", "--length", "32", "--save-every", "2", "--eval-every", "3", "--device", "cpu"]

# Runs the command, and dies as under SIGKILL just before the nth call of a function.
KILLED = """
import os, pydoc, sys, torch
from mxnorm.cli import app
torch.set_num_threads(int(sys.argv[4]))
owner, name, calls = pydoc.locate(sys.argv[1]), sys.argv[2], iter(range(int(sys.argv[3]) - 1))
real = getattr(owner, name)
setattr(owner, name, lambda *args, **options: os._exit(9) if next(calls, None) is None else real(*args, **options))
app(sys.argv[5:])
"""


def run_train(*arguments, code=0):
    result = invoke_cli("train", *SHORT, *arguments)
    assert result.exit_code == code and not isinstance(result.exception, Exception), result.output
    return result.output


def read_losses(run):
    return [(line["step"], line["loss"], line.get("validation_loss", 0)) for line in run_directory.read_log(run)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "squares.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def finished_run(text, tmp_path_factory):
    run_train(text, "--out", run := tmp_path_factory.mktemp("runs") / "whole", "--json", run.with_name("summary.json"))
    return run


def test_it_learns_logs_and_exports(finished_run):
    log = run_directory.read_log(finished_run)
    assert log[0]["loss"] == pytest.approx(np.log(256), abs=0.1) and log[-1]["validation_loss"] < 4.6
    assert log[-1].keys() >= {"gradient_norm", "tokens_per_second", "estimate_error"}
    assert json.loads(finished_run.with_name("summary.json").read_text())["state"] == "finished"
    assert [path.name for path in (finished_run / "checkpoints").iterdir()] == ["6"]

    loaded = transformers.AutoModelForCausalLM.from_pretrained(finished_run / "model")
    assert isinstance(loaded.model.layers[0].input_layernorm, mxnorm.nn.MXNorm)
    validation_batch = Batches(
        [np.load(finished_run / "tokens.npy")], run_directory.read_description(finished_run)[0]
    ).get_validation_batch()
    loss = torch.nn.functional.cross_entropy(loaded(validation_batch[:, :-1]).logits.mT, validation_batch[:, 1:])
    assert loss.item() == pytest.approx(log[-1]["validation_loss"], rel=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(finished_run / "model")
    assert tokenizer.encode("Voilà x") == list("Voilà x".encode()) and tokenizer.decode(list("à b".encode())) == "à b"


def test_tensorboard_has_the_losses(finished_run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    actual = events.EventAccumulator(str(finished_run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in actual] == pytest.approx([loss for _, loss, _ in read_losses(finished_run)])


@pytest.mark.parametrize(
    "kill_point",
    [
        ("mxnorm.train.corpus", "compute_fingerprint", 1),
        ("mxnorm.train.loop", "_compute_gradients", 4),
        ("torch.distributed.checkpoint.FileSystemWriter", "finish", 2),
        ("transformers.PreTrainedModel", "save_pretrained", 1),
    ],
    ids=["reading the data", "between checkpoints", "saving", "exporting"],
)
def test_a_killed_run_resumes_to_the_same_losses(text, finished_run, tmp_path, kill_point):
    run = tmp_path / "run"
    arguments = [*kill_point, torch.get_num_threads(), "train", text, *SHORT, "--out", run]
    assert run_processes(KILLED, arguments) == [9]
    if (run / "log.jsonl").exists():
        with (run / "log.jsonl").open("a") as log:
            log.write('{"step": 9, "lo')
    run_train(text, "--out", run, "--resume")
    assert read_losses(run) == read_losses(finished_run)
    assert (run / "model/model.safetensors").read_bytes() == (finished_run / "model/model.safetensors").read_bytes()
    assert not list(tmp_path.rglob("*partial"))


@needs_gpu
def test_a_killed_run_resumes_to_the_same_losses_on_a_gpu(text, tmp_path):
    # Long enough for attention to be split, and in parts, whose gradients must outlive a CUDA graph's next replay
    options = [text, *SHORT, "--device", "cuda", "--length", "1024", "--micro-batch", "2"]
    run_train(*options, "--out", tmp_path / "whole")
    arguments = ["mxnorm.train.loop", "_compute_gradients", 4, 1, "train", *options, "--out", tmp_path / "killed"]
    assert subprocess.run([sys.executable, "-c", KILLED, *map(str, arguments)], capture_output=True).returncode == 9
    run_train(*options, "--out", tmp_path / "killed", "--resume")
    assert read_losses(tmp_path / "killed") == read_losses(tmp_path / "whole")


def test_layers_sets_the_layer_count_and_cannot_change_on_resuming(text, tmp_path):
    assert "tiny-1layers-mx2-mxfp8" in run_train(text, "--out", tmp_path / "run", "--layers", 1, "--steps", 1)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run/model").num_hidden_layers == 1
    error_message = run_train(text, "--out", tmp_path / "run", "--layers", 3, "--steps", 1, "--resume", code=1)
    assert "began with layers 1" in error_message


def test_two_processes_match_one_and_their_checkpoint_resumes_in_one(text, finished_run, tmp_path):
    script, run = tmp_path / "killed.py", tmp_path / "run"
    script.write_text(KILLED)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = [script, "mxnorm.train.loop", "_compute_gradients", 5, 1, "train", text, *SHORT, "--out", run]
    subprocess.run([*launch, *map(str, arguments)], capture_output=True, timeout=600)
    assert run_directory.find_latest_checkpoint(run) == 4
    run_train("--out", run, "--resume")
    # A different summation order changes a few roundings.
    for actual, expected in zip(read_losses(run), read_losses(finished_run), strict=True):
        assert actual == pytest.approx(expected, rel=2e-3)

    shutil.rmtree(run / "model")
    subprocess.run(
        [*launch, "-m", "mxnorm", "train", "--out", run, "--resume", "--device", "cpu"], check=True, timeout=600
    )
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "model").lm_head.weight.shape == (256, 128)


def test_a_run_is_never_overwritten_unasked(text, finished_run, tmp_path):
    run = Path(shutil.copytree(finished_run, tmp_path / "run"))
    (other := tmp_path / "other").mkdir()
    (other / "notes").write_text("mine")
    before = read_files(tmp_path)
    assert "pass --resume, --overwrite" in run_train(text, "--out", run, code=1)
    assert "cannot resume with rms" in run_train(text, "--out", run, "--resume", "--norm", "rms", code=1)
    assert "does not exist" in run_train(tmp_path / "gone.txt", "--out", run, "--overwrite", code=1)
    assert "is inside --out" in run_train(run / "tokens.npy", "--out", run, "--overwrite", code=1)
    assert "not a run directory" in run_train(text, "--out", other, "--overwrite", code=1)
    assert read_files(tmp_path) == before
    run_train(text, "--out", run, "--overwrite", "--norm", "rms", "--format", "bf16")
    assert "mxnorm" not in (run / "model/config.json").read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "does not exist"),
        ("empty.txt", b"", "is empty"),
        ("mark.txt", b"\xef\xbb\xbf", "is empty"),
        ("short.txt", b"a few words", "too short"),
        ("latin.txt", TEXT.encode("latin-1"), "is not UTF-8"),
        ("wide.txt", TEXT.encode("utf-16"), "is not UTF-8"),
        ("text.npy", b"not an array", "cannot be read as a .npy array"),
        ("floats.npy", np.ones(999), "must hold integers"),
        ("negative.npy", -np.ones(999, int), "holds token -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named(tmp_path, name, content, message):
    path = tmp_path / name
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    output = run_train(path, "--out", tmp_path / "run", code=1)
    assert name in output and message in output
    assert set(tmp_path.iterdir()) <= {path}


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--preset", "2b"),
        ("--norm", "layer"),
        ("--p", 3),
        ("--format", "fp8"),
        ("--lr", "nan"),
        ("--steps", 0),
        ("--device", "tpu"),
    ],
)
def test_bad_options_are_named(option, value):
    assert option in run_train(option, value, code=2)


def test_the_same_data_in_other_forms(finished_run, tmp_path):
    (texts := tmp_path / "texts").mkdir()
    for name, part in (("a.md", TEXT[:999]), ("b.md", ""), ("c.md", TEXT[999:]), ("d.rst", "left out")):
        (texts / name).write_text(part, encoding="utf-8-sig", newline="\r\n")
    assert "holds no file that matches --glob *.txt" in run_train(texts, "--out", tmp_path / "a", code=1)
    run_train(texts, "--glob", "*.md", "--out", tmp_path / "a")
    assert read_losses(tmp_path / "a") == read_losses(finished_run)

    np.save(array := tmp_path / "tokens.npy", np.load(finished_run / "tokens.npy").astype(">i4"))
    run_train(array, "--out", tmp_path / "b")
    assert read_losses(tmp_path / "b") == read_losses(finished_run)
    np.save(array, np.load(array)[::-1])
    assert "have changed" in run_train("--out", tmp_path / "b", "--resume", code=1)


def test_a_tokenizer(text, finished_run, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(finished_run / "model")
    tokenizer.add_tokens(["squared"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    run_train(text, "--tokenizer", tmp_path / "tokenizer", "--out", run := tmp_path / "run")
    exported = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert np.load(run / "tokens.npy").tolist() == exported.encode(TEXT + "<end>")
    assert len(exported) == 258


def test_no_pass_repeats_or_meets_a_held_out_sequence():
    settings = Settings.from_options({"length": 4, "batch": 7})
    batches = Batches([np.arange(0, 253), np.arange(1000, 1250)], settings)
    validation_batch = batches.get_validation_batch()[:, 0].tolist()
    seen = torch.cat([batches.get_training_batch(step, 0, 1) for step in range(1, 29)])[:, 0].tolist()
    assert sorted(seen[:98] + validation_batch) == [*range(0, 250, 5), *range(1000, 1250, 5)]
    assert sorted(seen[98:]) == sorted(seen[:98]) and seen[98:] != seen[:98]


@pytest.mark.parametrize("seed", range(40))
def test_batches_sample_the_whole_corpus(seed):
    count = 123_082  # at this size, a strided order clusters some seeds' batches
    batches = Batches([np.arange(count).repeat(2)], Settings.from_options({"length": 1, "batch": 256, "seed": seed}))
    assert len(np.unique(batches.get_training_batch(1, 0, 1)[:, 0] * 64 // count)) > 56


def test_stored_version_2_keeps_its_order():
    stored = json.loads((Path(__file__).parents[1] / "data" / "run_v1" / "run.json").read_text())["settings"]
    batches = Batches([np.arange(1000).repeat(33)], Settings.from_stored(stored | {"shuffled": True}))
    assert [batches.get_training_batch(step, 0, 1)[:, 0].tolist() for step in (1, 300)] == [
        [26, 565, 372, 928],
        [269, 50, 745, 281],
    ]


@pytest.mark.parametrize(
    ("preset", "vocabulary", "billions"), [("125m", 256, 0.128), ("1b", 256, 0.974), ("8b", 128_256, 8.030)]
)
def test_presets_build_on_the_meta_device(preset, vocabulary, billions):
    built = model.build_meta_model(Settings.from_options({"preset": preset}), vocabulary)
    assert round(built.num_parameters() / 1e9, 3) == billions and built.lm_head.weight.is_meta
    assert isinstance(built.model.layers[-1].mlp.down_proj, mxnorm.nn.Linear)


def test_divergence_stops_the_run_and_compare_shows_it(text, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "_$fine$ [b]")
    assert "training diverged at step" in run_train(text, "--out", tmp_path / "diverged", "--lr", 1e30, code=1)
    result = invoke_cli("compare", tmp_path, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    assert result.exit_code == 0, result.output
    assert "_$fine$ [b]" in result.output and "_$fine$ [b]" in (tmp_path / "out.svg").read_text()
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert [run["state"] for run in runs] == ["finished", "diverged"]
    assert runs[0]["validation_loss"] == run_directory.read_log(finished_run)[-1]["validation_loss"]
    assert "is not a run" in invoke_cli("compare", text).output
