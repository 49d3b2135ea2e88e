"""The module that each provider runs in a `LayerCase`. All modules of a case start from the same parameters."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from .. import Format, Recipe, convert, freeze
from ..nn import NormLinear
from .baselines import get_torchao_element
from .cases import EPS
from .layer_cases import HEAD_DIM, LayerCase


class _NormThenLinear(torch.nn.Module):
    def __init__(self, case: LayerCase) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(case.in_features, case.out_features, bias=False, device="meta")
        self.norm_weight, self.linear.weight = map(torch.nn.Parameter, case.make_parameters())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(F.rms_norm(x, x.shape[-1:], self.norm_weight, EPS))


class _Decoder(torch.nn.Module):
    """Transformers' Llama layer on one causal sequence. As in Llama 3, four query heads share each key-value head."""

    def __init__(self, case: LayerCase) -> None:
        from transformers.models.llama import modeling_llama as llama

        super().__init__()
        head_count = case.in_features // HEAD_DIM
        options: dict[str, Any] = {
            "hidden_size": case.in_features,
            "intermediate_size": case.out_features,
            "num_attention_heads": head_count,
            "num_key_value_heads": head_count if head_count % 4 else head_count // 4,
            "rms_norm_eps": EPS,
            "attn_implementation": "sdpa",
        }
        config = llama.LlamaConfig(**options)
        with torch.device("meta"):
            self.layer = llama.LlamaDecoderLayer(config, 0)
        shapes = {name: parameter.shape for name, parameter in self.layer.named_parameters()}
        values = {name: case.make_parameter(*shape, seed=100 + i) for i, (name, shape) in enumerate(shapes.items())}
        self.layer.load_state_dict(values, assign=True)
        positions = torch.arange(case.tokens, device=case.device)[None]
        self.position_embeddings = llama.LlamaRotaryEmbedding(config).to(case.device)(
            case.sample_gaussian(1, seed=0), positions
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x[None], position_embeddings=self.position_embeddings).squeeze(0)


def build_unquantized_layer(case: LayerCase) -> torch.nn.Module:
    return _Decoder(case) if case.op == "decoder" else _NormThenLinear(case)


def build_mxnorm_layer(case: LayerCase, norm: str) -> torch.nn.Module:
    if case.op == "decoder":
        return convert(build_unquantized_layer(case), norm=norm, recipe=case.format_name)
    layer = NormLinear(case.in_features, case.out_features, norm=norm, recipe=case.format_name, eps=EPS, device="meta")
    layer.norm_weight, layer.weight = map(torch.nn.Parameter, case.make_parameters())
    return layer if case.is_training else freeze(layer)


def get_baseline_builders(
    case: LayerCase, selected: Sequence[str]
) -> dict[str, Callable[[LayerCase], torch.nn.Module]]:
    """Return a builder for each selected baseline that is installed and supports `case`."""
    format = Format.get(case.format_name)
    has_whole_blocks = not any(size % format.block for size in (case.tokens, case.in_features, case.out_features))
    supports_torchao = has_whole_blocks and format.scale == "e8m0" and not format.encoding.is_integer
    candidates = [
        ("torch", build_unquantized_layer, True),
        (
            "torchao",
            _build_torchao_layer,
            case.is_training and supports_torchao and case.dtype != torch.float16 and find_spec("torchao"),
        ),
        ("unfused", _build_unfused_layer, case.op == "decoder"),
    ]
    return {name: build for name, build, is_supported in candidates if is_supported and name in selected}


def _build_unfused_layer(case: LayerCase) -> torch.nn.Module:
    """mxnorm's linear layers after the model's own RMSNorm, like the baseline of the MXNorm paper."""
    return convert(build_unquantized_layer(case), norm="rms", recipe=case.format_name, skip="*layernorm", fuse=False)


def _build_torchao_layer(case: LayerCase) -> torch.nn.Module:
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.quantization.quantize_.common import KernelPreference

    recipe = Recipe.get(case.format_name)
    elements = [get_torchao_element(format) for format in (recipe.input, recipe.weight, recipe.grad) if format]
    # torchao's Triton and CUDA cast kernels require Blackwell.
    cast_kernels = config.MXFP8Dim0CastKernelChoice.TORCH, config.MXFP8Dim1CastKernelChoice.TORCH
    rounding = config.ScaleCalculationMode.RCEIL
    options = (*elements, Format.get(case.format_name).block, KernelPreference.EMULATED, *cast_kernels, rounding, False)

    class EmulatedLinear(torch.nn.Linear):
        def forward(self, input: torch.Tensor) -> torch.Tensor:
            return mx_mm.apply(input, self.weight, *options)

    model = build_unquantized_layer(case)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = EmulatedLinear
    return model
