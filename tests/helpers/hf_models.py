"""Small random Transformers models, and a plain fake-quantised twin of a converted one."""

import copy

import pytest
import torch

import mxnorm

transformers = pytest.importorskip("transformers")

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text"]


def make_small_config(family):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    return transformers.AutoConfig.for_model(family, **sizes, **heads, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def make_small_model(family="llama", config=None):
    """Return a random model whose norm weights are far from one."""
    model = transformers.AutoModelForCausalLM.from_config(config or make_small_config(family), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn(parameter.shape) / 3
    return model.eval()


def make_tokens():
    return torch.arange(32).view(2, 16) * 7 % 47 + 3


def run_model(model):
    with torch.no_grad():
        return model(make_tokens()).logits


def multiply_fake_quantized(a, b):
    return torch.mm(mxnorm.fake_quantize(a.contiguous()), mxnorm.fake_quantize(b.contiguous()).T)


class FakeLinear(torch.autograd.Function):
    """A fake-quantised linear layer, where x equals `inputs * norm_weight`."""

    @staticmethod
    def forward(ctx, x, weight, inputs, norm_weight):
        ctx.saved = weight, inputs, norm_weight
        return multiply_fake_quantized(inputs, weight * norm_weight)

    @staticmethod
    def backward(ctx, grad):
        weight, inputs, norm_weight = ctx.saved
        return (
            multiply_fake_quantized(grad, weight.T),
            multiply_fake_quantized(grad.T, inputs.T) * norm_weight,
            None,
            None,
        )


def make_fake_quantized_twin(model, norm):
    """Return a copy in MXFP8. Hooks find each norm's consumers, so that mxnorm's table of families is not used."""
    twin, input_norms, outputs = copy.deepcopy(model), set(), {}
    blocks = twin.model.layers
    norms = [module for module in blocks.modules() if "RMSNorm" in type(module).__name__]
    layers = [module for module in blocks.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [module.register_forward_hook(lambda m, _, y: outputs.update({y: m})) for module in norms]
    hooks += [layer.register_forward_pre_hook(lambda _, x: input_norms.add(outputs.get(x[0]))) for layer in layers]
    run_model(twin)
    for hook in hooks:
        hook.remove()
    function, offset = mxnorm.mx_norm if norm == "mx" else mxnorm.rms_norm, float("gemma" in model.config.model_type)

    def apply_norm(module, x):
        y = function(x, module.weight, model.config.rms_norm_eps, weight_offset=offset)
        if norm == "mx":
            y.parts = function(x.detach(), None, model.config.rms_norm_eps), module.weight.detach() + offset
        return y

    def apply_linear(layer, x):
        inputs, norm_weight = getattr(x, "parts", (x.detach(), 1.0))
        y = FakeLinear.apply(x.flatten(0, 1), layer.weight, inputs.flatten(0, 1), norm_weight).unflatten(0, x.shape[:2])
        return y if layer.bias is None else y + layer.bias

    for modules, forward in ((input_norms - {None}, apply_norm), (layers, apply_linear)):
        for module in modules:
            module.forward = forward.__get__(module)
    return twin
