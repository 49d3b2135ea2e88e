"""Identifying the floating-point tensors of a quantized checkpoint that are scales, and not weights."""

import re

from .matrix import UnsupportedTensorError, convert_to_tensor
from .tensor_files import TensorFiles

# The names that compressed-tensors, ModelOpt, DeepSeek and bitsandbytes give to scales and zero points.
_SCALE_NAME = re.compile(
    r"(.*[._ ])?((weight|input|output)_(global_)?(scale|zero_point)(_2|_inv)?|scale_inv|pre_quant_scale)"
    r"|(.*[. ])?([qkv]_scale|(nested_)?(absmax|quant_map)|SCB)"
)
# These may also name an ordinary parameter, so they count only beside a quantized weight.
_AMBIGUOUS_NAME = re.compile(r"(?P<module>(.*[. ])?)(scales?|tensor_scale|scale_weight|scale_input|biases|zeros)")
_WEIGHT_NAMES = ("weight", "qweight", "codes")


def find_scale_tensors(files: TensorFiles) -> set[str]:
    """Return the names of the scales and zero points in `files`."""
    modules = {name: match["module"] for name in files.names if (match := _AMBIGUOUS_NAME.fullmatch(name))}
    weights = {module + weight: module for module in modules.values() for weight in _WEIGHT_NAMES}
    quantized = set()
    for name, value in files.read_tensors(weights.__contains__):
        try:
            convert_to_tensor(value)
        except UnsupportedTensorError:
            quantized.add(weights[name])
    return {name for name in files.names if _SCALE_NAME.fullmatch(name) or modules.get(name) in quantized}
