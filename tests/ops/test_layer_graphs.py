"""The layers under torch.compile and in CUDA graphs."""

import pytest
import torch
from layer_model import Block, compute_gradients, make_layer
from support import DEVICE, OpRecorder, assert_same_values, needs_gpu, randn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import mxnorm
from mxnorm import Norm, Recipe


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    # The cache key includes mxnorm's version but not its source.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class Model(torch.nn.Module):
    def __init__(self, norm, recipe):
        super().__init__()
        self.block, self.fused = Block(norm, recipe), make_layer(128, (64, 64), norm, recipe, bias=False)
        self.down = make_layer(64, 128, None, recipe, bias=False)

    def forward(self, x):
        gate, up = self.fused(torch.cat(self.block(x), -1))
        return self.down(gate * up)


def make_recording_backend(graphs):
    """Return a torch.compile back end that appends the names of the mxnorm ops in each graph to `graphs`."""

    def record_ops(graph, _):
        # An op that may mutate an argument is wrapped in auto_functionalized.
        ops = [node.args[0] if "auto_functionalized" in str(node.target) else node.target for node in graph.graph.nodes]
        graphs.append([str(op).split(".")[1] for op in ops if str(op).startswith("mxnorm.")])
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return aot_autograd(fw_compiler=record_ops, partition_fn=min_cut_rematerialization_partition)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("norm", "recipe"),
    [("mx", "mxfp8"), ("rms", "nvfp4"), ("rms", "fp8_block128"), ("mx", Recipe(None, "mxfp4", None))],
    ids=str,
)
def test_compiled_equals_eager_at_any_token_count(backend, norm, recipe):
    model = Model(norm, recipe)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for tokens, stance in ((70, "default"), (128, "fail_on_recompile")):
        x = randn(2, tokens, 128, dtype=torch.float32)
        with torch.compiler.set_stance(stance):
            assert_close(compute_gradients(model, x, call=compiled), compute_gradients(model, x))


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_compiled_layers_share_one_quantization_and_keep_no_weight(backend, norm):
    block, graphs = Block(norm), []
    compute_gradients(
        block, randn(8, 128), call=torch.compile(block, fullgraph=True, backend=make_recording_backend(graphs))
    )
    forward, backward = graphs
    # x and each weight along rows; then each gradient both ways, and x and each weight along columns
    assert [graph.count("quantize") for graph in graphs] == [4, 7]
    assert (forward.count("gemm"), backward.count("gemm"), backward.count("norm_backward")) == (3, 6, 1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_compiled_code_sees_a_write_to_the_norms_output(backend, mode):
    block, x = Block("mx"), randn(8, 128, dtype=torch.float32)

    def run_model(x):
        y = block.norm(x)
        return block.q(y), block.q(y.mul_(4))

    with mode():
        assert_close(torch.compile(run_model, fullgraph=True, backend="aot_eager")(x), run_model(x))


def test_compiled_with_lora_autocast_and_recomputation(backend):
    peft = pytest.importorskip("peft")
    block, x, graphs = Block("mx"), randn(8, 128), []
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["q", "v"], init_lora_weights=False), block)

    def run_model(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(block, x, use_reentrant=False)

    assert_close(
        compute_gradients(
            block, x, call=torch.compile(run_model, fullgraph=True, backend=make_recording_backend(graphs))
        ),
        compute_gradients(block, x, call=run_model),
    )
    assert graphs[0].count("quantize") == 4


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128"])
def test_compiled_frozen(backend, recipe):
    model = mxnorm.freeze(Model("mx", recipe))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for tokens, stance in ((3, "default"), (300, "fail_on_recompile")):
        with torch.inference_mode(), torch.compiler.set_stance(stance):
            x = randn(tokens, 128, dtype=torch.float32)
            assert_close(compiled(x), model(x))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8_block128"])
def test_compiled_linear(backend, name):
    weight = mxnorm.quantize(randn(32, 128), name)

    def run_model(x):
        return mxnorm.linear(mxnorm.norm_quantize(x, norm="rms", format=name).rowwise, weight)

    assert_same_values(torch.compile(run_model, fullgraph=True)(x := randn(2, 3, 128)), run_model(x))


def test_an_exported_model_equals_eager_and_still_trains():
    model, x = Model("mx", "mxfp8"), randn(8, 128, dtype=torch.float32)
    assert_close(compute_gradients(torch.export.export(model, (x,)).module(), x), compute_gradients(model, x))


def test_opcheck(kernels):
    block, x = Block("rms"), randn(8, 128)
    with OpRecorder() as recorder:
        compute_gradients(make_layer(128, 32, "mx"), x)
    op_names = {"mxnorm::quantize", "mxnorm::gemm"}
    calls = [(op, args, kwargs) for op, args, kwargs in recorder.calls if op.name() in op_names]
    assert {op.name() for op, _, _ in calls} == op_names
    for op, args, kwargs in calls:
        args = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
        torch.library.opcheck(op, [a.view(torch.uint8) if getattr(a, "itemsize", 0) == 1 else a for a in args], kwargs)
    x, recipe = x.float().requires_grad_(), block.q.recipe.code
    transform = Norm("mx").code, 1e-6, 0.0, True
    torch.library.opcheck(torch.ops.mxnorm.cached_norm.default, (x, block.norm.weight, None, *transform, recipe, ""))
    arguments = (x, block.q.weight, None, None, None, None, block.norm.weight, recipe, *transform, "")
    torch.library.opcheck(torch.ops.mxnorm.linear.default, arguments)


@needs_gpu
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128"])
@pytest.mark.parametrize("frozen", [False, True])
def test_cuda_graph_replay_equals_eager(backend, recipe, frozen):
    model = mxnorm.freeze(Model("mx", recipe)) if frozen else Model("mx", recipe)
    x, graph = randn(33, 128), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        compute_gradients(model, x)
        with torch.cuda.graph(graph, stream=stream):
            captured = compute_gradients(model, x)
        # The first input has flagged rows, whose flags must be cleared before the second.
        for outlier in (1e6, 1.0):
            x.copy_(randn(33, 128))[::3, 0] *= outlier
            graph.replay()
            torch.testing.assert_close(captured, compute_gradients(model, x), rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128"])
def test_new_token_counts_compile_nothing(recipe):
    from mxnorm.kernels.runtime.compiler import LOADED_KERNELS

    model, frozen = Model("mx", recipe), mxnorm.freeze(Model("rms", recipe))
    for index, tokens in enumerate([7, 1, 16, 17, 64, 128, 256, 257, *range(20, 4200, 99)]):
        compute_gradients(model, x := randn(tokens, 128))
        frozen(x)
        if index == 0:
            loaded_kernel_count = len(LOADED_KERNELS)
    assert len(LOADED_KERNELS) == loaded_kernel_count
