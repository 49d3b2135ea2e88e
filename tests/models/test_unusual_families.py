"""Families whose checkpoints or forward passes handle the linear layers' weights in unusual ways."""

import pytest
import torch
from hf_models import make_tokens, transformers
from small_configs import build_small_model, compute_logits, get_auto_class

import mxnorm

pytestmark = pytest.mark.filterwarnings("ignore:mxnorm.convert quantises only")


@pytest.mark.parametrize(
    "model_type",
    [
        "sarvam_moe",  # its original format concatenates q, k and v
        "rwkv",  # its model rescales its blocks' weights
        "minicpmv4_6",  # its projector is a list of modules
    ],
)
def test_a_frozen_model_calls_its_layers_and_loads_again(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    model, called = mxnorm.freeze(mxnorm.convert(build_small_model(model_type), norm="rms")), set()
    layers = {module for module in model.modules() if isinstance(module, mxnorm.nn.Linear)}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    expected = compute_logits(model, make_tokens())
    assert called == layers
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(get_auto_class(model_type).from_pretrained(tmp_path), make_tokens()), expected)
