"""GPUs without bfloat16 tensor cores, and contexts with few multiprocessors."""

import pytest
import torch
from support import HAS_GPU, assert_same_values, needs_gpu, randn
from torch._subclasses.fake_tensor import FakeTensorMode

import mxnorm
from mxnorm import Format
from mxnorm.core.qtensor import make_qtensor
from mxnorm.core.tensor_meta import make_contiguous_meta
from mxnorm.gemm import dequantized
from mxnorm.ops.norm_backward import build_norm_backward_problem


@pytest.mark.parametrize(
    ("capability", "expected_dtype"), [((7, 0), torch.float32), ((7, 5), torch.float32), ((8, 0), torch.bfloat16)]
)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_bfloat16_gemm_needs_compute_capability_8(monkeypatch, capability, expected_dtype, is_quantized):
    """PyTorch refuses torch.mm on bfloat16 with a float32 out_dtype on a V100 (7.0) or a T4 (7.5)."""
    operand_dtypes = []

    def record_mm(left, right, out_dtype=None):
        operand_dtypes.extend([left.dtype, right.dtype])
        return torch.empty(left.shape[0], right.shape[1])

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch, "mm", record_mm)
    monkeypatch.setattr(dequantized, "_supports_bfloat16_gemm", dequantized._supports_bfloat16_gemm.__wrapped__)
    # A fake tensor has no memory to launch a kernel on, so dequantise through the op.
    monkeypatch.setattr(dequantized, "dequantize_directly", lambda q, dtype, backend_name: q.dequantize(dtype))
    with FakeTensorMode():
        operand = torch.empty(8, 64, dtype=torch.bfloat16, device="cuda")
        if is_quantized:
            data, scale = (torch.empty(8, width, dtype=torch.uint8, device="cuda") for width in (64, 2))
            operand = make_qtensor(data, scale, Format.get("mxfp8"), data.shape, "compact")
        dequantized.multiply_dequantized(operand, operand, None, None, torch.float32, is_strict=True)
    assert operand_dtypes == [expected_dtype] * 2


@pytest.fixture
def backward_planner(monkeypatch):
    """The module that plans the backward pass, patched to plan for an H100's 132 multiprocessors."""
    pytest.importorskip("triton")
    from mxnorm.kernels.norm import backward

    monkeypatch.setattr(backward, "get_sm_count", lambda device: 132)
    return backward


@pytest.mark.parametrize("width", [14_336, 16_384, 262_144])
def test_every_wait_in_the_backward_pass_has_a_timeout_and_a_retry(backward_planner, width):
    x = make_contiguous_meta((64, width), torch.bfloat16)
    problem = build_norm_backward_problem(torch.device("cpu"), x, x, None, 0.0, True, False)
    schedule = backward_planner.build_schedule(problem, 90, is_aligned=True)
    configs = [launch.signature.config for launch in schedule.launches]
    expected = [(False, False)] if width == 14_336 else [(True, False), (False, True)]
    assert [(config.max_polls > 0, config.is_retry) for config in configs] == expected


def compute_gradients(x, weight, grad):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(mxnorm.rms_norm(*leaves), leaves, grad)


@pytest.mark.timeout(120)
@pytest.mark.skipif(HAS_GPU, reason="only the interpreter runs one CTA at a time")
def test_backward_pass_with_one_resident_cta(kernels, backward_planner):
    inputs = [randn(*shape, dtype=torch.float32) for shape in ((2, 16_392), (16_392,), (2, 16_392))]
    actual = compute_gradients(*inputs)
    with mxnorm.backend("reference"):
        torch.testing.assert_close(actual, compute_gradients(*inputs))


@needs_gpu
@pytest.mark.timeout(120, method="thread")  # a signal handler cannot interrupt a blocked CUDA call
def test_backward_pass_in_a_green_context(kernels):
    """A row needs 64 CTAs, and 8 multiprocessors hold 24."""
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    inputs = randn(32, 262_144), randn(262_144), randn(32, 262_144)
    expected = compute_gradients(*inputs)
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())
    stream = context.Stream()
    with torch.cuda.stream(stream):
        actual = compute_gradients(*inputs)
    stream.synchronize()
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert_same_values(actual_gradient, expected_gradient)
