"""The census's figures in NumPy's float64, from the formats' definitions. It shares no code with the library."""

import ml_dtypes
import numpy as np

_FLOATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
_GRIDS = {"int8": np.arange(-127, 128) / 64, "int2": np.arange(-2.0, 2)}

# The element and its bits, the rows and columns that share a scale (None for all), and the kind of scale
SCHEMES = {
    "mxfp8": ("e4m3", 8, 1, 32, "rceil"),
    "mxfp8_e5m2": ("e5m2", 8, 1, 32, "rceil"),
    "mxfp6_e2m3": ("e2m3", 6, 1, 32, "rceil"),
    "mxfp6_e3m2": ("e3m2", 6, 1, 32, "rceil"),
    "mxfp4": ("e2m1", 4, 1, 32, "rceil"),
    "mxint8": ("int8", 8, 1, 32, "rceil"),
    "nvfp4": ("e2m1", 4, 1, 16, "e4m3"),
    "fp8_block128": ("e4m3", 8, 1, 128, "fp32"),
    "fp8_tensor": ("e4m3", 8, None, None, "fp32"),
    "int8_column": ("int8", 8, None, 1, "fp32"),
    "fp8_block32": ("e4m3", 8, 1, 32, "fp32"),
    "e2m1:block=64:rounding=floor": ("e2m1", 4, 1, 64, "floor"),
    "int2:rounding=floor": ("int2", 2, 1, 32, "floor"),
    "e4m3:square=true": ("e4m3", 8, 32, 32, "rceil"),
}


def _round_to_element(values, element):
    """Return the rounded values, and the element's minimum and maximum."""
    if element in _GRIDS:
        grid = _GRIDS[element]
        step = grid[1] - grid[0]
        return np.clip(np.rint(values / step) * step, grid[0], grid[-1]), grid[0], grid[-1]
    info = ml_dtypes.finfo(_FLOATS[element])
    step = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant)
    return np.clip(np.rint(values / step) * step, -float(info.max), float(info.max)), -float(info.max), float(info.max)


def fake_quantize(x, scheme, has_row_scale=False):
    """Return a float64 matrix's dequantized values, its saturation mask and its size in bits."""
    element, bits, height, width, kind = SCHEMES[scheme]
    height, width = height or x.shape[0], width or x.shape[1]
    block_amax = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[0], height), 0)
    block_amax = np.maximum.reduceat(block_amax, np.arange(0, x.shape[1], width), 1)
    _, lowest, element_max = _round_to_element(x[:0], element)
    with np.errstate(divide="ignore"):
        second_level_scale = block_amax.max(1 if has_row_scale else None, keepdims=True) / element_max / 448
        scales = {
            "rceil": lambda: 2.0 ** np.ceil(np.log2(block_amax / element_max)),
            "floor": lambda: 2.0 ** (np.floor(np.log2(block_amax)) - np.floor(np.log2(element_max))),
            "fp32": lambda: block_amax / element_max,
            "e4m3": lambda: (
                _round_to_element(block_amax / element_max / second_level_scale, "e4m3")[0] * second_level_scale
            ),
        }[kind]()
    scale = scales.repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
    scaled = np.divide(x, scale, out=np.zeros_like(x), where=scale > 0)
    saturated = (scaled > element_max * (1 + 1e-6)) | (scaled < lowest * (1 + 1e-6))
    total = (
        x.size * bits + scales.size * (32 if kind == "fp32" else 8) + 32 * second_level_scale.size * (kind == "e4m3")
    )
    return _round_to_element(scaled, element)[0] * scale, saturated, total


def compute_metrics(matrices, scheme, has_row_scale=False):
    """Return the metrics over matrices that are quantized independently."""
    values, saturated, bits = zip(
        *(fake_quantize(np.nan_to_num(x, posinf=0, neginf=0), scheme, has_row_scale) for x in matrices), strict=True
    )
    all_values = np.concatenate(matrices)
    finite = np.isfinite(all_values)
    x, values, saturated = all_values[finite], np.concatenate(values)[finite], np.concatenate(saturated)[finite]
    errors = np.abs(values - x) / np.abs(x).max()
    return {
        "max_error": errors.max(),
        "rms_error": np.sqrt(np.mean(errors**2)),
        "snr_db": 10 * np.log10(np.sum(x**2) / np.sum((values - x) ** 2)),
        "flushed": np.mean((values == 0) & (x != 0)),
        "saturated": np.mean(saturated),
        "bits_per_value": sum(bits) / all_values.size,
        "non_finite": np.sum(~finite),
    }
