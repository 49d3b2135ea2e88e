"""Gated MLPs and merged layers: they agree with the unfused layers, keep less, and fall back where they must."""

import copy
import gc
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func
from hf_models import make_small_config, make_small_model, make_tokens, run_model
from layer_model import BOUND, Block, assert_near, compute_expected, compute_gradients, compute_relative_error
from support import DEVICE, OpRecorder, format_test_id, randn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import mxnorm
from mxnorm import Recipe
from mxnorm.core.activations import ACTIVATIONS


def make_mlp(norm, recipe="mxfp8", activation="silu", sizes=(96, 128)):
    mlp = mxnorm.nn.GatedMLP(*sizes, norm=norm, activation=activation, recipe=recipe, device=DEVICE)
    if norm is not None:
        mlp.norm.weight.data += randn(sizes[0]) / 3
    return mlp


def make_merged_block(norm, recipe="mxfp8"):
    block = Block(norm, recipe)
    return mxnorm.convert(block, norm=norm, recipe=recipe, groups={"norm": ["q", "k", "v"]}, fuse=True)


def make_unfused_twin(module):
    twin = copy.deepcopy(module)
    for layer in twin.modules():
        if isinstance(layer, mxnorm.nn.Linear):
            layer.register_forward_hook(lambda *_: None)
    return twin


def assert_same_results(actual, expected):
    (outputs, x_grad, grads), (expected_outputs, expected_x_grad, expected_grads) = actual, expected
    assert grads.keys() == expected_grads.keys()
    pairs = [*zip(outputs, expected_outputs, strict=True), (x_grad, expected_x_grad)]
    for one, other in [*pairs, *((grads[name], expected_grads[name]) for name in grads)]:
        assert one.dtype == other.dtype
        assert_near(one, other.double())


@pytest.mark.parametrize(
    ("norm", "recipe", "activation", "sizes"),
    [
        ("rms", "mxfp8", "silu", (96, 128)),
        ("mx", "mxfp4", "gelu_tanh", (96, 256)),
        (None, "fp8_block128", "gelu", (70, 128)),
        # These do not fuse.
        ("rms", "mxfp8", "silu", (70, 72)),
        ("rms", "nvfp4", "silu", (64, 128)),
    ],
    ids=format_test_id,
)
def test_mlp_matches_the_float64_formulas(backend, norm, recipe, activation, sizes):
    mlp, x = make_mlp(norm, recipe, activation, sizes), randn(2, 21, sizes[0], dtype=torch.float32)
    grad = randn(*x.shape, dtype=torch.float32)
    (y,), x_grad, grads = compute_gradients(mlp, x, [grad])

    def run_input_layer(layer, layer_grad):
        return compute_expected(x, norm and mlp.norm.weight, layer.weight, None, layer_grad, recipe, norm)

    unused_grad = torch.zeros(2, 21, sizes[1], device=DEVICE)
    gate, up = (run_input_layer(layer, unused_grad)[0].requires_grad_() for layer in (mlp.gate_proj, mlp.up_proj))
    hidden = ACTIVATIONS[activation](gate) * up
    expected_y, hidden_grad, _, down_grad, _ = compute_expected(hidden, None, mlp.down_proj.weight, None, grad, recipe)
    gate_results, up_results = map(
        run_input_layer, (mlp.gate_proj, mlp.up_proj), torch.autograd.grad(hidden, (gate, up), hidden_grad)
    )
    (_, gate_x_grad, _, gate_grad, _), (_, up_x_grad, _, up_grad, _) = gate_results, up_results
    # Each GEMM is within BOUND of float64. On a GPU that moves some of the next GEMM's operands to an adjacent code,
    # which adds at most sqrt(BOUND * step), where a step is 2^-3 in MXFP8 and 2^-1 in FP4.
    bound = BOUND if DEVICE == "cpu" else 2 * (BOUND * (2**-1 if "fp4" in recipe else 2**-3)) ** 0.5
    pairs = [(y, expected_y), (x_grad, gate_x_grad + up_x_grad), (grads["down_proj.weight"], down_grad)]
    for actual, expected in [*pairs, (grads["gate_proj.weight"], gate_grad), (grads["up_proj.weight"], up_grad)]:
        assert compute_relative_error(actual, expected) < bound


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_merged_layers_match_separate_ones(backend, norm):
    block, x = make_merged_block(norm), randn(2, 21, 128, dtype=torch.float32)
    with OpRecorder() as recorder:
        actual = compute_gradients(block, x)
    assert recorder.count("gemm") == 3
    assert_same_results(actual, compute_gradients(make_unfused_twin(block), x))


def test_a_merged_layer_that_is_not_called_gets_no_gradient():
    block = make_merged_block("rms")
    _, _, grads = compute_gradients(block, randn(8, 128), call=lambda x: block.q(block.norm(x)))
    assert grads.keys() == {"norm.weight", "q.weight", "q.bias"}


@pytest.mark.parametrize("name", ["input", "weight", "recipe"])
def test_a_change_between_merged_layers_is_seen(name):
    block = make_merged_block("rms")
    y = block.norm(randn(8, 128))
    block.q(y)
    with torch.no_grad():
        if name == "recipe":
            block.k.recipe = Recipe("mxfp8", "mxfp4")
        else:
            (y.data if name == "input" else block.k.weight).mul_(2)
    assert torch.equal(block.k(y), block.k(y))


@pytest.fixture(params=["mlp", "merged"])
def module(request):
    return make_mlp("mx", sizes=(128, 128)) if request.param == "mlp" else make_merged_block("mx")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(module, use_reentrant):
    x = randn(8, 128, dtype=torch.float32)
    _, *actual = compute_gradients(module, x, call=lambda x: checkpoint(module, x, use_reentrant=use_reentrant))
    _, *expected = compute_gradients(module, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_compiled_equals_eager(backend, module):
    torch._dynamo.reset()
    x, graphs = randn(2, 21, 128), []
    compiler = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph))
    actual = compute_gradients(module, x, call=torch.compile(module, fullgraph=True, backend=compiler))
    torch.testing.assert_close(actual, compute_gradients(module, x), rtol=0, atol=0)
    gemm_counts = [sum(node.target is torch.ops.mxnorm.gemm.default for node in graph.graph.nodes) for graph in graphs]
    assert gemm_counts == ([2, 4] if isinstance(module, mxnorm.nn.GatedMLP) else [1, 2])


def test_autocast(module):
    x = randn(8, 128, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs, x_grad, grads = compute_gradients(module, x)
    assert {y.dtype for y in outputs} == {torch.bfloat16}
    assert {grad.dtype for grad in (x_grad, *grads.values())} == {torch.float32}


def test_fusion_makes_no_reference_cycle(module):
    gc.disable()
    try:
        twin = copy.deepcopy(module)
        compute_gradients(twin, randn(8, 128))
        references = [weakref.ref(parameter) for parameter in twin.parameters()]
        del twin
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def count_saved_bytes(mlp, x):
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        y = mlp(x)
    return sum(storages.values()) - sum(parameter.nbytes for parameter in mlp.parameters()), y


def test_the_backward_pass_keeps_only_the_input_gate_and_up():
    mlp, x = make_mlp("rms", sizes=(128, 512)), randn(64, 128).requires_grad_()
    small_bytes = 64 * 4 + 128 * 4  # rstd and the norm's weight
    byte_count, y = count_saved_bytes(mlp, x)
    assert byte_count == 64 * (2 * 128 + 4 * 512) + small_bytes
    for layer in mlp.children():
        layer.recipe = Recipe(saved="mxfp8")
    byte_count, quantized_y = count_saved_bytes(mlp, x)
    assert byte_count == 64 * (2 * 128 + 2 * 512 * 33 // 32) + small_bytes
    assert torch.equal(quantized_y, y)
    expected, actual = (torch.autograd.grad(each, x, torch.ones_like(y))[0] for each in (y, quantized_y))
    assert 0 < compute_relative_error(actual, expected.double()) < 2**-3  # one more MXFP8 rounding of each factor


def make_wide_model(family):
    config = make_small_config(family)
    config.intermediate_size = 128
    return make_small_model(config=config)


@pytest.mark.parametrize(("family", "activation"), [("qwen2", "silu"), ("phi3", "silu"), ("gemma2", "gelu_tanh")])
def test_convert_fuses_blocks(family, activation, tmp_path):
    model = make_wide_model(family)
    unfused = mxnorm.convert(copy.deepcopy(model), norm="mx", fuse=False)
    mxnorm.convert(model, norm="mx", fuse=True).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.model.layers[1].mlp.activation == activation
    assert not isinstance(unfused.model.layers[1].mlp, mxnorm.nn.GatedMLP)
    unfused(make_tokens(), labels=make_tokens()).loss.backward()
    for each in (model, loaded):
        with OpRecorder() as recorder:
            output = each(make_tokens(), labels=make_tokens())
            output.loss.backward()
        assert recorder.count("gemm") == 2 * 4 * 3
        assert_near(output.logits, run_model(unfused).double())
        for parameter, expected in zip(each.parameters(), unfused.parameters(), strict=True):
            assert_near(parameter.grad, expected.grad.double())


def test_an_unfused_model_is_loaded_unfused(tmp_path):
    model = mxnorm.convert(make_wide_model("llama"), norm="mx", fuse=False)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    with OpRecorder() as recorder:
        loaded(make_tokens())
    assert recorder.count("gemm") == 2 * 7


@pytest.mark.parametrize("name", ["gate_proj", "act_fn", "down_proj"])
def test_a_hook_inside_a_converted_mlp_runs(name):
    mlp = mxnorm.convert(make_wide_model("llama"), norm="rms", fuse=True).model.layers[0].mlp
    getattr(mlp, name).register_forward_hook(lambda _module, _inputs, output: output * 0)
    assert not mlp(torch.randn(8, 64)).any()


def test_an_mlp_with_another_formula_is_not_fused():
    model = make_wide_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.act_fn = torch.nn.Sequential(torch.nn.Hardtanh(-30, 30), torch.nn.SiLU())
    mxnorm.convert(model, norm="rms", fuse=True)
    assert [isinstance(block.mlp, mxnorm.nn.GatedMLP) for block in model.model.layers] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"activation": "relu"}, "activation must be one of"), ({"intermediate_size": 0}, "intermediate_size must be")],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        mxnorm.nn.GatedMLP(**{"hidden_size": 64, "intermediate_size": 128} | options)
