"""The saved model is the one in memory, and loading verifies its frozen tensors."""

import copy
import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hf_models import make_small_model, make_tokens, run_model, transformers
from safetensors.torch import load_file, save_file
from small_configs import build_small_model, compute_logits

import mxnorm
import mxnorm.hf

load = transformers.AutoModelForCausalLM.from_pretrained
PREFIX = "model.layers.1.mlp.down_proj.weight"


def insert_mxnorm(model):
    norm = mxnorm.nn.MXNorm(64, eps=0.1, p=1, weight_offset=0.5)
    model.model.norm, model.model.layers[0].input_layernorm = norm, mxnorm.nn.RMSNorm(64, elementwise_affine=False)


def convert_after_gc_freeze(model):
    gc.freeze()
    try:
        mxnorm.convert(model.model, norm="mx")
    finally:
        gc.unfreeze()


CHANGES = {
    "recipe": lambda model: setattr(model.model.layers[0].mlp.down_proj, "recipe", "mxfp4"),
    "one frozen layer": lambda model: mxnorm.freeze(mxnorm.convert(model, norm="mx").model.layers[1].mlp.up_proj),
    "head": lambda model: mxnorm.convert(model.lm_head, norm="rms", recipe="mxfp4"),
    "frozen tied head": lambda model: mxnorm.freeze(mxnorm.convert(model.lm_head, norm="rms", recipe="mxfp4")),
    "inserted norms": insert_mxnorm,
    "gc.freeze": convert_after_gc_freeze,
    "unfrozen": lambda model: mxnorm.unfreeze(mxnorm.freeze(mxnorm.convert(model, norm="mx")).model.layers[0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_convert_is_saved(name, tmp_path):
    model = mxnorm.convert(make_small_model("gemma" if "tied" in name else "llama"), norm="rms")
    CHANGES[name](model)
    model.save_pretrained(tmp_path)
    assert torch.equal(run_model(load(tmp_path)), run_model(model))


def test_a_model_built_from_a_converted_config_saves_as_it_is(tmp_path):
    config = mxnorm.convert(make_small_model(), norm="mx").config
    model = make_small_model(config=config)
    model.save_pretrained(tmp_path)
    assert torch.equal(run_model(load(tmp_path)), run_model(model)) and config.quantization_config


def test_a_norm_inserted_with_no_other_call_is_saved(tmp_path):
    program = """
import sys
from mxnorm.nn import MXNorm
norm = MXNorm(64)
import transformers
config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=50)
model = transformers.LlamaForCausalLM(config)
model.model.norm = norm
model.save_pretrained(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert isinstance(load(tmp_path).model.norm, mxnorm.nn.MXNorm)


@pytest.mark.filterwarnings("ignore:mxnorm.convert quantises only")
@pytest.mark.parametrize("model_type", ["qwen3_5", "llama4"])
def test_the_text_model_of_a_multimodal_checkpoint(model_type, tmp_path):
    model = mxnorm.freeze(mxnorm.convert(build_small_model(model_type), norm="mx"))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert type(loaded) is not type(model)
    assert torch.equal(compute_logits(loaded, make_tokens()), compute_logits(model, make_tokens()))


@pytest.mark.parametrize("is_converted_first", [True, False])
def test_norms_in_modules_to_save(is_converted_first, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    model = make_small_model()
    expected = run_model(mxnorm.convert(copy.deepcopy(model), norm="mx"))
    adapted = peft.get_peft_model(mxnorm.convert(model, norm="mx") if is_converted_first else model, config)
    merged = mxnorm.convert(adapted, norm="mx").merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert torch.equal(run_model(load(tmp_path)), expected)


def change_format(_tensors, config):
    for entry in config["quantization_config"]["modules"]:
        if entry["recipe"] is not None:
            entry["recipe"]["weight"]["element"] = "e5m2"


def remove_frozen_flags(_tensors, config):
    for entry in config["quantization_config"]["modules"]:
        entry["frozen"] = False


CORRUPTIONS = {
    "format": (change_format, r"q_proj\.weight was saved as .* e4m3 .* but the config describes .* e5m2"),
    "not frozen": (remove_frozen_flags, r"has .*\.weight\.codes, but its quantization_config does not list"),
    "no scale": (lambda tensors, _: tensors.pop(f"{PREFIX}.scale"), f"{PREFIX}.scale is missing"),
    "no norm weight": (
        lambda tensors, _: tensors.pop("model.layers.0.input_layernorm.folded_weight"),
        "folded_weight is",
    ),
    "no description": (lambda tensors, _: tensors.pop(f"{PREFIX}._extra_state"), f"{PREFIX} was saved as 'no descr"),
    "shape": (
        lambda tensors, _: tensors.update({f"{PREFIX}.scale": tensors[f"{PREFIX}.scale"][:8]}),
        # Transformers 5.17 loads the tensor as it is, and later releases drop it.
        f"{PREFIX}.scale (is missing from the checkpoint or has the wrong shape|must have shape)",
    ),
    "float codes": (
        lambda tensors, _: tensors.update({f"{PREFIX}.codes": tensors[f"{PREFIX}.codes"].view(torch.float8_e4m3fn)}),
        f"{PREFIX}.codes must have an integer dtype",
    ),
    "signed codes": (
        lambda tensors, _: tensors.update({f"{PREFIX}.codes": tensors[f"{PREFIX}.codes"].view(torch.int8)}),
        f"{PREFIX}.codes must have dtype torch.uint8",
    ),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_loading_verifies_frozen_tensors(name, tmp_path):
    mxnorm.freeze(mxnorm.convert(make_small_model(), norm="mx")).save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    config, (corrupt, message) = json.loads((tmp_path / "config.json").read_text()), CORRUPTIONS[name]
    corrupt(tensors, config)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", ["llama", "opt"])
def test_a_model_frozen_by_0_5_1_reproduces_its_logits(name):
    """The directories were written by mxnorm 0.5.1, which could not load OPT's again."""
    directory = Path(__file__).parents[1] / "data" / "hf_frozen_v1" / name
    expected = load_file(directory / "expected.safetensors")["logits"]
    torch.testing.assert_close(run_model(load(directory)), expected)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("is_frozen_first", [False, True])
def test_offloading(is_frozen_first, offload_buffers, tmp_path):
    pytest.importorskip("accelerate")
    model = mxnorm.convert(make_small_model("qwen2"), norm="mx")
    expected = run_model(model)
    (mxnorm.freeze(model) if is_frozen_first else model).save_pretrained(tmp_path / "model")
    device_map = dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.rotary_emb", "model.norm", "lm_head"), "cpu"
    )
    options = {"offload_folder": tmp_path / "offload", "offload_buffers": offload_buffers}
    loaded = mxnorm.freeze(load(tmp_path / "model", device_map=device_map | {"model.layers.1": "disk"}, **options))
    layer = loaded.model.layers[1].mlp.down_proj
    assert torch.equal(run_model(loaded), expected)
    assert layer.weight.codes.is_meta == (offload_buffers or not is_frozen_first)
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(run_model(load(tmp_path / "again")), expected)
    assert torch.equal(run_model(mxnorm.unfreeze(loaded)), run_model(mxnorm.unfreeze(mxnorm.freeze(model))))
    assert layer.weight.is_meta
