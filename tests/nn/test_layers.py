"""Linear and NormLinear against a float64 model, forward and backward."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from layer_model import (
    assert_near,
    check_layer,
    compute_expected,
    compute_relative_error,
    compute_results,
    get_parameters,
    make_layer,
)
from support import DEVICE, DTYPES, FORMAT_NAMES, OpRecorder, assert_same_values, format_test_id, needs_gpu, randn
from torch.utils.checkpoint import checkpoint

import mxnorm
from mxnorm import Format, Norm, Recipe

each_kind = pytest.mark.parametrize("norm", [None, "rms", "mx"])

MIXED = [
    Recipe("mxfp8", "mxfp4", "mxfp8_e5m2"),
    Recipe("mxfp8_e5m2", "mxfp6_e2m3", "mxfp8"),
    Recipe("nvfp4", "nvfp4", "nvfp4"),
    Recipe("mxfp8", "nvfp4", "mxfp8"),
    Recipe("fp8_block128", Format.get("fp8_block128", square=True), "fp8_block128"),
    Recipe(Format.get("mxfp8", square=True), Format.get("mxfp4", square=True), Format.get("mxfp8", square=True)),
    Recipe(
        Format("e4m3", 16, rounding="floor"), Format("e2m1", 128, rounding="even"), Format("e3m2", 64, rounding="ceil")
    ),
    Recipe(Format("int4"), Format("int2", rounding="floor"), Format("ternary")),
    Recipe(None, "mxfp4", None),
    Recipe(None, "fp8_block128", "mxfp8"),
    Recipe("mxfp8", None, "mxfp8"),
    Recipe(None, None, "mxfp8"),
    Recipe("mxfp4", "mxfp4", None),
    Recipe("nvfp4", "nvfp4", None),
    Recipe(exact=True),
]


@each_kind
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_every_format(backend, name, norm):
    check_layer(make_layer(160, 72, norm, name), randn(2, 21, 160, dtype=torch.float32))


@each_kind
@pytest.mark.parametrize("recipe", MIXED, ids=range(len(MIXED)))
def test_mixed_recipes(backend, recipe, norm):
    check_layer(make_layer(160, 72, norm, recipe), randn(42, 160, dtype=torch.float32))


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128", Recipe(None, "mxfp4", None)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=format_test_id)
def test_half_precision(backend, dtype, recipe):
    check_layer(make_layer(256, 144, "mx", recipe, dtype), randn(48, 256, dtype=dtype))


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block128"])
@pytest.mark.parametrize(
    ("tokens", "width", "out", "norm"),
    [(1, 576, 33, "mx"), (33, 100, 1, "rms"), (129, 7, 130, None), (3, 1152, 16, "rms")],
)
def test_ragged_sizes(backend, tokens, width, out, norm, recipe):
    check_layer(make_layer(width, out, norm, recipe), randn(tokens, width, dtype=torch.float32))


def test_squares_on_ragged_sizes(backend):
    square = Format.get("mxfp8", square=True)
    check_layer(make_layer(100, 33, None, Recipe(square, square, square)), randn(70, 100, dtype=torch.float32))


def test_rows_too_wide_for_registers(backend):
    layer, x = make_layer(24_576, 16, "rms"), randn(2, 24_576, dtype=torch.float32)
    with torch.no_grad():
        assert_near(layer(x), compute_expected(x, *get_parameters(layer), randn(2, 16), "mxfp8", "rms")[0])


@needs_gpu
def test_more_than_2_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    layer = make_layer(4096, 32, "rms", dtype=torch.bfloat16, bias=False)
    x = torch.randn(2**19 + 64, 4096, dtype=torch.bfloat16, device=DEVICE)
    x[-1, 0], grad = 1e6, torch.zeros(len(x), 32, dtype=x.dtype, device=DEVICE)
    grad[-64:] = randn(64, 32)
    y, x_grad, *rest = compute_results(layer, x, grad)
    for whole, alone in zip(
        (y[-64:], x_grad[-64:], *rest[:2]), compute_results(layer, x[-64:], grad[-64:]), strict=False
    ):
        assert_near(whole, alone.double(), roundings=2)


def test_a_vector(backend):
    check_layer(make_layer(64, 32, "rms"), randn(64, dtype=torch.float32))


def test_norm_options(backend):
    for norm in (Norm("mx", p=1, block=64), "rms"):
        check_layer(make_layer(128, 32, norm, eps=0.5, weight_offset=1.0), randn(9, 128, dtype=torch.float32))


@each_kind
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128"])
def test_no_tokens(backend, recipe, norm):
    y, x_grad, *grads = compute_results(make_layer(64, 32, norm, recipe), randn(2, 0, 64), randn(2, 0, 32))
    assert (y.shape, x_grad.shape) == ((2, 0, 32), (2, 0, 64))
    assert all(grad is None or not grad.any() for grad in grads)


@each_kind
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_block128"])
def test_zeros(backend, recipe, norm):
    layer, x, grad = make_layer(64, 32, norm, recipe, bias=False), randn(5, 64), randn(5, 32)
    y, x_grad, _, weight_grad, _ = compute_results(layer, 0 * x, grad)
    assert not y.any() and not weight_grad.any() and x_grad.isfinite().all()
    assert all(t is None or not t.any() for t in compute_results(layer, x, 0 * grad)[1:])


@each_kind
def test_nan_propagates(backend, norm):
    layer, x, grad = make_layer(64, 32, norm), randn(40, 64), randn(40, 32)
    clean = compute_results(layer, x, grad)
    x[3, 5], grad[7, 2] = math.nan, math.inf
    y, x_grad, _, weight_grad, _ = compute_results(layer, x, grad)
    assert y[3].isnan().all() and x_grad[7].isnan().all()
    assert weight_grad[2].isnan().all() and weight_grad[:, 5].isnan().all()
    assert_same_values(y[4:], clean[0][4:])


@each_kind
def test_strided_tensors(backend, norm):
    layer = make_layer(64, 32, norm)
    for x in (randn(12, 200)[:, 3:67], randn(64, 12).T, randn(3, 9, 64)[:, 2:6]):
        grad = randn(32, *x.shape[:-1]).movedim(0, -1)
        check_layer(layer, x, grad)
    layer.weight = torch.nn.Parameter(randn(64, 32).T)
    check_layer(layer, randn(12, 64), randn(1, 1).expand(12, 32))


@each_kind
@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32], ids=format_test_id)
@pytest.mark.parametrize("recipe", ["mxfp8", Recipe(None, "mxfp8", None)], ids=str)
def test_autocast_quantizes_the_float32_parameters(backend, recipe, x_dtype, norm):
    layer = make_layer(128, 64, norm, recipe)
    check_layer(
        layer,
        randn(40, 128, dtype=x_dtype),
        call=torch.autocast(DEVICE, torch.bfloat16)(layer.forward),
        dtype=torch.bfloat16,
    )


@each_kind
def test_float32_parameters_without_autocast(backend, norm):
    check_layer(make_layer(128, 64, norm), randn(40, 128))


def test_no_recipe_is_the_plain_layer(backend):
    layer, x = make_layer(64, 32, "rms", None), randn(5, 64, dtype=torch.float32)
    assert_same_values(layer(x), F.linear(mxnorm.rms_norm(x, layer.norm_weight), layer.weight, layer.bias))
    layer = make_layer(64, 32, None, None)
    assert_same_values(layer(x), F.linear(x, layer.weight, layer.bias))
    assert layer(x.bfloat16()).dtype == torch.bfloat16


def test_several_outputs_share_the_norm_and_the_gemms(backend):
    several, x, grad = make_layer(64, (32, 8, 8), "mx"), randn(5, 64), randn(5, 48)
    assert [y.shape for y in several(x)] == [(5, 32), (5, 8), (5, 8)]
    with OpRecorder() as recorder:
        compute_results(several, x, grad, lambda x: torch.cat(several(x), -1))
    assert (recorder.count("gemm"), recorder.count("norm_backward"), recorder.norm_count) == (3, 1, 1)
    check_layer(several, x, grad, lambda x: torch.cat(several(x), -1))


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_no_normalized_tensor_is_written(kernels, norm):
    layer, x = make_layer(64, 32, norm), randn(48, 64)
    with OpRecorder() as recorder:
        layer(x)
    assert not [t for t in recorder.outputs if t.shape == x.shape and t.itemsize > 1]


@pytest.mark.parametrize(
    ("trained", "gemm_count"), [({"x"}, 2), ({"weight"}, 2), ({"norm_weight"}, 2), ({"bias"}, 1), ({"x", "weight"}, 3)]
)
def test_only_the_required_gemms_run(backend, trained, gemm_count):
    layer, x, grad = make_layer(64, 32, "rms"), randn(5, 64), randn(5, 32)
    all_grads = dict(zip(("x", "norm_weight", "weight", "bias"), compute_results(layer, x, grad)[1:], strict=True))
    leaves = {"x": x, **dict(layer.named_parameters())}
    for name, leaf in leaves.items():
        leaf.requires_grad_(name in trained)
    with OpRecorder() as recorder:
        layer(x).backward(grad)
    assert recorder.count("gemm") == gemm_count
    for name in trained:
        assert_same_values(leaves[name].grad, all_grads[name])


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(backend, norm, reentrant):
    layer, x, grad = make_layer(64, 32, norm), randn(5, 64).requires_grad_(), randn(5, 32)
    expected = compute_results(layer, x, grad)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    y.backward(grad, retain_graph=True)
    y.backward(grad)
    for leaf, once in zip((x, *get_parameters(layer)), expected[1:], strict=True):
        if leaf is not None:
            assert_same_values(leaf.grad, 2 * once)


@each_kind
@pytest.mark.parametrize("training", [False, True])
def test_an_updated_weight_is_used(backend, norm, training):
    layer, x = make_layer(64, 32, norm).train(training), randn(5, 64)
    layer(x).sum().backward()
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()
    for parameter in layer.parameters():
        parameter.data.mul_(3)
    fresh = make_layer(64, 32, norm)
    fresh.load_state_dict(layer.state_dict())
    with torch.no_grad():
        assert_same_values(layer(x), fresh(x))


@each_kind
def test_inputs_are_only_read_and_the_output_may_be_written(backend, norm):
    layer, x, grad = make_layer(64, 32, norm), randn(2, 5, 64), randn(2, 5, 32)
    tensors = [x, grad, *layer.parameters()]
    before = [t.detach().clone() for t in tensors]
    compute_results(layer, x, grad, lambda x: layer(x).relu_())
    for tensor, earlier in zip(tensors, before, strict=True):
        assert_same_values(tensor.detach(), earlier)


@each_kind
def test_meta_device(norm):
    with torch.device("meta"):
        layer = mxnorm.nn.Linear(64, 32) if norm is None else mxnorm.nn.NormLinear(64, 32, True, norm=norm)
        layer(torch.empty(5, 64)).sum().backward()
    assert layer.weight.grad.shape == (32, 64)
    layer.to_empty(device=DEVICE).reset_parameters()
    assert 0.11 < layer.weight.abs().max() <= 1 / 8
    check_layer(layer, randn(5, 64))


def test_modules_copy_pickle_and_print():
    layer, x = make_layer(64, (16, 16), Norm("mx", p=1), Recipe(None, "nvfp4", exact=True)), randn(5, 64)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.recipe.code == layer.recipe.code
        assert_same_values(twin(x)[1], layer(x)[1])
    assert "recipe=Recipe(input=None, weight='nvfp4', grad='mxfp8', exact=True)" in repr(layer)
    assert repr(mxnorm.nn.Linear(4, 8)) == "Linear(in_features=4, out_features=8, bias=True, recipe='mxfp8')"
    assert list(layer.state_dict()) == ["norm_weight", "weight", "bias"]
    torch.nn.Linear(4, 8).load_state_dict(mxnorm.nn.Linear(4, 8).state_dict())


def test_recipes():
    assert Recipe.get("mxfp4") == Recipe("mxfp4", Format("e2m1"), "mxfp8")
    assert Recipe.get("fp8_block128") == Recipe(*["fp8_block128"] * 3)
    assert all(Recipe.from_code(recipe.code) == recipe for recipe in MIXED)
    assert len({*MIXED, *copy.deepcopy(MIXED)}) == len(MIXED)


@each_kind
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_blocks_scaled_in_opposition_in_all_three_gemms(backend, recipe, norm):
    """Every GEMM's result depends on blocks far below their row's amax."""
    layer = make_layer(128, 64, norm, recipe, bias=False)
    tokens, features, outputs = (2.0 ** (20 - 40 * (torch.arange(n, device=DEVICE) // 32 % 2)) for n in (96, 128, 64))
    with torch.no_grad():
        layer.weight *= outputs[:, None] / features
    x = randn(96, 128, dtype=torch.float32) * features * (1 if norm else tokens[:, None])
    grad = randn(96, 64, dtype=torch.float32) / outputs / tokens[:, None]
    expected = compute_expected(x, *get_parameters(layer), grad, recipe, norm)
    for actual, reference in zip(compute_results(layer, x, grad), expected, strict=True):
        if reference is not None:
            assert compute_relative_error(actual, reference, dim=-1) < 0.01
            assert_near(actual, reference)


def test_agrees_with_torchao():
    mx_mm = pytest.importorskip("torchao.prototype.moe_training.mxfp8_linear").mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.quantization.quantize_.common import KernelPreference

    def run_torchao(x):
        y, fp8 = F.rms_norm(x, (512,), layer.norm_weight, 1e-6), torch.float8_e4m3fn
        casts = config.MXFP8Dim0CastKernelChoice.TORCH, config.MXFP8Dim1CastKernelChoice.TORCH
        rounding = config.ScaleCalculationMode.RCEIL
        return mx_mm.apply(y, layer.weight, fp8, fp8, fp8, 32, KernelPreference.EMULATED, *casts, rounding, False)

    layer, x, grad = make_layer(512, 256, "rms", dtype=torch.bfloat16, bias=False), randn(256, 512), randn(256, 256)
    for actual, baseline in zip(
        compute_results(layer, x, grad)[:4], compute_results(layer, x, grad, run_torchao), strict=False
    ):
        assert compute_relative_error(actual, baseline.double()) < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Recipe(weight="fp8"), "weight must be one of"),
        (lambda: Recipe(exact=1), "exact must be True or False"),
        (lambda: mxnorm.nn.Linear(4, 4, recipe="fp8"), "recipe must be one of"),
        (lambda: mxnorm.nn.Linear(0, 4), "in_features must be a whole number"),
        (lambda: mxnorm.nn.NormLinear(32, (4, 2.0), norm="rms"), "out_features must be a whole number"),
        (lambda: mxnorm.nn.NormLinear(32, (), norm="rms"), "out_features must be a whole number"),
        (lambda: mxnorm.nn.NormLinear(40, 4, norm="mx"), "in_features must be a multiple"),
        (lambda: mxnorm.nn.NormLinear(32, 4, norm=None), "norm must be one of"),
        (lambda: mxnorm.nn.NormLinear(32, 4, norm="rms", eps=-1), "eps must be at least"),
        (lambda: mxnorm.nn.RMSNorm((2, 32), recipe="mxfp8"), "recipe needs a norm over the last dimension"),
        (lambda: mxnorm.nn.Linear(4, 4)(torch.ones(2, 5)), "x's last dimension must be in_features"),
        (lambda: mxnorm.nn.Linear(4, 4)([1.0] * 4), "x must be a torch.Tensor"),
        (lambda: mxnorm.nn.Linear(4, 4)(torch.ones(4).long()), "x must have dtype"),
        (lambda: mxnorm.nn.Linear(4, 4).double()(torch.ones(4)), "weight must have dtype"),
        (lambda: mxnorm.nn.Linear(4, 4, device="meta")(torch.ones(4)), "weight is on meta"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_no_second_derivative():
    x = randn(5, 64).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(make_layer(64, 32, None)(x).sum(), x, create_graph=True)
