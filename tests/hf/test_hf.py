"""Saving and loading converted models with Transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hf_models import FAMILIES, make_small_config, make_small_model, make_tokens, run_model, transformers

import mxnorm
import mxnorm.hf
from mxnorm import Format, Norm, Recipe

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("family", FAMILIES)
def test_round_trip(family, tmp_path):
    recipe = Recipe("mxfp8", Format.get("mxfp4", rounding="even"), None)
    model = mxnorm.convert(make_small_model(family), norm=Norm("mx", 1, 16), recipe=recipe, skip=["*.1.mlp.down_proj"])
    for directory in ("first", "second"):
        model.save_pretrained(tmp_path / directory)
        loaded = load(tmp_path / directory)
        assert torch.equal(run_model(loaded), run_model(model))
        assert [row[:4] for row in mxnorm.describe(loaded)] == [row[:4] for row in mxnorm.describe(model)]
        model = loaded
    assert model.half().float().dtype == torch.float32
    assert (tmp_path / "first/config.json").read_text() == (tmp_path / "second/config.json").read_text()


def test_without_this_package_mxnorm_does_not_load(tmp_path):
    model = make_small_model()
    for norm in ("mx", "rms"):
        mxnorm.convert(model, norm=norm).save_pretrained(tmp_path / norm)
    program = """
import sys, transformers
for loader in (transformers.AutoModelForCausalLM, transformers.AutoModel, transformers.LlamaForCausalLM):
    try:
        loader.from_pretrained(sys.argv[1] + "/mx")
    except ValueError as error:
        print(error)
print(type(transformers.AutoModel.from_pretrained(sys.argv[1] + "/rms")).__name__)
"""
    lines = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).splitlines()
    assert ["needs the mxnorm package" in line for line in lines[:3]] == [True] * 3
    assert lines[3:] == ["LlamaModel"]


def test_a_config_without_its_record_stays_locked(tmp_path):
    """Transformers' warning tells users to delete quantization_config."""
    mxnorm.convert(make_small_model(), norm="mx").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    with pytest.raises(ValueError, match="needs the mxnorm package"):
        load(tmp_path)
    config["quantization_config"]["version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="saved by a newer mxnorm"):
        load(tmp_path)


def test_stored_version_1_opens():
    """The directory was written by mxnorm 0.2.0. It must never be written again."""
    directory = Path(__file__).parents[1] / "data" / "hf_v1"
    model = load(directory)
    block = model.model.layers[0]
    assert (block.input_layernorm.norm, block.mlp.up_proj.recipe) == (Norm("mx", p=1), Recipe.get("nvfp4"))
    assert type(block.mlp.down_proj) is torch.nn.Linear and run_model(model).isfinite().all()


@pytest.mark.parametrize("part", [lambda m: m.model, lambda m: m.model.layers[1]], ids=["base", "layer"])
def test_converting_a_part_is_recorded_in_the_whole(part, tmp_path):
    model = make_small_model()
    mxnorm.convert(part(model), norm="mx")
    model.save_pretrained(tmp_path)
    assert torch.equal(run_model(load(tmp_path)), run_model(model))


def test_a_model_that_shared_the_config_is_untouched(tmp_path):
    config = make_small_config("llama")
    first, second = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config).eval()
    mxnorm.convert(first, norm="mx")
    assert first.config is first.model.config is first.model.layers[0].self_attn.config
    second.save_pretrained(tmp_path)
    assert "mxnorm" not in (tmp_path / "config.json").read_text()


def test_a_config_whose_quantization_config_is_null(tmp_path):
    model = make_small_model()
    model.config.quantization_config = None
    mxnorm.convert(model, norm="mx").save_pretrained(tmp_path)
    assert torch.equal(run_model(load(tmp_path)), run_model(model))


def test_converted_back_it_saves_as_a_plain_model(tmp_path):
    mxnorm.convert(make_small_model(), norm="mx").save_pretrained(tmp_path)
    mxnorm.convert(load(tmp_path), norm="rms", recipe=None, force=True).save_pretrained(tmp_path / "plain")
    assert "mxnorm" not in (tmp_path / "plain/config.json").read_text()


def test_another_head_and_dtype(tmp_path):
    mxnorm.convert(make_small_model(), norm="mx").save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert isinstance(model.model.layers[1].input_layernorm, mxnorm.nn.MXNorm) and type(model.score) is torch.nn.Linear
    assert model(make_tokens()).logits.dtype == torch.bfloat16
    assert isinstance(transformers.AutoModel.from_pretrained(tmp_path).layers[0].mlp.up_proj, mxnorm.nn.Linear)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128"])
def test_a_frozen_model(recipe, tmp_path):
    model = mxnorm.freeze(mxnorm.convert(make_small_model("qwen2"), norm="mx", recipe=recipe))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.model.layers[0].mlp.up_proj.is_frozen and torch.equal(run_model(loaded), run_model(model))
    assert loaded.generate(make_tokens()[:1, :3], min_new_tokens=2, max_new_tokens=2).shape == (1, 5)


def test_a_rebased_model(tmp_path):
    config = make_small_config("llama")
    config.intermediate_size = 128
    model = mxnorm.freeze(mxnorm.convert(make_small_model(config=config), norm="rms"))
    mxnorm.freeze(model, rebase=True).save_pretrained(tmp_path)
    loaded = load(tmp_path)
    mlp, saved = loaded.model.layers[1].mlp, model.model.layers[1].mlp
    assert torch.equal(mlp.down_proj.weight.base, saved.down_proj.weight.base) and not mlp.up_proj.weight.is_rebased
    assert torch.equal(run_model(loaded), run_model(model))


def test_merged_lora_converted_after_wrapping(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    merged = mxnorm.convert(peft.get_peft_model(make_small_model(), config), norm="mx").merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert torch.equal(run_model(load(tmp_path)), run_model(merged))


@pytest.mark.parametrize("family", FAMILIES)
def test_trainer_on_a_loaded_model(family, tmp_path):
    pytest.importorskip("accelerate")
    mxnorm.convert(make_small_model(family), norm="mx").save_pretrained(tmp_path / "start")
    model = load(tmp_path / "start")
    before = model(make_tokens(), labels=make_tokens()).loss
    options = {"max_steps": 3, "learning_rate": 3e-3, "use_cpu": True, "report_to": [], "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(tmp_path, save_steps=3, disable_tqdm=True, **options)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in make_tokens()]).train()
    assert model.eval()(make_tokens(), labels=make_tokens()).loss < before - 0.1
    assert torch.equal(run_model(load(tmp_path / "checkpoint-3")), run_model(model))
