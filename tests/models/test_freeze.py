"""Frozen layers, and what their state dicts store."""

import copy
import io
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from layer_model import Block, assert_near, compute_expected, get_parameters, make_layer, round_input
from support import (
    DEVICE,
    DTYPES,
    FORMAT_NAMES,
    OpRecorder,
    assert_same_bytes,
    assert_same_values,
    format_test_id,
    quantize_with_reference,
    randn,
)

import mxnorm
from mxnorm import Recipe
from mxnorm.functional.operands import get_layout

each_kind = pytest.mark.parametrize("norm", [None, "rms", "mx"])


def count_stored_bytes(module):
    return sum(t.nbytes for t in module.state_dict().values())


@pytest.mark.parametrize(
    ("name", "norm"), [*((name, "mx") for name in FORMAT_NAMES), ("mxfp8", None), ("nvfp4", "rms")]
)
def test_equals_the_layer_that_it_was(backend, name, norm):
    layer = make_layer(160, 72, norm, name)
    frozen = mxnorm.freeze(copy.deepcopy(layer))
    for rows in (1, 20, 300):
        x = randn(rows, 160, dtype=torch.float32)
        assert_near(frozen(x), compute_expected(x, *get_parameters(layer), randn(rows, 72), name, norm)[0])
    weight = layer.weight * layer.norm_weight if norm == "mx" else layer.weight
    assert_same_bytes(frozen.weight.quantized(), quantize_with_reference(weight.detach(), name))
    assert [name for name, _ in frozen.named_parameters()] == ["norm_weight", "bias"][norm != "rms" :]


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8_block128"])
def test_weights_only(backend, name, dtype):
    layer = mxnorm.freeze(make_layer(200, 72, None, Recipe(None, name, None), dtype))
    for rows in (3, 300):
        x = randn(rows, 200, dtype=dtype)
        assert_near(layer(x), x.double() @ layer.weight.quantized().dequantize(torch.float64).T + layer.bias)


def make_wide_range_layer(norm, recipe="mxfp8"):
    """Return a layer whose weight's rows span from one binade to many, so that some are flagged."""
    layer = make_layer(256, 72, norm, recipe)
    spreads = randn(72, 8, dtype=torch.float32) * torch.linspace(0, 12, 72, device=DEVICE)[:, None]
    layer.weight.data *= 2 ** spreads.repeat_interleave(32, 1)
    return layer


@pytest.mark.parametrize(
    ("norm", "recipe"), [(None, "mxfp8"), ("rms", Recipe("mxfp4", "mxfp8")), ("mx", Recipe("mxfp8", "mxfp8_e5m2"))]
)
def test_rebased_weights(backend, norm, recipe):
    plain = mxnorm.freeze(make_wide_range_layer(norm, recipe))
    layer = mxnorm.freeze(copy.deepcopy(plain), rebase=True)
    original, rebased = (each.weight.quantized().dequantize().view(72, 8, 32) for each in (plain, layer))
    assert ((rebased - original).abs().amax(2) <= 2**-7 * original.abs().amax(2)).all()
    assert 0 < (layer.weight.base < 0).sum() < 72 and count_stored_bytes(layer) == count_stored_bytes(plain) + 4 * 72
    for rows in (1, 20, 300):
        x, grad = randn(rows, 256, dtype=torch.float32).requires_grad_(), randn(rows, 72, dtype=torch.float32)
        actual, expected = layer(x), plain(x)
        column_amax = expected.abs().amax(0).detach()  # so that each row of the weight counts
        assert_near(actual / column_amax, (expected / column_amax).double())
        assert_near(torch.autograd.grad(actual, x, grad)[0], torch.autograd.grad(expected, x, grad)[0].double())


def test_a_rebased_weight_is_not_rewritten(kernels, monkeypatch):
    layer, x = mxnorm.freeze(make_wide_range_layer("rms"), rebase=True), randn(300, 256)
    plain = mxnorm.freeze(make_wide_range_layer("rms"))
    plain.load_state_dict({**layer.state_dict(), "weight._extra_state": plain.weight.get_extra_state()}, strict=False)
    expected = plain(x)
    monkeypatch.setattr("mxnorm.kernels.quantize.rebase._plan_rebase", Mock(side_effect=RuntimeError("rebased again")))
    assert_same_values(layer(x), expected)
    assert_same_values(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
    if get_layout(x.device, layer.recipe.fprop) == "rebased":
        with pytest.raises(RuntimeError, match="rebased again"):
            plain(x)


@pytest.mark.parametrize("recipe", [Recipe(None, "mxfp8"), Recipe("nvfp4", "mxfp8"), Recipe(exact=True)])
def test_a_rebased_weight_suits_any_later_recipe(backend, recipe):
    layer = mxnorm.freeze(make_layer(256, 72, None), rebase=True)
    layer.recipe, weight = recipe, layer.weight.quantized().dequantize(torch.float64)
    for rows in (3, 300):
        x = randn(rows, 256, dtype=torch.float32)
        assert_near(layer(x), round_input(x, recipe.input) @ weight.T + layer.bias)


def test_a_rebased_state_dict(backend):
    layer = mxnorm.freeze(make_wide_range_layer("mx"), rebase=True)
    misaligned = {name: torch.cat([t[..., :1], t], -1)[..., 1:] for name, t in layer.state_dict().items()}
    fresh = mxnorm.freeze(make_wide_range_layer("mx").to("meta"), rebase=True)
    fresh.load_state_dict(misaligned, assign=True)
    for x in (randn(5, 256), randn(40, 256)):
        assert_same_values(mxnorm.freeze(fresh, rebase=True)(x), layer(x))
    with pytest.raises(RuntimeError, match=r"saved as '.* gain', but this layer holds '.* gain rebased'"):
        layer.load_state_dict(mxnorm.freeze(make_wide_range_layer("mx")).state_dict(), strict=False)


def test_what_is_not_rebased():
    recipes = ("mxfp4", "fp8_block128", Recipe(exact=True), Recipe(None, "mxfp8"), Recipe("mxint8", "mxfp8"))
    model = torch.nn.ModuleList([make_layer(160, 8, None), *(make_layer(128, 8, None, recipe) for recipe in recipes)])
    with pytest.raises(ValueError, match="rebase=True needs a layer with an MXFP8 weight"):
        mxnorm.freeze(model, rebase=True)
    assert not any(layer.is_frozen for layer in model)
    mxnorm.freeze(model.append(make_layer(128, 8, None)), rebase=True)
    assert [layer.weight.is_rebased for layer in model] == [False] * 6 + [True]


def test_holds_about_half_of_bfloat16():
    layer = mxnorm.nn.NormLinear(4096, 28_672, norm="rms", device="meta", dtype=torch.bfloat16)
    assert count_stored_bytes(layer) * 0.52 >= count_stored_bytes(mxnorm.freeze(layer))


@each_kind
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8_block128"])
def test_state_dict_loads_into_a_meta_layer(name, norm):
    safetensors = pytest.importorskip("safetensors.torch")
    layer, x = mxnorm.freeze(make_layer(256, 72, norm, name)), randn(5, 256)
    torch.save(layer.state_dict(), file := io.BytesIO())
    for state in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.load(safetensors.save(layer.state_dict())),
    ):
        fresh = mxnorm.freeze(make_layer(256, 72, norm, name).to("meta"))
        fresh.load_state_dict(state, assign=True)
        assert_same_values(fresh.to(DEVICE)(x), layer(x))


def test_stored_version_1_opens():
    """The file was written by mxnorm 0.2.0. It must never be written again."""
    saved = torch.load(Path(__file__).parents[1] / "data" / "frozen_v1.pt", weights_only=True)
    for name in ("mxfp8", "nvfp4", "fp8_block128"):
        layer = mxnorm.freeze(make_layer(160, 16, "mx", name))
        layer.load_state_dict(saved[name]["state"])
        assert_near(layer(saved["x"].to(DEVICE)).cpu(), saved[name]["output"].double())


@pytest.mark.parametrize(
    ("width", "norm", "name"),
    [(64, "mx", "mxfp8_e5m2"), (64, "mx", "mxint8"), (64, None, "mxfp8"), (60, None, "mxfp8")],
)
def test_bytes_of_another_meaning_are_refused(width, norm, name):
    layer = mxnorm.freeze(make_layer(width, 32, norm, name, bias=False))
    before = layer.weight.codes.clone()
    with pytest.raises(RuntimeError, match="weight was saved as 'mxnorm 1: 32x64 e4m3 32 e8m0 rceil rows gain'"):
        layer.load_state_dict(mxnorm.freeze(make_layer(64, 32, "mx", bias=False)).state_dict(), strict=False)
    assert torch.equal(layer.weight.codes, before)


def test_a_state_dict_that_was_cast_or_stripped_is_refused():
    layer = mxnorm.freeze(make_layer(64, 32, None, "nvfp4"))
    with pytest.raises(RuntimeError, match=r"weight\.codes must have dtype torch\.uint8"):
        layer.load_state_dict({name: t.bfloat16() for name, t in layer.state_dict().items()})
    with pytest.raises(RuntimeError, match="saved as 'no description'"):
        layer.load_state_dict({name: t for name, t in layer.state_dict().items() if "extra" not in name}, strict=False)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8_block128"])
def test_casting_and_moving_keep_the_bytes(name):
    layer = mxnorm.freeze(make_layer(256, 32, "rms", name))
    before = copy.deepcopy(layer.weight).quantized()
    assert_same_bytes(layer.to(torch.bfloat16).float().type(torch.float16).cpu().to(DEVICE).weight.quantized(), before)
    assert layer(randn(3, 256, dtype=torch.float16)).dtype == layer.weight.dtype == torch.float16


@each_kind
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_input_still_has_a_gradient(backend, name, norm):
    layer = mxnorm.freeze(make_layer(64, 32, norm, name))
    x, grad = randn(5, 64, dtype=torch.float32).requires_grad_(), randn(5, 32, dtype=torch.float32)
    y = x if norm is None else mxnorm.rms_norm(x, layer.norm_weight) if norm == "rms" else mxnorm.mx_norm(x)
    expected = torch.autograd.grad(y @ layer.weight.quantized().dequantize().T, x, grad)[0]
    assert_near(torch.autograd.grad(layer(x), x, grad)[0], expected.double())


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_layers_after_a_separate_norm_share_its_output(backend, norm):
    block, x = Block(norm), randn(5, 128, dtype=torch.float32)
    expected = compute_expected(x, block.norm.weight, block.q.weight, block.q.bias, randn(5, 64), "mxfp8", norm)[0]
    assert_near(block(x)[0], expected)
    mxnorm.freeze(block.q)
    assert_near(block(x)[0], expected)
    mxnorm.freeze(block)
    with OpRecorder() as recorder:
        assert_near(block(x)[0], expected)
    # A frozen MXNorm writes its unquantised output in a second call.
    assert recorder.count("quantize") == (1 if norm == "rms" else 2)


def test_lora_on_frozen_layers():
    peft = pytest.importorskip("peft")
    block, x = mxnorm.freeze(Block("rms")), randn(5, 128, dtype=torch.float32)
    before = block(x)[0]
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["q"]), block)
    assert_same_values(output := block(x)[0], before)
    output.sum().backward()
    assert block.q.lora_B.default.weight.grad.any()


def test_what_is_left_alone():
    embedding, plain = torch.nn.Embedding(32, 64, device=DEVICE), make_layer(64, 32, None, Recipe(weight=None))
    model = torch.nn.ModuleList([embedding, head := make_layer(64, 32, None), plain])
    head.weight, before = embedding.weight, embedding.weight.detach().clone()
    assert mxnorm.freeze(mxnorm.freeze(model)) is model
    assert head.is_frozen and not plain.is_frozen and torch.equal(embedding.weight, before)


def test_errors():
    with pytest.raises(ValueError, match=r"model has no mxnorm\.nn\.Linear"):
        mxnorm.freeze(torch.nn.Linear(4, 4))
    model = torch.nn.Sequential(make_layer(64, 32, None), make_layer(64, 32, None).double())
    with pytest.raises(TypeError, match="1's weight must have dtype"):
        mxnorm.freeze(model)
    assert not model[0].is_frozen
    with pytest.raises(ValueError, match="recipe must keep the weight's format"):
        mxnorm.freeze(model[0]).recipe = "mxfp4"
