"""Small mocks of the vLLM 0.36 names that docs/migrating.md imports, with the same calling conventions."""

import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch

MXFP8_KEY, NVFP4_KEY, FP8_KEY = "kMxfp8Dynamic", "kNvfp4Dynamic", "kFp8StaticTensorSym"


class QuantizedActivation(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    orig_dtype: torch.dtype
    orig_shape: torch.Size
    quant_key: str


class RMSNorm:
    """Returns one tensor without a residual. With one, returns the output and a new residual, and modifies neither."""

    weight_offset = 0.0

    def __init__(self, weight, variance_size_override=None):
        self.weight, self.variance_epsilon, self.variance_size_override = weight, 1e-6, variance_size_override

    def __call__(self, x, residual=None):
        summed = x.float() if residual is None else x.float() + residual
        mean_square = summed[:, : self.variance_size_override].square().mean(-1, keepdim=True)
        output = summed * (mean_square + self.variance_epsilon).rsqrt() * (self.weight.float() + self.weight_offset)
        return output.to(x.dtype) if residual is None else (output.to(x.dtype), summed.to(x.dtype))


class GemmaRMSNorm(RMSNorm):
    weight_offset = 1.0


class Linear:
    """The input side of a linear layer whose kernel accepts activations quantised under `input_quant_key`."""

    def __init__(self, input_quant_key, is_rocm):
        self.input_quant_key, self.is_rocm = input_quant_key, is_rocm
        self.input_global_scale = torch.tensor(0.004)

    def decode_input(self, x):
        """Return the values that the GEMM would read, decoded without mxnorm."""
        if isinstance(x, torch.Tensor):
            return x.float().cpu()
        assert x.quant_key == self.input_quant_key
        (row_count, width), data, scale = x.orig_shape, x.data.cpu(), x.scale.cpu()
        if x.quant_key == NVFP4_KEY:
            assert (data.dtype, scale.dtype, scale.ndim) == (torch.uint8, torch.float8_e4m3fn, 2)
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            codes = torch.stack([data & 15, data >> 4], -1).flatten(1).long()
            values, block, scale = torch.cat([magnitudes, -magnitudes])[codes], 16, scale.float()
            scale = scale * self.input_global_scale
        else:
            assert (data.dtype, scale.dtype) == (torch.float8_e4m3fn, torch.uint8)
            values, block, scale = data.float(), 32, 2.0 ** (scale.float() - 127)
        if self.is_rocm:
            assert scale.shape == (row_count, width // block)
        else:
            scale = _unswizzle_scales(scale, row_count, width // block)
        return values * scale.repeat_interleave(block, 1)


def _unswizzle_scales(scale, row_count, column_count):
    tiles = scale.reshape(-(-row_count // 128), -(-column_count // 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[:row_count, :column_count]


def install_vllm_mocks(monkeypatch, is_rocm=False):
    layers = "vllm.model_executor.layers"
    modules = {
        f"{layers}.fusion.quant_activation": {
            "QuantizedActivation": QuantizedActivation,
            "get_input_quant_key": lambda layer: layer.input_quant_key,
        },
        f"{layers}.layernorm": {"GemmaRMSNorm": GemmaRMSNorm},
        f"{layers}.quantization.utils.quant_utils": {"kMxfp8Dynamic": MXFP8_KEY, "kNvfp4Dynamic": NVFP4_KEY},
        "vllm.platforms": {"current_platform": SimpleNamespace(is_rocm=lambda: is_rocm)},
    }
    for name, attributes in modules.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
