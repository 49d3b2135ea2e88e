"""Which modules `convert` changes, which it leaves, and what it refuses."""

import copy
from types import MethodType

import pytest
import torch
from hf_models import make_small_model, run_model, transformers
from layer_model import compute_relative_error
from small_configs import build_small_model

import mxnorm
from mxnorm import Norm

load = transformers.AutoModelForCausalLM.from_pretrained


def get_details(model):
    return {row.name: row.detail for row in mxnorm.describe(model)}


@pytest.mark.parametrize(
    "select", [lambda m: m, copy.deepcopy, lambda m: m.model.layers[1]], ids=["model", "copy", "layer"]
)
def test_a_loaded_rmsnorm_is_replaced_only_with_force(select, tmp_path):
    make_small_model().save_pretrained(tmp_path)
    model = select(load(tmp_path))
    for _ in range(2):
        with pytest.raises(
            ValueError, match=r"would replace the norm that .*input_layernorm was loaded with.*force=True"
        ):
            mxnorm.convert(model, norm="mx")
        assert not any(isinstance(module, mxnorm.nn.MXNorm) for module in model.modules())
        mxnorm.convert(model, norm="rms")
    mxnorm.convert(model, norm="mx", force=True)
    mxnorm.convert(model, norm="mx", recipe="mxfp4")
    assert any(isinstance(module, mxnorm.nn.MXNorm) for module in model.modules())


def test_a_new_model_from_a_checkpoints_config_takes_any_norm(tmp_path):
    make_small_model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert isinstance(mxnorm.convert(model, norm="mx").model.layers[0].input_layernorm, mxnorm.nn.MXNorm)


def test_a_loaded_mxnorm_is_kept(tmp_path):
    mxnorm.convert(make_small_model(), norm="mx").save_pretrained(tmp_path)
    model = copy.deepcopy(load(tmp_path))
    expected = run_model(model)
    for norm in ("rms", Norm("mx", p=1)):
        with pytest.raises(ValueError, match="force=True"):
            mxnorm.convert(model, norm=norm)
    mxnorm.convert(model, norm="mx", skip=["model.layers.0"])
    assert torch.equal(run_model(model), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_layers_whose_parent_reads_their_weight_are_left(mode):
    encoder = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    model, x = torch.nn.Sequential(encoder, torch.nn.Linear(32, 256)), torch.randn(2, 5, 32)
    with mode():
        expected = encoder(x)
        mxnorm.freeze(mxnorm.convert(model, norm="rms"))
        assert torch.equal(encoder(x), expected)
    assert get_details(model)["0.linear1"] == "left: its parent reads its weight directly"
    encoder.linear1 = mxnorm.nn.Linear(32, 64)
    with pytest.raises(ValueError, match=r"0\.linear1 cannot be frozen: its parent reads its weight"):
        mxnorm.freeze(model)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_are_listed_as_left(model_type):
    model = build_small_model(model_type)
    with pytest.warns(UserWarning, match=r"quantises only \d+% of the parameters"):
        description = mxnorm.describe(mxnorm.convert(model, norm="rms"))
    assert "stacked experts" in get_details(model)["model.layers.*.mlp.experts"]
    assert sum(row.parameter_count for row in description) >= sum(p.numel() for p in model.parameters() if p.ndim > 1)
    quantized_count = sum(m.weight.numel() for m in model.modules() if isinstance(m, mxnorm.nn.Linear))
    assert description.converted_fraction == quantized_count / model.num_parameters()
    assert f"{description.converted_fraction:.1%}" in str(description)


def test_gpt2_converts_trains_and_takes_lora(recwarn):
    peft = pytest.importorskip("peft")
    model = mxnorm.convert(build_small_model("gpt2"), norm="rms")
    assert not [warning for warning in recwarn if "mxnorm" in str(warning.message)]
    layer, x = model.transformer.h[0].mlp.c_fc, torch.randn(5, 64)
    twin = mxnorm.nn.Linear(64, 256)
    twin.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    for each in (layer, twin):
        each(x).square().sum().backward()
    assert torch.equal(layer.weight.grad, twin.weight.grad.T)
    expected = run_model(model)
    config = peft.LoraConfig(r=4, target_modules=["c_fc"], fan_in_fan_out=True)
    assert torch.equal(run_model(peft.get_peft_model(mxnorm.freeze(model), config)), expected)
    assert mxnorm.unfreeze(model).transformer.h[0].mlp.c_proj.weight.shape == (256, 64)


@pytest.mark.filterwarnings("ignore:mxnorm.convert quantises only")
@pytest.mark.parametrize("model_type", ["t5", "llama4", "qwen3_5", "qwen3_vl", "qwen2_moe"])
def test_heads_vision_encoders_and_routers_stay(model_type):
    model = mxnorm.convert(build_small_model(model_type), norm="rms")
    names = [name for name, module in model.named_modules() if type(module).__module__.startswith("mxnorm.")]
    excluded = ("lm_head", "vision", "visual", "projector", "router", "expert_gate")
    assert names and not [name for name in names if any(part in name for part in excluded)]


class ScaledNorm(torch.nn.Module):
    """An RMSNorm of an unknown class, with Gemma's offset. `variant` makes it something else."""

    def __init__(self, variant=None):
        super().__init__()
        self.weight, self.epsilon, self.variant = torch.nn.Parameter(torch.randn(64) / 4), 1e-3, variant

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.variant == "centered" else x
        groups = x.unflatten(-1, (2 if self.variant == "grouped" else 1, -1))
        mean_square = groups.square().mean(-1, keepdim=True)
        rms = (
            mean_square.sqrt() + self.epsilon if self.variant == "eps outside" else (mean_square + self.epsilon).sqrt()
        )
        return (groups / rms).flatten(-2) * (self.weight + 1) * (1.01 if self.variant == "scaled" else 1)


def test_a_norm_is_recognized_by_its_output():
    model, x = torch.nn.Sequential(ScaledNorm(), torch.nn.Linear(64, 8)), torch.randn(5, 64) / 30
    expected, random_state = model[0](x), torch.get_rng_state()
    mxnorm.convert(model, norm="rms", groups={"0": ["1"]})
    assert isinstance(model[0], mxnorm.nn.RMSNorm) and compute_relative_error(model[0](x), expected.double()) < 1e-6
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("variant", ["centered", "grouped", "eps outside", "scaled"])
def test_another_formula_is_refused(variant):
    model = torch.nn.Sequential(ScaledNorm(variant), torch.nn.Linear(64, 8))
    with pytest.raises(TypeError, match="0 is a ScaledNorm, and not an RMSNorm"):
        mxnorm.convert(model, norm="rms", groups={"0": ["1"]})


def test_register_family(monkeypatch):
    monkeypatch.setattr("mxnorm.models.families._REGISTERED", {})
    mxnorm.register_family("llama", {"post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"]})
    block = mxnorm.convert(make_small_model(), norm="mx").model.layers[0]
    assert isinstance(block.post_attention_layernorm, mxnorm.nn.MXNorm)
    assert not isinstance(block.input_layernorm, mxnorm.nn.MXNorm)
    mxnorm.register_family("llama", {"input_layernorm": ["self_attn.query"]})
    with pytest.raises(ValueError, match=r"no decoder layer has both input_layernorm and self_attn\.query"):
        mxnorm.convert(make_small_model(), norm="mx")
    with pytest.raises(TypeError, match="groups must map"):
        mxnorm.register_family("llama", ["input_layernorm"])


class KernelNorm(torch.nn.Module):
    """Stands in for a hub kernel, which runs only on a GPU."""

    def forward(self, hidden_states):
        raise RuntimeError("needs a GPU")


@pytest.mark.parametrize("library", ["kernels", "liger"])
def test_a_norm_whose_forward_is_a_kernel(library, monkeypatch):
    model = make_small_model()
    expected = run_model(mxnorm.convert(copy.deepcopy(model), norm="mx"))
    norms = [module for name, module in model.named_modules() if name.endswith("layernorm")]
    for norm in norms:
        if library == "kernels":
            pytest.importorskip("kernels.layer.layer")._replace_forward(norm, KernelNorm, repo="a repository")
        else:
            monkeypatch.setattr(KernelNorm.forward, "__module__", "liger_kernel.transformers.rms_norm")
            norm.forward = MethodType(KernelNorm.forward, norm)
    assert torch.equal(run_model(mxnorm.convert(model, norm="mx").train().eval()), expected)
    mxnorm.convert(model, norm="rms", recipe=None)
    assert all(norm.forward.__func__ is KernelNorm.forward for norm in norms)


def test_a_norm_whose_forward_computes_something_else_is_refused():
    model = make_small_model()
    norm = model.model.layers[0].input_layernorm
    norm.forward = MethodType(lambda self, x: x * self.weight, norm)
    with pytest.raises(ValueError, match="input_layernorm cannot be converted: its forward method has been replaced"):
        mxnorm.convert(model, norm="rms")
