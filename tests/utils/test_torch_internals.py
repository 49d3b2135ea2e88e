"""The package on a PyTorch that lacks the private APIs in utils/torch_internals.py."""

import json
import subprocess
import sys

# PyTorch needs these APIs itself, so they are hidden only from the lookup that torch_internals uses.
PROGRAM = """
import io, json, pkgutil, sys
import torch

resolve_name = pkgutil.resolve_name

def hide_private_apis(path):
    if sys._getframe(1).f_globals["__name__"] != "mxnorm.utils.torch_internals":
        return resolve_name(path)
    raise (AttributeError if path.startswith("torch:") else ImportError)(path)

pkgutil.resolve_name = hide_private_apis

import mxnorm
from mxnorm.utils import torch_internals

for name in dir(mxnorm):
    getattr(mxnorm, name)

torch.manual_seed(0)
x = torch.randn(4, 64)

def save_and_load():
    buffer = io.BytesIO()
    torch.save(mxnorm.quantize(x), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True).dequantize()

def compute_x_grad(module):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(module(leaf).sum(), leaf)[0]

features = {
    "quantize": lambda: mxnorm.quantize(x, "nvfp4").dequantize(),
    "norm_quantize": lambda: mxnorm.norm_quantize(x, norm="mx").rowwise.dequantize(),
    "linear": lambda: mxnorm.linear(mxnorm.quantize(x), mxnorm.quantize(x)),
    "save_and_load": save_and_load,
    "RMSNorm": lambda: compute_x_grad(mxnorm.nn.RMSNorm(64)),
    "Linear": lambda: compute_x_grad(mxnorm.nn.Linear(64, 32)),
    "NormLinear": lambda: compute_x_grad(mxnorm.nn.NormLinear(64, 32, norm="rms")),
    "frozen": lambda: mxnorm.freeze(mxnorm.nn.Linear(64, 32))(x),
    "input_cache": lambda: mxnorm.nn.RMSNorm(64, recipe="mxfp8")(x),
    "donated_buffers": torch_internals.disable_donated_buffers,
}
errors = {}
for name, call in features.items():
    try:
        result = call()
    except RuntimeError as error:
        errors[name] = str(error)
    else:
        assert result.isfinite().all() and result.any(), name
print(json.dumps(errors))
"""


def test_only_the_features_that_need_a_missing_api_fail():
    errors = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True))
    assert set(errors) == {"input_cache", "donated_buffers"}
    assert errors["input_cache"].startswith("a norm with a recipe needs torch:_lazy_clone, which PyTorch")
    assert errors["donated_buffers"].startswith("timing a compiled backward pass needs torch._functorch.config:patch")
    assert all(message.endswith("upgrade mxnorm") for message in errors.values())
