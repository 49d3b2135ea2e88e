"""The kernel baselines: the implementations that a user would run instead of mxnorm."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .. import Format, Norm
from ..core.layouts import get_data_dtype, swizzle
from ..reference import elements, scales
from ..utils.arguments import check_choice
from ..utils.errors import format_error
from .cases import EPS, KernelCase, split_blocks
from .layer_cases import LayerCase
from .providers import Provider, compile_fullgraph, list_norms, make_backward_provider, supports_vllm

BASELINE_OPTIONS = ("torch", "torchao", "vllm", "liger", "two-launch", "unfused")  # the values of --peer

_VLLM_MODULE = "vllm.models.minimax_m3.nvidia.ops.norm_mxfp8"
_TORCHAO_ELEMENTS = {"e2m3": "fp6_e2m3", "e3m2": "fp6_e3m2"}

type _DataAndScale = tuple[torch.Tensor, torch.Tensor]
type _QuantizedOutputsAndResidual = tuple[list[_DataAndScale], torch.Tensor | None]


class _Candidate(NamedTuple):
    option: str  # the value of --peer that selects it
    name: str
    build: Callable[[KernelCase], Provider]
    is_supported: bool
    required_module: str = "torch"


def select_baselines(options: Sequence[str] | None) -> list[str]:
    """Validate the values of --peer, and return the baselines that they select. None selects all."""
    for option in options or ():
        check_choice("--peer", option, (*BASELINE_OPTIONS, "none"))
    return [option for option in BASELINE_OPTIONS if option in (options or BASELINE_OPTIONS)]


def get_baseline_builders(case: KernelCase, selected: Sequence[str]) -> dict[str, Callable[[KernelCase], Provider]]:
    """Return a builder for each selected baseline that is installed and supports `case`. A builder does the import."""
    format, is_cuda, output_count = case.format, case.device.type == "cuda", case.quantized_output_count
    has_whole_blocks = case.hidden % format.block == 0 and (output_count < 2 or case.rows % format.block == 0)
    supports_torchao = (
        has_whole_blocks and format.scale != "fp32" and not format.encoding.is_integer and case.dtype != torch.float16
    )
    decodes_mx = case.has_format and not output_count and format.scale == "e8m0"
    build_torch = _build_torch_cast if output_count else _build_torch_norm if case.has_norm else _build_torch_decode
    candidates = [
        _Candidate("torch", "torch rms" if case.has_norm else "torch", build_torch, True),
        _Candidate("torch", "torch eager", partial(_build_torch_norm, compile=False), not case.has_format),
        _Candidate("torch", "torch mx", _build_torch_mx, case.op == "rowwise" and "mx" in list_norms(case.hidden)),
        _Candidate("torchao", "torchao", _build_torchao_cast, output_count > 0 and supports_torchao, "torchao"),
        _Candidate("torchao", "torchao", _build_torchao_decode, decodes_mx and supports_torchao, "torchao"),
        _Candidate("vllm", "vLLM", _build_vllm, supports_vllm(case), "vllm"),
        _Candidate("liger", "Liger", _build_liger, is_cuda and not case.has_format, "liger_kernel"),
        _Candidate("two-launch", "two launches", _build_two_launches, is_cuda and case.op == "te"),
    ]
    return {
        candidate.name: candidate.build
        for candidate in candidates
        if candidate.is_supported and candidate.option in selected and find_spec(candidate.required_module)
    }


def build_baselines[Case: (KernelCase, LayerCase), Baseline: Provider](
    builders: Mapping[str, Callable[[Case], Baseline]], case: Case, inputs: Sequence[object], notes: list[str]
) -> dict[str, Baseline]:
    """Build each baseline and call it once. Omit one that raises, and append its error to `notes`."""
    baselines = {}
    for name, build in builders.items():
        try:
            baseline = build(case)
            baseline(*inputs)
        except Exception as error:  # an incompatible version, or no C++ compiler; the other results remain valid
            reason = format_error(error)[:200]
            notes.append(f"{name} did not run {case.title}: {reason}")
        else:
            baselines[name] = baseline
    return baselines


def list_uncapturable_baselines(format: Format) -> list[str]:
    """torchao's FP4 and FP6 code may copy a constant from the CPU, which a CUDA graph cannot capture."""
    return [] if format.encoding.is_fp8 else ["torchao"]


def get_torchao_element(format: Format) -> str | torch.dtype:
    return _TORCHAO_ELEMENTS.get(format.element) or get_data_dtype(format)


def _make_static_scale(case: KernelCase) -> torch.Tensor | None:
    """Return the tensor scale for NVFP4 baselines under a norm, so that they read the input once, as mxnorm does."""
    return torch.full((), 0.01, device=case.device) if case.format.has_tensor_scale else None


def _compute_tensor_scale(x: torch.Tensor, case: KernelCase, static_scale: torch.Tensor | None) -> torch.Tensor | None:
    return x.abs().amax().float() / case.format.scaled_max if case.needs_amax_pass else static_scale


def _add_residual(x: torch.Tensor, residual: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the float32 sum, and the new residual in x's dtype."""
    summed = x.float() if residual is None else x.float() + residual
    return summed, None if residual is None else summed.to(x.dtype)


def _list_orientations(y: torch.Tensor, case: KernelCase) -> list[torch.Tensor]:
    """Return the matrix that each quantised output holds: y and, for a column-wise output, its transpose."""
    return [y, y.T.contiguous()] if case.quantized_output_count == 2 else [y]


def _encode_blocks(
    blocks: torch.Tensor, amax: torch.Tensor, case: KernelCase, tensor_scale: torch.Tensor | None
) -> _DataAndScale:
    element = case.format.encoding
    block_scale, inv_scale = scales.encode(amax, case.format, tensor_scale)
    scaled = (blocks * inv_scale[..., None]).flatten(-2)
    if element.is_fp8:
        data = scaled.clamp(-element.max, element.max).to(get_data_dtype(case.format))
    else:
        codes = elements.encode_(scaled, element)
        data = codes[:, ::2] | codes[:, 1::2] << 4 if element.per_byte == 2 else codes
    return data, swizzle(block_scale) if case.layout == "swizzled" else block_scale.T.contiguous().T


def _build_torch_cast(case: KernelCase) -> Provider:
    static_scale = _make_static_scale(case)

    def normalize_and_cast(
        x: torch.Tensor, weight: torch.Tensor | None, residual: torch.Tensor | None
    ) -> _QuantizedOutputsAndResidual:
        y, new_residual = _add_residual(x, residual)
        tensor_scale = _compute_tensor_scale(x, case, static_scale)
        if case.has_norm:
            y = F.rms_norm(y, (case.hidden,), None if weight is None else weight.float(), EPS)
        blocked = [split_blocks(matrix, case.format.block) for matrix in _list_orientations(y, case)]
        return [_encode_blocks(blocks, blocks.abs().amax(-1), case, tensor_scale) for blocks in blocked], new_residual

    return compile_fullgraph(normalize_and_cast)


def _build_torch_mx(case: KernelCase) -> Provider:
    """MXNorm as in its paper: the norm and the cast share the block amax, and the GEMM applies the norm weight."""
    tensor_scale, correction = _make_static_scale(case), Norm("mx").get_sum_scale(case.hidden)

    def normalize_and_cast(x: torch.Tensor, _: object, residual: torch.Tensor | None) -> _QuantizedOutputsAndResidual:
        summed, new_residual = _add_residual(x, residual)
        blocks = split_blocks(summed, case.format.block)
        amax = blocks.abs().amax(-1)
        norm_amax = amax if case.format.block == 32 else split_blocks(summed, 32).abs().amax(-1)
        rstd = (norm_amax.square().sum(-1, keepdim=True) * correction + EPS).rsqrt()
        return [_encode_blocks(blocks * rstd[..., None], amax * rstd, case, tensor_scale)], new_residual

    return compile_fullgraph(normalize_and_cast)


def _build_torch_norm(case: KernelCase, compile: bool = True) -> Provider:
    def forward(x: torch.Tensor, weight: torch.Tensor | None, _: object) -> torch.Tensor:
        return F.rms_norm(x, (case.hidden,), weight, EPS)

    provider = compile_fullgraph(forward) if compile else forward
    return make_backward_provider(provider) if case.op == "backward" else provider


def _build_torch_decode(case: KernelCase) -> Provider:
    """The baseline for "dequantize" and "fake-quantize"."""
    format = case.format

    def decode_blocks(data: torch.Tensor, block_scale: torch.Tensor, tensor_scale: torch.Tensor | None) -> torch.Tensor:
        blocks = split_blocks(elements.decode(elements.unpack(data, format.encoding), format.encoding), format.block)
        values = blocks * scales.decode(block_scale, format)[..., None]
        return (values if tensor_scale is None else values * tensor_scale).flatten(1)[:, : case.hidden].to(case.dtype)

    def fake_quantize(x: torch.Tensor, *_: object) -> torch.Tensor:
        tensor_scale = _compute_tensor_scale(x, case, None)
        blocks = split_blocks(x.float().contiguous(), format.block)
        block_scale, inv_scale = scales.encode(blocks.abs().amax(-1), format, tensor_scale)
        codes = elements.encode_(blocks * inv_scale[..., None], format.encoding).flatten(1)
        return decode_blocks(elements.pack(codes, format.encoding), block_scale, tensor_scale)

    if case.op == "fake-quantize":
        return compile_fullgraph(fake_quantize)
    dequantize = compile_fullgraph(decode_blocks)
    scale_dtype = torch.float32 if format.scale == "fp32" else torch.uint8
    return lambda x, *_: dequantize(x.data.view(torch.uint8), x.scale.view(scale_dtype), x.tensor_scale)


def _build_torchao_cast(case: KernelCase) -> Provider:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    format, static_scale = case.format, _make_static_scale(case)
    element = get_torchao_element(format)

    def cast_matrix(y: torch.Tensor, tensor_scale: torch.Tensor | None) -> _DataAndScale:
        if tensor_scale is None:
            scale, data = to_mx(y, element, format.block, ScaleCalculationMode.RCEIL, is_swizzled_scales=True)
            return data, scale
        scale, data = nvfp4_quantize(y, format.block, tensor_scale)
        return data, to_blocked(scale)

    def normalize_and_cast(
        x: torch.Tensor, weight: torch.Tensor | None, residual: torch.Tensor | None
    ) -> _QuantizedOutputsAndResidual:
        summed = x if residual is None else x + residual
        y = F.rms_norm(summed, (case.hidden,), weight, EPS) if case.has_norm else summed
        tensor_scale = _compute_tensor_scale(x, case, static_scale)
        outputs = [cast_matrix(matrix.contiguous(), tensor_scale) for matrix in _list_orientations(y, case)]
        return outputs, None if residual is None else summed

    return _compile_on_cuda(normalize_and_cast, case)


def _build_torchao_decode(case: KernelCase) -> Provider:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    element, block = get_torchao_element(case.format), case.format.block

    def decode_blocks(scale: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        return to_dtype(data, scale, element, block, case.dtype)

    def fake_quantize(x: torch.Tensor, *_: object) -> torch.Tensor:
        return decode_blocks(*to_mx(x.contiguous(), element, block, ScaleCalculationMode.RCEIL))

    if case.op == "fake-quantize":
        return _compile_on_cuda(fake_quantize, case)
    dequantize = _compile_on_cuda(decode_blocks, case)
    return lambda x, *_: dequantize(x.scale, x.data if case.format.encoding.is_fp8 else x.data.view(torch.uint8))


def _compile_on_cuda(function: Provider, case: KernelCase) -> Provider:
    """torchao's users run it compiled on a GPU and eagerly on the CPU."""
    return compile_fullgraph(function) if case.device.type == "cuda" else function


def _build_vllm(case: KernelCase) -> Provider:
    kernel = import_module(_VLLM_MODULE).gemma_rmsnorm_mxfp8
    return lambda x, weight, residual: kernel(x, weight, EPS, residual)


def _build_liger(case: KernelCase) -> Provider:
    function = import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction

    def forward(x: torch.Tensor, weight: torch.Tensor | None, _: object) -> torch.Tensor:
        # offset=0.0, casting_mode="llama", and in_place=False because the other providers read the same gradient.
        return function.apply(x, weight, EPS, 0.0, "llama", False)

    return make_backward_provider(forward) if case.op == "backward" else forward


def _build_two_launches(case: KernelCase) -> Provider:
    from .two_launches import build_two_launch_baseline  # imports Triton

    return build_two_launch_baseline(case)
