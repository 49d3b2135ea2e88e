"""Real hidden states, whose outlier channels Gaussian inputs lack.

The package's recording holds the inputs and weights of seven norms of HuggingFaceTB/SmolLM2-135M (Apache-2.0) on one
sentence. MXNORM_HIDDEN_STATES names a larger recording, made with record_hidden_states.py.

data/smollm2_layer.pt holds the input, weight and output gradient of one of its layers on 96 tokens of mxnorm's docs.
MXNORM_LAYER_TENSORS names a larger recording, made with benchmarks/fixup_rate.py.
"""

import os
from pathlib import Path

import pytest
import torch
from layer_model import check_layer, make_layer
from support import DEVICE, FORMAT_NAMES, NORMS, check_norm_quantize, format_test_id, get_best_layout

import mxnorm
from mxnorm.bench.recorded import load_hidden_states

HIDDEN_STATES = os.environ.get("MXNORM_HIDDEN_STATES")
LAYER_TENSORS = os.environ.get("MXNORM_LAYER_TENSORS", Path(__file__).parents[1] / "data" / "smollm2_layer.pt")


@pytest.mark.parametrize("norm", NORMS, ids=format_test_id)
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_kernels_equal_the_reference(kernels, format, norm):
    options = {"norm": norm, "format": format, "eps": 1e-5, "layout": get_best_layout(format)}
    recording = torch.load(HIDDEN_STATES, weights_only=True) if HIDDEN_STATES else load_hidden_states()
    for x, weight in recording.values():
        q = check_norm_quantize(x.to(DEVICE), weight.to(DEVICE), **options).rowwise
        if q.tensor_scale is not None:
            with mxnorm.backend("reference"):
                assert q.tensor_scale.item() == mxnorm.norm_quantize(x, weight, **options).rowwise.tensor_scale


@pytest.mark.parametrize("norm", [None, "rms", "mx"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_layers_stay_within_the_error_bound(kernels, format, norm):
    for x, weight, grad in torch.load(LAYER_TENSORS, weights_only=True).values():
        layer = make_layer(x.shape[1], len(weight), norm, format, bias=False)
        layer.weight.data.copy_(weight)
        check_layer(layer, x.to(DEVICE, torch.float32), grad.to(DEVICE, torch.float32))
