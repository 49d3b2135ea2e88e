"""Freezing the layers that fold a separate MXNorm's weight, and `unfreeze`."""

import copy
from pathlib import Path

import pytest
import torch
from layer_model import Block, assert_near, compute_gradients, compute_relative_error, make_layer
from support import DEVICE, assert_same_values, randn

import mxnorm

each_recipe = pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4"])


@each_recipe
@pytest.mark.parametrize("has_run", [False, True])
def test_freezing_keeps_the_output(recipe, has_run):
    block, x = Block("mx", recipe, device="cpu", weight_offset=1.0), torch.randn(5, 128).bfloat16()
    block.norm.weight.data[3] = -1  # weight_offset + weight is zero
    expected = (block if has_run else copy.deepcopy(block))(x)
    for actual, before in zip(mxnorm.freeze(block)(x), expected, strict=True):
        assert_same_values(actual, before)


def test_a_norm_weight_that_changes_after_freezing_is_applied(backend):
    block, x = Block("mx"), randn(5, 128, dtype=torch.float32)
    twin = copy.deepcopy(block)
    mxnorm.freeze(block)
    for each in (block, twin):
        each.norm.weight.data *= 4
    assert_near(block(x)[0], twin(x)[0].double())


def test_frozen_layers_pass_the_gradient_of_their_dequantized_weight(backend):
    block, x = mxnorm.freeze(Block("mx")), randn(5, 128, dtype=torch.float32)

    def run_plain(x):
        y = mxnorm.mx_norm(x, block.norm.weight)
        return tuple(y @ layer.dequantize().T + layer.bias for layer in block.layers)

    (_, x_grad, grads), (_, expected_x_grad, expected_grads) = (
        compute_gradients(block, x),
        compute_gradients(block, x, call=run_plain),
    )
    assert_near(x_grad, expected_x_grad.double())
    assert_near(grads["norm.weight"], expected_grads["norm.weight"].double())


def test_a_frozen_layer_takes_an_input_that_a_hook_changed(backend):
    block, x = Block("mx"), randn(64, 128, dtype=torch.float32)
    expected = torch.nn.functional.linear(2 * block.norm(x), block.q.weight, block.q.bias)
    mxnorm.freeze(block).norm.register_forward_hook(lambda _module, _inputs, y: 2 * y)
    assert compute_relative_error(block(x)[0], expected.double()) < 2**-4


def test_frozen_layers_compile(backend):
    block, x = mxnorm.freeze(Block("mx", "mxfp4")), randn(5, 128)
    torch._dynamo.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert_same_values(torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0], block(x)[0])


def test_unknown_consumers_are_refused_until_the_model_has_run():
    block, x = Block("mx"), randn(5, 128)
    model = torch.nn.ModuleDict({"norm": block.norm, "q": block.q})
    with pytest.raises(ValueError, match=r"norm is an MXNorm .* call the model once"):
        mxnorm.freeze(model)
    assert not block.q.is_frozen
    expected = block(x)[0]
    mxnorm.freeze(model)
    assert_near(block(x)[0], expected.double())


def test_a_state_dict_decides_which_layers_hold_the_norm_weight():
    block, x = mxnorm.freeze(Block("mx", "mxfp4")), randn(5, 128)
    fresh = Block("mx", "mxfp4").to("meta")
    mxnorm.freeze(torch.nn.ModuleList(fresh.children()))
    fresh.load_state_dict(block.state_dict(), assign=True)
    assert_same_values(fresh(x)[0], block(x)[0])


def test_a_block_frozen_by_0_5_1_reproduces_its_outputs():
    """The file was written by mxnorm 0.5.1, whose frozen layers never held a separate norm's weight."""
    saved = torch.load(Path(__file__).parents[1] / "data" / "frozen_block_v1.pt", weights_only=True)
    block = mxnorm.freeze(Block("mx", "mxfp4", device="cpu"))
    for _ in range(2):
        block.load_state_dict(saved["state"])
        torch.testing.assert_close(block(saved["x"]), saved["outputs"])
        assert block.state_dict().keys() == saved["state"].keys()


@pytest.mark.parametrize("norm", [None, "rms", "mx", "separate"])
def test_unfreeze(norm):
    model = Block("mx", "mxfp4") if norm == "separate" else make_layer(128, 64, norm, "mxfp4")
    x, names = randn(5, 128, dtype=torch.float32), set(model.state_dict())
    expected = compute_gradients(mxnorm.freeze(model), x)[0]
    assert mxnorm.unfreeze(model) is model and set(model.state_dict()) == names
    actual, _, grads = compute_gradients(model, x)
    assert_near(actual[0], expected[0].double())
    assert grads.keys() == names
    with pytest.raises(ValueError, match="no frozen layer"):
        mxnorm.unfreeze(model)


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_train_on_frozen_layers_and_merge_after_unfreeze(use_dora):
    peft = pytest.importorskip("peft")
    block, x = mxnorm.freeze(Block("mx")), randn(64, 128, dtype=torch.float32)
    before = block(x)[0]
    model = peft.get_peft_model(block, peft.LoraConfig(r=4, target_modules=["q"], use_dora=use_dora))
    assert_near(model(x)[0], before.double())
    model(x)[0].sum().backward()
    adapter = block.q.lora_B.default.weight
    assert adapter.grad.any()
    adapter.data = torch.randn(adapter.shape, device=DEVICE) / 4
    expected = model(x)[0]
    with pytest.raises(RuntimeError, match=r"call mxnorm\.unfreeze\(model\) before merging"):
        model.merge_and_unload()
    assert_same_values(model(x)[0], expected)
    assert (
        compute_relative_error(mxnorm.unfreeze(model).merge_and_unload()(x)[0], expected.double())
        < 2**-4
        < compute_relative_error(before, expected)
    )
