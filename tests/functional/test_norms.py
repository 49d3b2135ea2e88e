"""The differentiable norms and their modules."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    HAS_GPU,
    NORMS,
    assert_same_values,
    compute_exact_rstd,
    format_test_id,
    needs_gpu,
    randn,
)
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mxnorm
from mxnorm import Norm

RMS = Norm("rms")


def apply_norm(norm, x, weight=None, **options):
    if norm.kind == "rms":
        return mxnorm.rms_norm(x, weight, **options)
    return mxnorm.mx_norm(x, weight, p=norm.p, block=norm.block, **options)


def compute_expected(norm, x, weight, grad, offset):
    """Return the float64 output and gradients: autograd's for RMSNorm, the straight-through formula for MXNorm."""
    x, grad = x.detach().double().requires_grad_(), grad.double()
    norm_weight = (
        torch.ones_like(x.sum_to_size(x.shape[-1])) if weight is None else weight.detach().double() + offset
    ).requires_grad_()
    if norm.kind == "rms":
        y = torch.nn.functional.rms_norm(x, x.shape[-1:], norm_weight, 1e-6)
        return y, *torch.autograd.grad(y, (x, norm_weight), grad)
    rstd = compute_exact_rstd(x, norm).unsqueeze(-1)
    z, dz = x * rstd, grad * norm_weight
    return z * norm_weight, rstd * (dz - z * (dz * z).mean(-1, keepdim=True)), (grad * z).sum_to_size(norm_weight.shape)


def assert_rounded_once(actual, exact):
    """Allow half an ULP of the dtype, plus the error of float32 arithmetic on terms of the tensor's magnitude."""
    amax = exact.abs().max().item() if exact.numel() else 0.0
    atol = 1e-6 * amax + torch.finfo(actual.dtype).tiny * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(actual.dtype).eps / 2, atol=atol)


def check_gradients(norm, x, weight, grad=None, offset=0.0):
    grad = randn(*x.shape, dtype=x.dtype) if grad is None else grad
    leaves = [t.requires_grad_() for t in (x, weight) if t is not None]
    before = [t.detach().clone() for t in (*leaves, grad)]
    y = apply_norm(norm, x, weight, weight_offset=offset)
    results = (y, *torch.autograd.grad(y, leaves, grad))
    assert [t.dtype for t in results] == [t.dtype for t in (x, *leaves)]
    for actual, exact in zip(results, compute_expected(norm, x, weight, grad, offset), strict=False):
        assert_rounded_once(actual, exact)
    assert all(torch.equal(actual, expected) for actual, expected in zip((*leaves, grad), before, strict=True))
    return results


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("norm", [*NORMS, Norm("mx", block=64)], ids=format_test_id)
def test_gradients(backend, norm, dtype):
    check_gradients(norm, randn(3, 37, 576, dtype=dtype), randn(576, dtype=dtype), offset=1.0)
    check_gradients(norm, randn(5, 576, dtype=dtype), None)


@pytest.mark.parametrize("width", [8, 40, 100, 256, 512, 576, 896, 1152, 2880, 5120, 14_336, 16_384, 40_001])
@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_ragged_sizes(backend, tokens, width):
    tokens = tokens if HAS_GPU or width < 10_000 else min(tokens, 7)
    check_gradients(RMS, randn(tokens, width, dtype=torch.float32), randn(width, dtype=torch.float32))


@needs_gpu
@pytest.mark.parametrize("width", [128, 2880, 4096, 5120, 8192, 16_384, 32_768])
def test_gradients_of_a_large_batch_are_deterministic(width):
    x, weight, grad = randn(2049, width), randn(width, dtype=torch.float32), randn(2049, width)
    first = check_gradients(RMS, x, weight, grad)
    for _ in range(20):
        repeated = torch.autograd.grad(mxnorm.rms_norm(x, weight), (x, weight), grad)
        assert all(torch.equal(a, b) for a, b in zip(repeated, first[1:], strict=True))


@needs_gpu
def test_a_backward_pass_on_more_rows_compiles_nothing(monkeypatch):
    weight = randn(904)
    check_gradients(RMS, randn(1, 904), weight)
    monkeypatch.setattr("triton.compile", lambda *args, **kwargs: pytest.fail("compiled a kernel"))
    check_gradients(RMS, randn(300, 904), weight)


@needs_gpu
def test_more_than_2_to_the_31_values():
    x, grad = (torch.ones(2**19 + 3, 4096, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    x[-1], grad[-1] = randn(2, 4096)
    last_row = x[-1:].clone().requires_grad_()
    (x_grad,) = torch.autograd.grad(mxnorm.rms_norm(x.requires_grad_()), x, grad)
    assert torch.equal(x_grad[-1:], torch.autograd.grad(mxnorm.rms_norm(last_row), last_row, grad[-1:])[0])


def test_strides(backend):
    check_gradients(RMS, randn(4, 7, 96)[1:, 2:5], randn(192)[::2], randn(96, 3, 3).permute(2, 1, 0))
    check_gradients(RMS, randn(96, 9).T, randn(97)[1:], randn(1, 1).expand(9, 96))
    check_gradients(RMS, randn(9, 256)[:, 64:160], randn(96), randn(1, 96).expand(9, 96))


@pytest.mark.parametrize("width", [200, 131])
@pytest.mark.parametrize("leading", [(), (3,)])
def test_transposed_rows_give_the_results_of_contiguous_ones(backend, leading, width):
    x, grad, weight = randn(*leading, width, 71).mT, randn(*leading, width, 71).mT, randn(width)
    results = check_gradients(RMS, x, weight, grad)
    assert all(map(torch.equal, results, check_gradients(RMS, x.contiguous(), weight, grad.contiguous())))


@needs_gpu
@pytest.mark.parametrize("width", [200_000, 600_008])
def test_rows_that_need_several_ctas(width):
    check_gradients(RMS, randn(9, width), randn(width))


@pytest.mark.parametrize("zero", ["x", "weight", "grad"])
@pytest.mark.parametrize("norm", NORMS[:2], ids=format_test_id)
def test_zeros(backend, norm, zero):
    tensors = {"x": randn(3, 64), "weight": randn(64), "grad": randn(3, 64)}
    tensors[zero].zero_()
    assert all(result.isfinite().all() for result in check_gradients(norm, **tensors))


def test_a_nan_reaches_its_rows_gradient_and_the_weight_gradient(backend):
    x, weight = randn(3, 64), randn(64).requires_grad_()
    x[1, 5] = math.nan
    mxnorm.rms_norm(x.requires_grad_(), weight).sum().backward()
    assert x.grad.isnan().sum(1).tolist() == [0, 64, 0]
    assert weight.grad.isnan().all()


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_weight_with_bfloat16_input(backend, autocast):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        y = mxnorm.rms_norm(randn(5, 96), randn(96, dtype=torch.float32))
        check_gradients(Norm("mx"), randn(5, 96), randn(96, dtype=torch.float32))
    assert y.dtype == torch.bfloat16


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_changes_no_other_gradient(backend, frozen):
    tensors, grad = [randn(9, 96), randn(96)], randn(9, 96)
    expected = check_gradients(RMS, *tensors, grad)[2 - frozen]
    tensors[frozen].requires_grad_(False)
    mxnorm.rms_norm(*tensors).backward(grad)
    assert tensors[frozen].grad is None
    assert_same_values(tensors[1 - frozen].grad, expected)


def test_saves_only_the_input_the_weight_and_rstd(backend):
    x, weight, saved = randn(9, 96).requires_grad_(), randn(96).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mxnorm.mx_norm(x, weight)
    assert [t.data_ptr() for t in saved[:2]] == [x.data_ptr(), weight.data_ptr()]
    assert [(t.shape, t.dtype) for t in saved[2:]] == [((9,), torch.float32)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(reentrant):
    module, x, grad = mxnorm.nn.MXNorm(96, device=DEVICE), randn(9, 96).requires_grad_(), randn(9, 96)
    y = module(x)
    first, second = (torch.autograd.grad(y, (x, module.weight), grad, retain_graph=True) for _ in range(2))
    checkpoint(module, x, use_reentrant=reentrant).backward(grad)
    for gradients in (second, (x.grad, module.weight.grad)):
        assert all(torch.equal(a, b) for a, b in zip(gradients, first, strict=True))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_recomputation(backend, policy):
    x, grad = randn(9, 96).requires_grad_(), randn(9, 96)
    contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    checkpoint(mxnorm.rms_norm, x, use_reentrant=False, context_fn=contexts).backward(grad)
    assert_same_values(x.grad, torch.autograd.grad(mxnorm.rms_norm(x), x, grad)[0])


def test_a_second_derivative_is_refused():
    x = randn(2, 32).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(mxnorm.rms_norm(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("dim", "eps"), [(96, 1e-5), ([3, 32], None), (np.int64(96), 1e-5)])
def test_module_is_compatible_with_pytorchs(backend, dim, eps, affine):
    baseline, module = (kind(dim, eps, affine, device=DEVICE) for kind in (torch.nn.RMSNorm, mxnorm.nn.RMSNorm))
    for parameter in baseline.parameters():
        parameter.data.normal_()
    module.load_state_dict(baseline.state_dict())
    baseline.load_state_dict(module.state_dict())
    x = randn(5, *baseline.normalized_shape, dtype=torch.float32) * 1e-3  # small, so that eps affects the result
    torch.testing.assert_close(module(x), baseline(x), rtol=1e-6, atol=0)
    assert module.normalized_shape == baseline.normalized_shape


def test_module_starts_with_unit_scale_and_reads_weight_updates(backend):
    module = mxnorm.nn.MXNorm(128, p=1, block=64, weight_offset=1.0, device="meta", dtype=torch.bfloat16)
    module.to_empty(device=DEVICE).reset_parameters()
    x = randn(5, 128)
    assert_same_values(module(x), mxnorm.mx_norm(x, p=1, block=64))
    module.eval().weight.data.fill_(1)
    assert_same_values(module(x), 2 * mxnorm.mx_norm(x, p=1, block=64))
    assert repr(module) == "MXNorm((128,), eps=1e-06, p=1, block=64, weight_offset=1.0, elementwise_affine=True)"


def test_compiled_modules_equal_eager_ones():
    model = torch.nn.Sequential(
        mxnorm.nn.MXNorm(96, p=1, weight_offset=1.0),
        mxnorm.nn.RMSNorm(96, elementwise_affine=False),
        mxnorm.nn.RMSNorm(96),
    ).to(DEVICE)
    model[2].requires_grad_(False)
    compiled = torch.compile(lambda x: mxnorm.mx_norm(model(x), p=1), fullgraph=True)
    for tokens in (5, 33, 130):
        x, grad = randn(tokens, 96).requires_grad_(), randn(tokens, 96)
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 33 else "default"):
            outputs = compiled(x), mxnorm.mx_norm(model(x), p=1)
        actual, expected = ((y, *torch.autograd.grad(y, (x, model[0].weight), grad)) for y in outputs)
        assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))
