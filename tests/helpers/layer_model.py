"""The layers' formulas in float64, on values that the reference back end has quantised."""

import math

import torch
from support import DEVICE, assert_same_values, randn

import mxnorm
from mxnorm import Recipe

# Before its last rounding a result is this close to the float64 one, by norm.
BOUND = 1e-3


def round_to_format(values, format, tensor_scale=None):
    """Quantise along the last dimension, and dequantise to float64."""
    if format is None:
        return values.double()
    with mxnorm.backend("reference"):
        q = mxnorm.quantize(values.float(), format, tensor_scale=tensor_scale if format.has_tensor_scale else None)
        return q.dequantize(torch.float64)


def round_input(matrix, format):
    """Quantise a layer's input that is not under a norm. A format with e4m3 scales takes each row as a tensor."""
    if format is None or not format.has_tensor_scale or format.square or not len(matrix):
        return round_to_format(matrix, format)
    return torch.stack([round_to_format(row, format) for row in matrix])


def compute_expected(
    x, norm_weight, weight, bias, grad, recipe, norm=None, eps=1e-6, offset=0.0, fold_norm_weight=None
):
    """Return the output, and the gradients of x, the norm weight, the weight and the bias."""
    recipe = Recipe.get(recipe)
    shape, x, grad = x.shape, x.detach().reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
    weight, inputs, folded_weight, tensor_scale = weight.detach().float(), x.float(), 1.0, None
    if norm is not None:
        fold_norm_weight = mxnorm.Norm.get(norm).kind == "mx" if fold_norm_weight is None else fold_norm_weight
        norm_weight = norm_weight.detach().float() + offset
        out = mxnorm.norm_quantize(
            x, None if fold_norm_weight else norm_weight, norm=norm, eps=eps, format=recipe.input or "mxfp8"
        )
        rstd, tensor_scale = out.rstd[:, None], out.rowwise.tensor_scale
        z = x.float() * rstd
        inputs, folded_weight = (z, norm_weight) if fold_norm_weight else (z * norm_weight, 1.0)

    rowwise = round_to_format(inputs, recipe.input, tensor_scale) if norm else round_input(inputs, recipe.input)
    y = rowwise @ round_to_format(weight * folded_weight, recipe.weight).T + (
        0 if bias is None else bias.detach().double()
    )
    if recipe.grad is None:
        dgrad, weight_grad = grad.double() @ round_to_format(weight, recipe.weight), grad.double().T @ rowwise
    else:
        dgrad = round_to_format(grad, recipe.grad) @ round_to_format(weight.T, recipe.weight).T
        weight_grad = round_to_format(grad.T, recipe.grad) @ round_to_format(inputs.T, recipe.input, tensor_scale).T
    x_grad, norm_weight_grad = dgrad, None
    if norm is not None:
        dz, norm_weight_grad = dgrad * norm_weight, (z * dgrad).sum(0)
        x_grad = rstd * (dz - z * (dz * z).mean(-1, keepdim=True))
    bias_grad = None if bias is None else grad.double().sum(0)
    return (
        y.view(*shape[:-1], len(weight)),
        x_grad.view(shape),
        norm_weight_grad,
        weight_grad * folded_weight,
        bias_grad,
    )


def compute_relative_error(actual, expected, dim=None):
    return ((actual.double() - expected).norm(dim=dim) / expected.norm(dim=dim).clamp(min=1e-300)).max().item()


def assert_near(actual, expected, roundings=1, dtype=None):
    """Allow a relative L2 error of BOUND, plus `roundings` roundings to `dtype` of under eps / 3 each."""
    assert actual.shape == expected.shape
    allowed = math.hypot(BOUND, math.sqrt(roundings) * torch.finfo(dtype or actual.dtype).eps / 3)
    assert compute_relative_error(actual, expected) <= allowed


def make_layer(in_features, out_features, norm, recipe="mxfp8", dtype=torch.float32, bias=True, **options):
    """Return a Linear or, with `norm`, a NormLinear whose norm weight is far from one."""
    options |= {"recipe": recipe, "device": DEVICE, "dtype": dtype}
    if norm is None:
        return mxnorm.nn.Linear(in_features, out_features, bias, **options)
    layer = mxnorm.nn.NormLinear(in_features, out_features, bias, norm=norm, **options)
    with torch.no_grad():
        layer.norm_weight += randn(in_features) / 2
    return layer


def get_parameters(layer):
    return getattr(layer, "norm_weight", None), layer.weight, layer.bias


def compute_results(layer, x, grad, call=None):
    """Return the layer's output and gradients, in the order of `compute_expected`."""
    leaves = [x.detach().requires_grad_(), *get_parameters(layer)]
    y = (layer if call is None else call)(leaves[0])
    grads = iter(torch.autograd.grad(y, [leaf for leaf in leaves if leaf is not None], grad))
    return y, *(None if leaf is None else next(grads) for leaf in leaves)


def check_layer(layer, x, grad=None, call=None, dtype=None):
    """`dtype` is the one that the layer computes in."""
    dtype = dtype or x.dtype
    grad = randn(*x.shape[:-1], len(layer.weight), dtype=dtype) if grad is None else grad
    options = (layer.norm, layer.eps, layer.weight_offset) if hasattr(layer, "norm") else ()
    actual = compute_results(layer, x, grad, call)
    expected = compute_expected(x, *get_parameters(layer), grad, layer.recipe, *options)
    assert [None if t is None else t.dtype for t in actual] == [
        dtype,
        *(None if t is None else t.dtype for t in (x, *get_parameters(layer))),
    ]
    for result, reference in zip(actual, expected, strict=True):
        if reference is not None:
            # Under a norm, dgrad is rounded too. So is an operand that stays unquantised.
            assert_near(
                result, reference, roundings=2, dtype=max(dtype, result.dtype, key=lambda t: torch.finfo(t).eps)
            )
    return actual


def check_first_tokens_unchanged(call, token_count, width):
    """Replace all but the first two tokens by large, zero and non-finite ones, and compare the first two outputs."""
    x = randn(token_count, width, dtype=torch.float32)
    changed = x.clone()
    changed[2:] *= 1000.1
    changed[2, 0], changed[3], changed[4, 1], changed[5, 2] = 1e12, 0, math.nan, math.inf
    actual = call(changed).detach()
    assert_same_values(actual[:2], call(x).detach()[:2])
    assert actual.isnan().any(1).nonzero().flatten().tolist() == [4, 5]


class Block(torch.nn.Module):
    """A separate norm and three projections, as in a converted model."""

    def __init__(self, norm, recipe="mxfp8", device=DEVICE, **options):
        super().__init__()
        self.norm = (mxnorm.nn.RMSNorm if norm == "rms" else mxnorm.nn.MXNorm)(
            128, recipe=recipe, device=device, **options
        )
        if self.norm.weight is not None:
            self.norm.weight.data += torch.randn(128).to(device) / 2
        self.q, self.k, self.v = (mxnorm.nn.Linear(128, size, recipe=recipe, device=device) for size in (64, 32, 32))

    @property
    def layers(self):
        return self.q, self.k, self.v

    def forward(self, x):
        y = self.norm(x)
        return self.q(y), self.k(y), self.v(y)


def compute_gradients(module, x, grads=None, call=None):
    """Return the outputs, x's gradient, and those of the parameters by name."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    outputs = (module if call is None else call)(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    fixed = [torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype) for y in outputs]
    torch.autograd.backward(outputs, grads or fixed)
    return outputs, x.grad, {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
