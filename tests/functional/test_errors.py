"""Bad input is refused with a message that names the argument."""

import math

import pytest
import torch
from support import DEVICE

import mxnorm
from mxnorm import Format, Norm, QTensor

X = torch.ones(4, 64, device=DEVICE)
W = X[0]
DATA, SCALE = X.to(torch.uint8), X[:, :2].to(torch.uint8)


def call_norm_quantize(x=X, weight=None, **options):
    return mxnorm.norm_quantize(x, weight, **{"norm": "rms", **options})


CALLS = [
    (ValueError, "element must be one of .* 'e3m3'", lambda: Format("e3m3")),
    (ValueError, "block must be one of 16, 32, 64, 128; got 48", lambda: Format("e4m3", 48)),
    (ValueError, "block must be", lambda: Format("e4m3", 32.0)),
    (ValueError, "scale must be", lambda: Format("e4m3", scale="bf16")),
    (ValueError, "rounding must be", lambda: Format("e4m3", rounding="up")),
    (ValueError, "rounding='even' needs a mantissa", lambda: Format("int8", rounding="even")),
    (ValueError, "rounding='floor' applies to e8m0", lambda: Format.get("nvfp4", rounding="floor")),
    (TypeError, "blocks", lambda: Format.get("mxfp8", blocks=64)),
    (ValueError, "p must be", lambda: Norm("mx", p=3)),
    (ValueError, "p must be", lambda: Norm("mx", p=True)),
    (ValueError, "p=1 applies to norm 'mx'", lambda: Norm("rms", p=1)),
    (ValueError, "block must be", lambda: mxnorm.correction(2, 0)),
    (ValueError, "backend must be", lambda: mxnorm.backend("cuda").__enter__()),
    (TypeError, "x must be a torch.Tensor; got list", lambda: mxnorm.quantize([1.0])),
    (TypeError, "x must be a torch.Tensor; got ndarray", lambda: mxnorm.fake_quantize(X.cpu().numpy())),
    (TypeError, "x must have dtype .* got torch.float64", lambda: mxnorm.quantize(X.double())),
    (TypeError, "x must have dtype .* got torch.int32", lambda: call_norm_quantize(X.int())),
    (TypeError, "x must be a dense tensor", lambda: mxnorm.quantize(X.to_sparse())),
    (ValueError, "x must have at least one dimension", lambda: mxnorm.quantize(X[0, 0])),
    (ValueError, "format must be one of 'mxfp8'.* got 'fp8'", lambda: mxnorm.quantize(X, "fp8")),
    (ValueError, "format must be", lambda: mxnorm.quantize(X, None)),
    (ValueError, "format must be", lambda: call_norm_quantize(format=["mxfp8"])),
    (ValueError, "layout must be", lambda: mxnorm.quantize(X, layout="blocked")),
    (ValueError, "layout='swizzled' needs one-byte", lambda: mxnorm.quantize(X, "fp8_block128", layout="swizzled")),
    (ValueError, "tensor_scale applies only", lambda: mxnorm.quantize(X, tensor_scale=1.0)),
    (ValueError, "tensor_scale must be at least", lambda: mxnorm.quantize(X, "nvfp4", tensor_scale=2.0**-118)),
    (
        ValueError,
        "tensor_scale must be at least",
        lambda: call_norm_quantize(format="nvfp4", tensor_scale=torch.tensor(0.0)),
    ),
    (ValueError, "tensor_scale must be finite", lambda: mxnorm.quantize(X, "nvfp4", tensor_scale=1e39)),
    (ValueError, "tensor_scale must hold one value", lambda: mxnorm.quantize(X, "nvfp4", tensor_scale=W)),
    (ValueError, "tensor_scale is on meta", lambda: mxnorm.quantize(X, "nvfp4", tensor_scale=W[0].to("meta"))),
    (TypeError, "tensor_scale must be a number", lambda: mxnorm.quantize(X, "nvfp4", tensor_scale="1")),
    (TypeError, "norm", lambda: mxnorm.norm_quantize(X)),
    (ValueError, "norm must be one of 'rms', 'mx'; got 'layer'", lambda: call_norm_quantize(norm="layer")),
    (ValueError, "norm must be", lambda: call_norm_quantize(norm=None)),
    (ValueError, "multiple of the norm's block, 32, .* got 48", lambda: call_norm_quantize(X[:, :48], norm="mx")),
    (ValueError, "x's last dimension must be from 1", lambda: call_norm_quantize(X[:, :0])),
    (ValueError, "from 1 to 16,777,216", lambda: call_norm_quantize(X[:1, :1].expand(1, 2**40))),
    (ValueError, "eps must be at least 0", lambda: call_norm_quantize(eps=-1e-6)),
    (ValueError, "eps must be finite", lambda: call_norm_quantize(eps=math.nan)),
    (TypeError, "eps must be a number", lambda: call_norm_quantize(eps=None)),
    (TypeError, "eps must be a number", lambda: call_norm_quantize(eps=torch.tensor(1e-6))),
    (ValueError, "weight_offset must be finite", lambda: call_norm_quantize(X, W, weight_offset=math.inf)),
    (ValueError, "weight_offset .* no weight was given", lambda: call_norm_quantize(weight_offset=1.0)),
    (TypeError, "round_first must be True or False", lambda: call_norm_quantize(round_first="yes")),
    (TypeError, "keep_normed must be True or False", lambda: call_norm_quantize(keep_normed="yes")),
    (ValueError, r"weight must have shape \(64,\) .* got \(1, 64\)", lambda: call_norm_quantize(X, X[:1])),
    (TypeError, "weight must have dtype", lambda: call_norm_quantize(X, W.long())),
    (TypeError, "weight must be a torch.Tensor", lambda: call_norm_quantize(X, 1.0)),
    (ValueError, "weight is on meta, but x is on", lambda: call_norm_quantize(X, W.to("meta"))),
    (ValueError, "residual must have shape", lambda: call_norm_quantize(residual=X[:1])),
    (ValueError, "residual is on meta", lambda: call_norm_quantize(residual=X.to("meta"))),
    (ValueError, "residual_out .* no residual was given", lambda: call_norm_quantize(residual_out=X)),
    (
        TypeError,
        "residual_out must have dtype torch.float32",
        lambda: call_norm_quantize(residual=X, residual_out=X.half()),
    ),
    (
        ValueError,
        "residual_out cannot be written",
        lambda: call_norm_quantize(residual=X, residual_out=W.expand(4, 64)),
    ),
    (
        ValueError,
        "residual_out requires grad",
        lambda: call_norm_quantize(residual=X, residual_out=X.clone().requires_grad_()),
    ),
    (ValueError, "rowwise and columnwise are both False", lambda: call_norm_quantize(rowwise=False)),
    (ValueError, "sm_margin must be a whole number", lambda: call_norm_quantize(sm_margin=-1)),
    (TypeError, "square must be True or False", lambda: Format("e4m3", square="yes")),
    (TypeError, "swizzled must be", lambda: mxnorm.compat.te.rmsnorm_mxfp8(X, W, 1e-6, swizzled="no")),
    (ValueError, "p must be", lambda: mxnorm.mx_norm(X, p=3)),
    (ValueError, "eps must be at least 0", lambda: mxnorm.rms_norm(X.clone().requires_grad_(), W, -1.0)),
    (ValueError, "dim must be a multiple of the norm's block", lambda: mxnorm.nn.MXNorm(48)),
    (ValueError, "dim must be one or more positive sizes", lambda: mxnorm.nn.RMSNorm(0)),
    (ValueError, "weight_offset is added", lambda: mxnorm.nn.RMSNorm(8, 1e-6, False, weight_offset=1.0)),
    (ValueError, r"x's shape must end in \(32,\)", lambda: mxnorm.nn.RMSNorm(32, elementwise_affine=False)(X)),
    (TypeError, "data must have dtype", lambda: QTensor(X, SCALE, "mxfp8")),
    (ValueError, "data must have shape", lambda: QTensor(DATA[:, :40], SCALE, "mxfp8")),
    (ValueError, "data must have shape", lambda: QTensor(DATA, SCALE, "mxfp8", shape=(4, 65))),
    (ValueError, "shape must be", lambda: QTensor(DATA, SCALE, "mxfp8", shape=(4, -1))),
    (ValueError, r"scale must have shape \(512,\)", lambda: QTensor(DATA, SCALE, "mxfp8", layout="swizzled")),
    (ValueError, "scale is on meta", lambda: QTensor(DATA, SCALE.to("meta"), "mxfp8")),
    (ValueError, "tensor_scale must be given", lambda: QTensor(DATA[:, :16], SCALE, "nvfp4")),
    (TypeError, "dtype .* got torch.int8", lambda: QTensor(DATA, SCALE, "mxfp8").dequantize(torch.int8)),
]


@pytest.mark.parametrize(("error", "message", "call"), CALLS, ids=[message for _, message, _ in CALLS])
def test_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
    assert (X == 1).all()
