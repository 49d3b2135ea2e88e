"""A separate norm and the linear layers that consume its output."""

import copy
import ctypes
import gc
import io

import pytest
import torch
from layer_model import Block, assert_near, compute_expected, compute_gradients
from support import DEVICE, HAS_GPU, OpRecorder, assert_same_values, needs_gpu, randn
from torch.utils.checkpoint import checkpoint

import mxnorm
from mxnorm import Format, Recipe

each_norm = pytest.mark.parametrize("norm", ["rms", "mx"])


def count_quantizations(x, recorder):
    return sum(op.name() == "mxnorm::quantize" and args[0].numel() == x.numel() for op, args, _ in recorder.calls)


@each_norm
@pytest.mark.parametrize(
    "recipe",
    ["mxfp8", "nvfp4", "fp8_block128", Recipe("mxfp4", "mxfp4", None), Format.get("mxfp8", square=True)],
    ids=range(5),
)
def test_equals_the_fused_formulas(backend, norm, recipe):
    block, x = Block(norm, recipe, weight_offset=1.0), randn(2, 21, 128, dtype=torch.float32)
    grads = [randn(2, 21, layer.out_features, dtype=torch.float32) for layer in block.layers]
    outputs, x_grad, parameter_grads = compute_gradients(block, x, grads)
    expected = [
        compute_expected(x, block.norm.weight, layer.weight, layer.bias, grad, recipe, norm, offset=1.0)
        for layer, grad in zip(block.layers, grads, strict=True)
    ]
    assert_near(x_grad, sum(parts[1] for parts in expected))
    assert_near(parameter_grads["norm.weight"], sum(parts[2] for parts in expected))
    for name, y, parts in zip("qkv", outputs, expected, strict=True):
        assert_near(y, parts[0])
        assert_near(parameter_grads[f"{name}.weight"], parts[3])
    plain = (mxnorm.rms_norm if norm == "rms" else mxnorm.mx_norm)(x, block.norm.weight, weight_offset=1.0)
    torch.testing.assert_close(block.norm(x), plain, rtol=2**-19, atol=0)


@each_norm
def test_one_quantization_each_way_and_one_norm_backward(backend, norm):
    block, x = Block(norm), randn(2, 21, 128)
    with OpRecorder() as recorder:
        compute_gradients(block, x)
    assert (count_quantizations(x, recorder), recorder.count("norm_backward"), recorder.count("gemm")) == (2, 1, 9)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), OpRecorder() as recorder:
            block(x.clone())
        assert count_quantizations(x, recorder) == 1


@each_norm
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_changed_output_is_quantized_again(backend, norm, mode):
    block, x = Block(norm), randn(4, 32, 128)
    changes = [
        lambda y: y.mul_(3),
        lambda y: (y[0].zero_(), y)[1],
        lambda y: y[1:],
        lambda y: y.transpose(0, 1),
        lambda y: y.view(128, 128).T,
        lambda y: y.view(torch.float16),
    ]
    with mode():
        for change in changes:
            y = change(block.norm(x))
            assert_same_values(block.q(y), block.q(y.clone()))
        assert_same_values(block.q(block.norm(x).view(-1, 128)).view(4, 32, -1), block(x)[0])


def test_a_changed_input_does_not_reach_the_weights_gradient(backend):
    block, x, grad = Block("rms"), randn(8, 128, dtype=torch.float32), randn(8, 64, dtype=torch.float32)
    block.norm.requires_grad_(False)
    expected = torch.autograd.grad(block.q(block.norm(x)), block.q.weight, grad)[0]
    y = block.norm(x)
    x.zero_()
    assert_near(torch.autograd.grad(block.q(y), block.q.weight, grad)[0], expected.double())


@pytest.mark.parametrize("recipe", ["mxfp4", Recipe(exact=True)], ids=str)
def test_another_recipe_quantizes_again(backend, recipe):
    block = Block("mx")
    block.q.recipe = recipe
    y = block.norm(randn(8, 128))
    assert_same_values(block.q(y), block.q(y.clone()))


def test_a_norm_without_a_weight(backend):
    block, x = Block("mx", elementwise_affine=False), randn(8, 128, dtype=torch.float32)
    expected = compute_expected(
        x, torch.ones(128, device=DEVICE), block.q.weight, block.q.bias, randn(8, 64), "mxfp8", "mx"
    )
    assert_near(block(x)[0], expected[0])


def test_the_output_saves_and_copies_as_any_tensor(backend):
    with torch.no_grad():
        y = Block("rms").norm(randn(8, 128))
    torch.save(y, file := io.BytesIO())
    assert_same_values(torch.load(io.BytesIO(file.getvalue()), weights_only=True), y)
    assert_same_values(copy.deepcopy(y), y)


@each_norm
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(backend, norm, reentrant):
    block, x = Block(norm), randn(8, 128)
    expected = compute_gradients(block, x)
    torch.testing.assert_close(
        compute_gradients(block, x, call=lambda x: checkpoint(block, x, use_reentrant=reentrant)),
        expected,
        rtol=0,
        atol=0,
    )


@each_norm
def test_lora(backend, norm):
    peft = pytest.importorskip("peft")
    block, x = Block(norm), randn(2, 21, 128, dtype=torch.float32)
    unadapted = block(x)
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, lora_alpha=4, target_modules=["q", "v"], init_lora_weights=False), block
    )
    with OpRecorder() as recorder:
        outputs, _, parameter_grads = compute_gradients(block, x)
    # The adapted layers' weights do not require grad, so there is no column-wise operand and no wgrad.
    assert (count_quantizations(x, recorder), recorder.count("norm_backward"), recorder.count("gemm")) == (1, 1, 6)
    down, up, y = block.q.lora_A.default.weight, block.q.lora_B.default.weight, block.norm(x)
    torch.testing.assert_close(outputs[0], unadapted[0] + y @ down.T @ up.T)
    assert sorted(parameter_grads) == [f"{name}.lora_{side}.default.weight" for name in "qv" for side in "AB"]


@needs_gpu
def test_a_graph_of_the_layer_alone_reads_the_refilled_input():
    block = Block("rms")
    with torch.no_grad():
        y, graph = block.norm(randn(8, 128)), torch.cuda.CUDAGraph()
        block.q(y.clone())
        with torch.cuda.graph(graph):
            out = block.q(y)
        y.copy_(randn(8, 128))
        graph.replay()
        assert_same_values(out, block.q(y.clone()))


WRITES = {
    "data": lambda y: y.data.zero_(),
    "data assignment": lambda y: setattr(y, "data", torch.zeros_like(y)),
    "numpy": lambda y: y.detach().numpy().fill(0),
    "dlpack": lambda y: torch.from_dlpack(y.detach()).zero_(),
    "dlpack capsule": lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)).zero_(),
    "storage": lambda y: y.untyped_storage().fill_(0),
    "pointer": lambda y: ctypes.memset(y.data_ptr(), 0, y.nbytes),
}


@each_norm
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_autograd_does_not_count_is_seen(name, norm, mode):
    device = "cpu" if name in ("numpy", "pointer") else DEVICE
    block = Block(norm, device=device)
    with mode():
        y = block.norm(torch.randn(8, 128, device=device))
        WRITES[name](y)
        assert torch.equal(block.q(y), block.q.bias.expand(8, -1))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "write",
    [lambda y: torch._foreach_mul_([y], 0.0), lambda y: y.data.zero_(), lambda y: y.view(-1).detach().zero_()],
    ids=["foreach", "data", "view"],
)
def test_a_write_is_seen_when_compiled(write, compiler):
    block = Block("rms")

    def run_block(x):
        y = block.norm(x)
        write(y)
        return block.q(y)

    torch._dynamo.reset()
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        actual = torch.compile(run_block, backend=compiler, fullgraph=True)(randn(8, 128, dtype=torch.float32))
    assert torch.equal(actual, block.q.bias.expand(8, -1))


def test_reading_the_output_keeps_the_cache_and_writing_copies_nothing(backend):
    block, x = Block("mx"), randn(8, 128)
    with torch.no_grad():
        y = block.norm(x)
        assert y.float().square().mean() > 0 and repr(y)
        with OpRecorder() as recorder:
            block.q(y.detach())
        assert count_quantizations(x, recorder) == 0
        if backend == "triton" and not HAS_GPU:
            gc.collect()  # Triton's interpreter keeps a kernel's arguments in reference cycles.
        address = torch._C._data_address(y)
        assert y.zero_().data_ptr() == address


@needs_gpu
def test_record_stream_delays_the_reuse_of_the_output():
    block, x, stream = Block("rms"), randn(4096, 128), torch.cuda.Stream()
    with torch.no_grad():
        y = block.norm(x)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
    address = torch._C._data_address(y)
    y.record_stream(stream)
    del y
    assert address not in [tensor.data_ptr() for tensor in [torch.empty_like(x) for _ in range(8)]]
