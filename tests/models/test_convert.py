"""convert and describe, on Transformers' families and on a user-defined model."""

import copy

import pytest
import torch
from hf_models import (
    FAMILIES,
    make_fake_quantized_twin,
    make_small_config,
    make_small_model,
    make_tokens,
    run_model,
    transformers,
)
from layer_model import assert_near, compute_relative_error
from support import OpRecorder

import mxnorm
from mxnorm import Norm, Recipe

GROUPS = {"blocks.*.norm": ["gate", "up"]}


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.RMSNorm(width)
        self.gate, self.up, self.down = (
            torch.nn.Linear(width, 96),
            torch.nn.Linear(width, 96),
            torch.nn.Linear(96, width),
        )
        self.norm.weight.data += torch.randn(width) / 3

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(self.gate(y).sigmoid() * self.up(y))


class CustomModel(torch.nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.blocks = torch.nn.Sequential(Block(width), Block(width))
        self.final_norm, self.head = torch.nn.RMSNorm(width), torch.nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.final_norm(self.blocks(x)))


def list_converted_names(model):
    """Return the names of our norms and linear layers."""
    classes = mxnorm.nn.Linear, mxnorm.nn.RMSNorm, mxnorm.nn.MXNorm
    return [name for name, module in model.named_modules() if isinstance(module, classes)]


def get_module_state(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


@pytest.mark.parametrize("norm", ["rms", "mx"])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_a_plain_fake_quantized_model(family, norm):
    model = make_small_model(family)
    twin = make_fake_quantized_twin(model, norm)
    assert mxnorm.convert(model, norm=norm) is model
    with OpRecorder() as recorder:
        run_model(model)
    # In each of two blocks: two norms, two more inputs, and the weights
    assert recorder.count("quantize") == 2 * (4 + (4 if family == "phi3" else 7))
    actual, expected = (each(make_tokens(), labels=make_tokens()) for each in (model, twin))
    assert_near(actual.logits, expected.logits.double())
    torch.autograd.backward([actual.loss, expected.loss])
    for parameter, twin_parameter in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(parameter.grad, twin_parameter.grad.double())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_converted_norm_equals_the_familys(family):
    model = make_small_model(family)
    before = run_model(model)
    mxnorm.convert(model, norm="rms", recipe=Recipe(None, None, None))
    assert compute_relative_error(run_model(model), before.double()) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_converting_back_restores_the_original(family):
    model = make_small_model(family)
    before, modules, config, parameters = (
        run_model(model),
        get_module_state(model),
        model.config.to_dict(),
        [*model.parameters()],
    )
    keys = list(model.state_dict())
    mxnorm.convert(model, norm=Norm("mx", p=1), recipe="nvfp4", skip=["*.o_proj"])
    assert list(model.state_dict()) == keys and not torch.equal(run_model(model), before)
    assert all(current is original for current, original in zip(model.parameters(), parameters, strict=True))
    mxnorm.convert(model, norm="rms", recipe="mxfp8")
    mxnorm.convert(model, norm="rms", recipe=None)
    assert torch.equal(run_model(model), before)
    assert (get_module_state(model), model.config.to_dict()) == (modules, config)


def test_what_stays_in_a_known_family():
    model = mxnorm.convert(make_small_model("gemma3_text"), norm="mx")
    assert {name.rpartition(".")[2] for name in list_converted_names(model)} == {
        *("input_layernorm", "pre_feedforward_layernorm"),
        *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")),
    }
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_converting_again_replaces_the_last_conversion():
    model = make_small_model()
    once = mxnorm.convert(copy.deepcopy(model), norm="rms", recipe="mxfp4", skip="model.layers.0")
    mxnorm.convert(model, norm="mx", skip="model.layers.0")
    mxnorm.convert(model, norm="rms", recipe="mxfp4", skip="model.layers.0")
    assert torch.equal(run_model(model), run_model(once))
    assert list_converted_names(model) == list_converted_names(once) and all(
        name.startswith("model.layers.1.") for name in list_converted_names(model)
    )


def test_mxnorm_without_quantization_and_with_its_layers_skipped():
    model = mxnorm.convert(make_small_model(), norm="mx", recipe=None)
    assert [name.rpartition(".")[2] for name in list_converted_names(model)] == [
        "input_layernorm",
        "post_attention_layernorm",
    ] * 2
    block = mxnorm.convert(model, norm="mx", skip=["*.self_attn"]).model.layers[0]
    assert isinstance(block.input_layernorm, mxnorm.nn.MXNorm) and block.input_layernorm.recipe is None


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family):
    model = mxnorm.convert(make_small_model(family), norm="mx")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    cached = model.generate(make_tokens()[:1, :5], **options)
    assert cached.shape == (1, 8) and torch.equal(
        cached, model.generate(make_tokens()[:1, :5], use_cache=False, **options)
    )


@pytest.mark.parametrize("norm", ["rms", "mx"])
@pytest.mark.parametrize(("family", "start"), [("llama", 1), ("gemma2", 0)])
def test_transformers_initializes_a_model_converted_on_the_meta_device(family, start, norm):
    with torch.device("meta"):
        model = mxnorm.convert(transformers.AutoModelForCausalLM.from_config(make_small_config(family)), norm=norm)
    norm_weight = model.to_empty(device="cpu").model.layers[0].input_layernorm.weight
    norm_weight.data.fill_(7)
    model.init_weights()
    assert (norm_weight == start).all() and run_model(model).isfinite().all()


def test_a_decoder_layer_alone_and_compiled():
    model = make_small_model()
    mxnorm.convert(model.model.layers[0], norm="mx")
    assert len(list_converted_names(model)) == 9
    with torch._functorch.config.patch(enable_autograd_cache=False):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_near(compiled(make_tokens(), use_cache=False).logits, run_model(model).double())


@pytest.mark.parametrize("first", ["convert", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_lora(family, first):
    peft = pytest.importorskip("peft")
    model = make_small_model(family)
    expected = mxnorm.convert(copy.deepcopy(model), norm="mx")
    if first == "convert":
        mxnorm.convert(model, norm="mx")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    if first == "lora":
        mxnorm.convert(adapted, norm="mx")
    assert len(list_converted_names(adapted)) == len(list_converted_names(expected)) and torch.equal(
        run_model(adapted), run_model(expected)
    )
    adapted(make_tokens(), labels=make_tokens()).loss.backward()
    assert all(parameter.grad.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)
    assert torch.equal(run_model(adapted.merge_and_unload()), run_model(expected))


def test_under_accelerates_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    model = make_small_model()
    before, expected = run_model(model), run_model(mxnorm.convert(copy.deepcopy(model), norm="mx"))
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(execution_device="cpu"))
    assert torch.equal(run_model(mxnorm.convert(model, norm="mx")), expected)
    assert torch.equal(run_model(mxnorm.convert(model, norm="rms", recipe=None)), before)


def test_an_unknown_family_keeps_its_norms_and_head():
    model = make_small_model(config=make_small_config("olmo2"))
    with pytest.raises(ValueError, match="norm='mx' needs groups"):
        mxnorm.convert(model, norm="mx")
    assert {name.rpartition("_")[2] for name in list_converted_names(mxnorm.convert(model, norm="rms"))} == {"proj"}


def test_a_vision_tower_stays():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=make_small_config("gemma3_text"), vision_config=vision)
    model = mxnorm.convert(transformers.Gemma3ForConditionalGeneration(config), norm="mx")
    assert len(list_converted_names(model)) == 18 and all(
        "language_model" in name for name in list_converted_names(model)
    )


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_a_user_defined_model(norm):
    model, x = CustomModel(), torch.randn(5, 64)
    before, block = model(x), model.blocks[0]
    mxnorm.convert(model, norm=norm, groups=GROUPS, skip=["head"])
    assert len(list_converted_names(model)) == 8
    fused = mxnorm.nn.NormLinear(64, 96, True, norm=norm, eps=torch.finfo(torch.float32).eps)
    fused.norm_weight, fused.weight, fused.bias = block.norm.weight, block.up.weight, block.up.bias
    assert torch.equal(block.up(block.norm(x)), fused(x))
    CustomModel().load_state_dict(model.state_dict())
    model.load_state_dict(model.state_dict())
    assert torch.equal(mxnorm.convert(model, norm="rms", recipe=None)(x), before) and not list_converted_names(model)


def test_hooks_stay_and_a_meta_model_converts():
    with torch.device("meta"):
        model, seen = CustomModel(), []
    model.blocks[0].norm.register_forward_hook(lambda *_: seen.append(1))
    mxnorm.convert(model, norm="mx", groups=GROUPS)(torch.empty(2, 64, device="meta"))
    assert seen == [1]


def test_a_bare_linear_layer_and_one_that_is_never_called():
    assert isinstance(mxnorm.convert(torch.nn.Linear(4, 4), norm="rms"), mxnorm.nn.Linear)
    model = torch.nn.ModuleList([torch.nn.MultiheadAttention(8, 2), torch.nn.Linear(8, 8)])
    with pytest.warns(UserWarning, match="quantises only 20%"):
        assert list_converted_names(mxnorm.convert(model, norm="rms")) == ["1"]


def test_describe():
    model = mxnorm.convert(make_small_model("qwen3"), norm="mx", recipe="mxfp4", skip=["model.layers.1.mlp.down_proj"])
    rows = {row.name: row for row in mxnorm.describe(model)}
    assert rows["model.layers.*.input_layernorm"][1:] == (
        2,
        "mxnorm.nn.MXNorm",
        True,
        "MXNorm, p=2, block=32, recipe='mxfp4'",
        128,
    )
    assert rows["model.layers.0.mlp.down_proj"].converted
    assert rows["model.layers.1.mlp.down_proj"].detail == "left: it is in skip"
    assert rows["lm_head"].detail == "left: it is outside the blocks"
    assert "not known to feed" in rows["model.layers.*.self_attn.q_norm"].detail
    assert len(str(mxnorm.describe(model)).splitlines()) == len(rows) + 2
    assert "frozen" in str(mxnorm.describe(mxnorm.freeze(model)))
    assert not any(row.converted for row in mxnorm.describe(CustomModel()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"force": 1}, "force must be True or False"),
        ({"norm": None}, "norm must be one of"),
        ({"recipe": "fp8"}, "recipe must be one of"),
        ({"skip": ["down"]}, "skip: 'down' matches no module"),
        ({"skip": [3]}, "skip must hold module names"),
        ({"skip": "*"}, "no linear layer that can be converted: it is in skip"),
        ({"groups": ["norm"]}, "groups must map"),
        ({"groups": {"norm": ["up"]}}, "groups: 'norm' matches no module"),
        ({"groups": {"*.norm": []}}, "must feed at least one"),
        ({"groups": {"*.norm": ["left"]}}, "is to feed blocks.0.left, which the model does not have"),
        ({"groups": {"*.norm": ["down"]}}, "takes 96 features"),
        ({"groups": {"*.norm": ["norm"]}}, "not a torch.nn.Linear"),
        ({"groups": {"*.gate": ["up"]}}, "not an RMSNorm"),
        ({"groups": GROUPS, "norm": Norm("mx", block=128)}, "blocks.0.norm's width must be a multiple"),
    ],
)
def test_errors_change_nothing(options, message):
    model = mxnorm.convert(CustomModel(), norm="mx", groups=GROUPS)
    before = get_module_state(model)
    with pytest.raises((TypeError, ValueError), match=message):
        mxnorm.convert(model, **{"norm": "rms"} | options)
    assert get_module_state(model) == before


def test_mxnorm_needs_groups_only_once():
    model = CustomModel()
    before = get_module_state(model)
    with pytest.raises(ValueError, match="norm='mx' needs groups"):
        mxnorm.convert(model, norm="mx")
    assert get_module_state(model) == before
    mxnorm.convert(mxnorm.convert(model, norm="mx", groups=GROUPS), norm="mx", recipe="mxfp4")
    assert model.blocks[0].norm.recipe == Recipe.get("mxfp4")


def test_a_frozen_model_is_not_converted_again():
    with pytest.raises(ValueError, match="cannot be converted again: it is frozen"):
        mxnorm.convert(mxnorm.freeze(mxnorm.convert(CustomModel(), norm="rms")), norm="rms", recipe=None)
