"""torch.compile, torch.export and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE, OpRecorder, assert_same_values, get_bits, needs_gpu, randn
from torch.fx.experimental.proxy_tensor import make_fx

import mxnorm
from mxnorm import Format, Norm, QTensor


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def call_public_functions(x, weight, residual):
    """Call every public function and return plain tensors. `residual` is updated in place."""
    fused = mxnorm.norm_quantize(x, weight, norm="rms", residual=residual, residual_out=residual, layout="swizzled")
    nvfp4 = mxnorm.norm_quantize(x, weight, norm=Norm("mx", p=1), format="nvfp4", residual=residual, keep_normed=True)
    blocks = mxnorm.quantize(x, "fp8_block128")
    floor = mxnorm.quantize(x, Format.get("mxfp4", rounding="floor"))
    tensor_scaled = mxnorm.quantize(x, "nvfp4", tensor_scale=nvfp4.rowwise.tensor_scale)
    number_scaled = mxnorm.quantize(x, "nvfp4", tensor_scale=0.01)
    both = mxnorm.norm_quantize(x, weight, norm="mx", columnwise=True, layout="swizzled", sm_margin=1)
    squares = mxnorm.quantize_both(x, Format.get("nvfp4", square=True))
    quantized = (
        both.rowwise,
        both.columnwise,
        *squares,
        fused.rowwise,
        nvfp4.rowwise,
        blocks,
        floor,
        tensor_scaled,
        number_scaled,
    )
    return [
        *(tensor for q in quantized for tensor in (q.data, q.scale, q.dequantize())),
        *(fused.rstd, nvfp4.normed, nvfp4.residual, mxnorm.fake_quantize(x, "nvfp4")),
        QTensor(blocks.data, blocks.scale, "fp8_block128", shape=blocks.shape).dequantize(x.dtype),
        *mxnorm.compat.te.rmsnorm_mxfp8(x, weight, 1e-5),
        mxnorm.rms_norm(x, weight),
        *mxnorm.compat.vllm.gemma_rmsnorm_mxfp8(x, weight, 1e-5, residual),
    ]


def assert_all_equal(actual, expected):
    assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in expected]
    assert all(torch.equal(get_bits(a), get_bits(b)) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_equals_eager_as_the_token_count_changes(dynamic):
    compiled, weight = torch.compile(call_public_functions, fullgraph=True, dynamic=dynamic), randn(192)
    for tokens in (5, 33, 128, 129, 300):
        x, residual = randn(tokens, 192), randn(tokens, 192)
        eager_residual = residual.clone()
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 33 else "default"):
            results = compiled(x, weight, residual)
        assert_all_equal([*results, residual], [*call_public_functions(x, weight, eager_residual), eager_residual])


def test_results_cross_the_compiled_boundary(backend):
    x = randn(4, 64)
    out = torch.compile(mxnorm.norm_quantize, fullgraph=True)(x, norm=Norm("mx"), format=Format.get("nvfp4"))
    values = torch.compile(lambda q: q.dequantize(), fullgraph=True)(out.rowwise)
    assert_same_values(values, mxnorm.norm_quantize(x, norm="mx", format="nvfp4").rowwise.dequantize())


def test_compiled_gradient_passes_straight_through():
    x, weight = randn(4, 64).requires_grad_(), randn(64).requires_grad_()

    def compute_loss(x, weight):
        return (mxnorm.fake_quantize(x) * 2 + mxnorm.norm_quantize(x, weight, norm="rms").rowwise.dequantize()).sum()

    torch.compile(compute_loss, fullgraph=True)(x, weight).backward()
    assert (x.grad == 2).all()
    assert weight.grad is None or (weight.grad == 0).all()


def test_first_use_may_be_inside_a_compiled_function():
    program = (
        "import torch, mxnorm\n"
        "def f(x): return mxnorm.compat.vllm.gemma_rmsnorm_mxfp8(x, x[0], 0.0), mxnorm.fake_quantize(x).sum()\n"
        "print(torch.compile(f, fullgraph=True, backend='aot_eager')(torch.ones(2, 32))[1].item())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "64.0"


def test_bad_arguments_are_named_when_compiled():
    with pytest.raises(Exception, match="weight must have shape"):
        torch.compile(mxnorm.norm_quantize, fullgraph=True)(randn(2, 64), randn(32), norm="rms")


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return mxnorm.norm_quantize(x, norm="rms").rowwise.dequantize()

    exported = torch.export.export(Model(), (randn(4, 64),), dynamic_shapes=({0: torch.export.Dim("tokens")},))
    x = randn(9, 64)
    assert_same_values(exported.module()(x), Model()(x))


def test_a_trace_of_real_tensors_records_the_ops(backend):
    traced = make_fx(call_public_functions)(randn(5, 192), randn(192), randn(5, 192))
    x, weight, residual = randn(5, 192), randn(192), randn(5, 192)
    assert_all_equal(traced(x, weight, residual.clone()), call_public_functions(x, weight, residual))


def test_opcheck():
    with OpRecorder() as recorder:
        call_public_functions(randn(5, 192), randn(192), randn(5, 192))
        mxnorm.mx_norm(randn(5, 64).requires_grad_(), randn(64).requires_grad_()).sum().backward()
        mxnorm.rms_norm(randn(5, 64).requires_grad_()).sum().backward()
    assert {op.name() for op, _, _ in recorder.calls} == {
        "mxnorm::quantize",
        "mxnorm::quantize_",
        "mxnorm::norm_backward",
        "mxnorm::dequantize",
    }
    for op, args, kwargs in recorder.calls:
        # opcheck compares tensors with arithmetic that the one-byte floats lack.
        args = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
        args = [a.view(torch.uint8) if isinstance(a, torch.Tensor) and a.itemsize == 1 else a for a in args]
        is_fp4 = any(isinstance(a, str) and a.startswith("e2m1 ") for a in args)
        if not is_fp4 or op.name() == "mxnorm::dequantize":
            torch.library.opcheck(op, args, kwargs)
        else:
            torch.library.opcheck(op, args, kwargs, test_utils=("test_schema", "test_faketensor"))


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_graph_replay_equals_eager(backend, compiled):
    function = torch.compile(call_public_functions, fullgraph=True) if compiled else call_public_functions
    inputs = [randn(33, 192), randn(192), randn(33, 192)]
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any synchronisation with the host
        outputs = function(*inputs)
    for _ in range(2):
        new_inputs = [torch.randn_like(tensor) for tensor in inputs]
        for tensor, values in zip(inputs, new_inputs, strict=True):
            tensor.copy_(values)
        for tensor in outputs:
            tensor.untyped_storage().fill_(0xFF)  # padding must be rewritten on each replay
        graph.replay()
        assert_all_equal([*outputs, inputs[2]], [*call_public_functions(*new_inputs), new_inputs[2]])


@needs_gpu
def test_dependent_launches_see_each_others_results(kernels):
    x, residual = torch.ones(64, 4096, device=DEVICE), torch.zeros(64, 4096, device=DEVICE)

    def accumulate_residual():
        for _ in range(200):
            mxnorm.norm_quantize(x, norm="rms", residual=residual, residual_out=residual)

    accumulate_residual()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        accumulate_residual()
    graph.replay()
    assert (residual == 400).all()


@needs_gpu
def test_new_token_counts_compile_nothing(kernels, monkeypatch):
    import triton

    weight = randn(192)
    call_public_functions(randn(7, 192), weight, randn(7, 192))
    monkeypatch.setattr(triton, "compile", lambda *args, **kwargs: pytest.fail("compiled a kernel"))
    for tokens in (*range(1, 41), 64, 127, 128, 129, 255, 256, 1000, 4096, 4097, 70_000):
        assert len(call_public_functions(randn(tokens, 192), weight, randn(tokens, 192))[0]) == tokens
