"""Check `norm_quantize` on hidden states recorded from SmolLM2-135M, whose outlier channels Gaussian inputs lack.

The output is compared with the reference back end, and with a float64 computation that uses none of its encoders.
The second check is independent on every device, including those where the reference back end is the one that runs.
"""

from collections.abc import Sequence
from importlib.resources import files

import torch

from .. import Format, QTensor, backend, norm_quantize, quantize
from .cases import split_blocks
from .report import RecordedResult
from .verification import WrongResultError, has_same_bytes

MODEL = "SmolLM2-135M"
DEFAULT_FORMATS = ("mxfp8", "mxfp4", "nvfp4")
EPS = 1e-5  # the model's rms_norm_eps

_RSTD_RTOL = 2.0**-20  # the documented bound
_FLOAT32_RTOL = 2.0**-19  # that bound, plus the float32 multiplications that follow


def load_hidden_states() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return the input and the weight of each recorded norm, by module name. data/README.md credits the source."""
    with (files(__package__) / "data" / "smollm2_norms.pt").open("rb") as file:
        return torch.load(file, weights_only=True)


def verify_hidden_states(formats: Sequence[str], device: torch.device) -> list[RecordedResult]:
    """Normalise and quantise every recorded input in each format. Raise `WrongResultError` if a check fails."""
    return [
        _verify_norm(module, x.to(device), weight.to(device), format_name)
        for module, (x, weight) in load_hidden_states().items()
        for format_name in formats
    ]


def _verify_norm(module: str, x: torch.Tensor, weight: torch.Tensor, format_name: str) -> RecordedResult:
    output = norm_quantize(x, weight, norm="rms", format=format_name, eps=EPS)
    actual, rstd = output.rowwise, output.rstd.cpu()
    if actual is None:
        raise WrongResultError(f"norm_quantize returned no row-wise output for {module} of {MODEL}")
    with backend("reference"):
        normalized = x.float() * output.rstd[:, None] * weight.float()
        reference = quantize(normalized, format_name, tensor_scale=actual.tensor_scale)

    x, weight = x.cpu().double(), weight.cpu().double()
    exact_rstd = (x.square().mean(-1) + EPS).rsqrt()
    exact, dequantized = x * exact_rstd[:, None] * weight, actual.dequantize().cpu().double()
    checks = {
        "data (reference)": has_same_bytes(actual.data, reference.data),
        "scales (reference)": has_same_bytes(actual.scale, reference.scale),
        "rstd (float64)": torch.allclose(rstd.double(), exact_rstd, rtol=_RSTD_RTOL, atol=0),
        "scales (float64)": _has_expected_scales(actual, exact),
        "rounding (float64)": _is_rounded_to_nearest(actual, dequantized, exact),
    }
    if failed := [name for name, passed in checks.items() if not passed]:
        raise WrongResultError(f"{module} of {MODEL} in {format_name} is wrong in: {', '.join(failed)}")
    row_count, hidden = x.shape
    error = ((dequantized - exact).norm() / exact.norm()).item()
    return RecordedResult(module, row_count, hidden, format_name, x.abs().max().item(), error)


def _has_expected_scales(actual: QTensor, exact: torch.Tensor) -> bool:
    """Whether each block's scale is its amax over the largest element, rounded as the named formats specify."""
    format, scale = actual.format, actual.scale.cpu().float().double()
    unrounded = split_blocks(exact, format.block).abs().amax(-1) / format.encoding.max / _get_tensor_scale(actual)
    slack = unrounded * _FLOAT32_RTOL
    if format.scale == "e8m0":  # rounded up to a power of two
        return bool(((unrounded - slack <= scale) & (scale / 2 < unrounded + slack)).all())
    half_ulp = _compute_half_ulp(unrounded, Format("e4m3")) if format.scale == "e4m3" else 0.0
    return bool(((scale - unrounded).abs() <= half_ulp + slack).all())


def _is_rounded_to_nearest(actual: QTensor, dequantized: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether each dequantised value is the representable value nearest to `exact`, given its block's scale."""
    format = actual.format
    scale = actual.scale.cpu().float().double()[..., None] * _get_tensor_scale(actual)
    limit = format.encoding.max * scale
    expected = split_blocks(exact, format.block).clamp(-limit, limit)
    # An E4M3 scale can underflow to zero, and its block must then be zero.
    half_ulp = _compute_half_ulp((expected / scale).nan_to_num(), format) * scale
    error = (split_blocks(dequantized, format.block) - expected).abs()
    return bool((error <= half_ulp + expected.abs() * _FLOAT32_RTOL).all())


def _compute_half_ulp(values: torch.Tensor, format: Format) -> torch.Tensor:
    """Return half the distance between the two elements of `format` that enclose each value."""
    element = format.encoding
    if element.is_integer:
        return torch.full_like(values, element.smallest / 2)
    return 2.0 ** (values.abs().log2().floor().clamp(min=element.emin) - element.mantissa_bits - 1)


def _get_tensor_scale(quantized: QTensor) -> float:
    return 1.0 if quantized.tensor_scale is None else quantized.tensor_scale.item()
