"""mxnorm train with --config and --pretrained, and under benchmarks/norm_gradients.py."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch._functorch.config
from hf_models import make_small_config, make_small_model, transformers
from train_support import SMALLEST, TEXT, invoke_command, read_losses

import mxnorm
import mxnorm.hf
from mxnorm.train.corpus import create_byte_tokenizer
from mxnorm.train.settings import Settings


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "squares.txt").write_text(TEXT, encoding="utf-8")
    return path


def create_config(family, **changes):
    config = make_small_config(family)
    config.update({"vocab_size": 256, **changes})
    return config


def save_model(model, directory):
    model.save_pretrained(directory)
    create_byte_tokenizer().save_pretrained(directory)
    return directory


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def get_mx_powers(model):
    return {name: module.norm.p for name, module in model.named_modules() if isinstance(module, mxnorm.nn.MXNorm)}


def test_a_config_with_dropout_and_tied_weights_trains_and_resumes(text, tmp_path, monkeypatch):
    create_config("gemma", attention_dropout=0.5).to_json_file(config := tmp_path / "small.json")
    arguments = ["train", text, *SMALLEST, "--steps", 3, "--save-every", 1, "--config", config, "--out"]
    complete = tmp_path / "complete"
    assert "small-mx2-mxfp8" in invoke_command(*arguments, complete)
    model = load_model(complete / "model")
    assert model.config.model_type == "gemma" and list(get_mx_powers(model).values()) == [2] * 4
    assert model.lm_head.weight is model.model.embed_tokens.weight

    compute_lr = Settings.compute_lr

    def fail_at_step_two(settings, step):
        if step == 2:
            raise OSError("stopped by the test")
        return compute_lr(settings, step)

    with monkeypatch.context() as patch:
        patch.setattr(Settings, "compute_lr", fail_at_step_two)
        invoke_command(*arguments, resumed := tmp_path / "resumed", exit_code=1)
    config.unlink()
    invoke_command("train", "--out", resumed, "--resume", "--device", "cpu")
    assert read_losses(resumed) == read_losses(complete)


@pytest.mark.parametrize("norm", ["rms", mxnorm.Norm("mx", p=1)], ids=["rms", "mx"])
def test_a_pretrained_model_keeps_its_weights_and_norms(text, tmp_path, norm):
    model = mxnorm.convert(make_small_model(config=create_config("llama")), norm=norm, skip=["*.0.input_layernorm"])
    source, run = save_model(model, tmp_path / "source"), tmp_path / "run"
    invoke_command("train", text, *SMALLEST, "--pretrained", source, "--out", run)
    trained = load_model(run / "model")
    assert get_mx_powers(trained) == get_mx_powers(model) and len(get_mx_powers(model)) == (0 if norm == "rms" else 3)
    # AdamW's first step moves a weight by at most the learning rate, plus its decay.
    changes = [(trained.get_parameter(name) - weight).abs().max().item() for name, weight in model.named_parameters()]
    assert max(changes) == pytest.approx(2e-5, rel=0.1)
    assert json.loads((run / "run.json").read_text())["settings"]["tokenizer"] == str(source)


def test_an_explicit_norm_replaces_the_pretrained_one(text, tmp_path):
    source = save_model(make_small_model(config=create_config("llama")), tmp_path / "source")
    invoke_command("train", text, *SMALLEST, "--pretrained", source, "--norm", "mx", "--out", tmp_path / "run")
    assert list(get_mx_powers(load_model(tmp_path / "run/model")).values()) == [2] * 4


def test_unusable_models_are_refused(text, tmp_path):
    make_small_model().save_pretrained(source := tmp_path / "source")
    frozen = save_model(mxnorm.freeze(mxnorm.convert(make_small_model(), norm="rms")), tmp_path / "frozen")
    np.save(tokens := tmp_path / "tokens.npy", np.arange(999) % 51)
    for arguments, exit_code, message in (
        ([text, "--config", source], 1, "vocabulary of 256"),
        ([tokens, "--pretrained", source], 1, "vocabulary of 51"),
        ([text, "--pretrained", source], 1, "Pass --tokenizer"),
        ([text, "--pretrained", frozen], 1, "is frozen"),
        ([text, "--config", text], 1, "is not a causal language model's config"),
        ([text, "--config", source, "--length", 10**6], 1, "--length must be at most"),
        ([text, "--config", source, "--layers", 1], 2, "--layers"),
        ([text, "--config", source, "--pretrained", source], 2, "mutually exclusive"),
        ([text, "--pretrained", source, "--p", 1], 2, "--norm mx"),
    ):
        assert message in invoke_command("train", *SMALLEST, *arguments, "--out", tmp_path / "run", exit_code=exit_code)
        assert not (tmp_path / "run").exists()


def test_the_norm_gradients_benchmark_changes_only_the_backward_pass(text, tmp_path, monkeypatch):
    options = [text, *SMALLEST, "--steps", 2, "--layers", 1, "--format", "mxfp8", "--out"]
    invoke_command("train", *options, tmp_path / "straight_through")
    script = str(Path(__file__).parents[2] / "benchmarks" / "norm_gradients.py")
    monkeypatch.setattr(sys, "argv", [script, *map(str, options), str(tmp_path / "exact")])
    with torch._functorch.config.patch(enable_autograd_cache=False), pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(script, run_name="__main__")
    (first, second), (exact_first, exact_second) = (
        read_losses(tmp_path / name) for name in ("straight_through", "exact")
    )
    assert exact_first == first and exact_second != second
