"""Converts, freezes, saves and loads a small random model of each of many Transformers types."""

import copy
import re

import pytest
import torch
from layer_model import compute_relative_error

import mxnorm

transformers = pytest.importorskip("transformers")

from small_configs import VOCABULARY_SIZE, build_small_model, compute_logits, get_auto_class  # noqa: E402

import mxnorm.hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:mxnorm.convert quantises only")

FUSED_TYPES = [
    *("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text", "gemma4_text", "smollm3"),
    *("granite", "glm", "glm4", "helium", "ernie4_5", "seed_oss", "arcee", "apertus", "nanochat", "vaultgemma"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss", "olmoe", "granitemoe", "glm4_moe"),
    *("mamba", "jamba", "lfm2", "t5"),
    *("gemma3", "llama4", "qwen2_vl", "qwen3_vl", "qwen3_5", "llava", "mistral3"),
]
# LayerNorm, or an RMSNorm after each sublayer
UNFUSED_TYPES = ["gpt2", "opt", "bart", "gpt_neox", "phi", "cohere", "starcoder2", "stablelm", "olmo2", "exaone4"]
# Their linear layers are of a subclass of torch.nn.Linear.
REFUSED_TYPES = ["falcon"]


def build_fake_quantized_twin(original, converted, format):
    """Return the original with a rounding of each converted layer's weight and input, and no other change."""
    twin = copy.deepcopy(original)
    for layer, converted_layer in zip(twin.modules(), converted.modules(), strict=True):
        if hasattr(converted_layer, "is_frozen"):
            weight = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.T
            weight.copy_(mxnorm.fake_quantize(weight, format))
            layer.register_forward_pre_hook(lambda _, inputs: mxnorm.fake_quantize(inputs[0], format))
    return twin


def list_converted_layers(model):
    patterns = [re.escape(row.name).replace(r"\*", r"\d+") for row in mxnorm.describe(model) if row.converted]
    return [module for name, module in model.named_modules() if re.fullmatch("|".join(patterns), name)]


def check_earlier_logits_are_kept(model, tokens, logits):
    changed = tokens.clone()
    changed[0, 6:], changed[1] = tokens[0, 6:].flip(0), tokens[1].flip(0)
    actual = compute_logits(model, changed)
    assert not torch.equal(actual[0, 6:], logits[0, 6:])
    return actual[0, :6], logits[0, :6]


@pytest.mark.parametrize("model_type", FUSED_TYPES + UNFUSED_TYPES)
def test_family(model_type, tmp_path):
    original, tokens = build_small_model(model_type), torch.randint(3, VOCABULARY_SIZE, (2, 12))
    original_logits = compute_logits(original, tokens)
    is_original_causal = torch.equal(*check_earlier_logits_are_kept(original, tokens, original_logits))
    unquantized = mxnorm.convert(copy.deepcopy(original), norm="rms", recipe=mxnorm.Recipe(None, None, None))
    assert compute_relative_error(compute_logits(unquantized, tokens), original_logits.double()) < 1e-5
    for recipe in ("mxfp8", "nvfp4"):
        model = mxnorm.convert(copy.deepcopy(original), norm="rms", recipe=recipe)
        layers, called = list_converted_layers(model), set()
        layers = [layer for layer in layers if type(layer).__module__.startswith("mxnorm.")]
        for layer in layers:
            layer.register_forward_hook(lambda module, *_, called=called: called.add(module))
        logits = compute_logits(model, tokens)
        assert called == set(layers)
        # The twin's rounding errors are of the same size. They differ in NVFP4, whose second-level scales differ.
        twin_logits = compute_logits(build_fake_quantized_twin(original, model, recipe), tokens)
        assert (
            0
            < compute_relative_error(logits, original_logits.double())
            < 1.5 * compute_relative_error(twin_logits, original_logits.double())
        )
        assert any(isinstance(layer, mxnorm.nn.RMSNorm) for layer in layers) == (model_type in FUSED_TYPES)

        for stage in ("converted", "frozen"):
            assert torch.equal(compute_logits(model, tokens), logits)
            actual, expected = check_earlier_logits_are_kept(model, tokens, logits)
            # Unquantised experts multiply matrices whose sizes depend on all the tokens, which changes the last bits.
            torch.testing.assert_close(actual, expected, **{"rtol": 0, "atol": 0} if is_original_causal else {})
            model.save_pretrained(tmp_path / recipe / stage)
            loaded = get_auto_class(model_type).from_pretrained(tmp_path / recipe / stage)
            assert torch.equal(compute_logits(loaded, tokens), logits)
            mxnorm.freeze(model)


@pytest.mark.parametrize("model_type", FUSED_TYPES)
def test_every_fused_norm_has_the_declared_consumers(model_type):
    """With MXNorm, a layer that shares its norm's output folds the norm weight, and records so when it is called."""
    model, tokens = build_small_model(model_type), torch.randint(3, VOCABULARY_SIZE, (2, 12))
    frozen = mxnorm.freeze(copy.deepcopy(mxnorm.convert(model, norm="mx", recipe="mxfp4")))
    layers = [module for module in model.modules() if isinstance(module, mxnorm.nn.Linear)]
    declared = [layer.input_norms for layer in layers]
    logits = compute_logits(model, tokens)
    assert [layer.input_norms for layer in layers] == declared
    assert torch.equal(compute_logits(frozen, tokens), logits)


@pytest.mark.parametrize("model_type", REFUSED_TYPES)
def test_refused_family(model_type):
    with pytest.raises(ValueError, match=r"FalconLinear may compute something else than torch\.nn\.Linear"):
        mxnorm.convert(build_small_model(model_type), norm="rms")
