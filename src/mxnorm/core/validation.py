"""Checks of tensor arguments. Each error names the argument."""

from typing import NamedTuple

import torch

from ..utils.arguments import check_number
from .formats import MIN_TENSOR_SCALE

INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# The fields of TensorInfo. A plain tuple is faster to build, and one is built for each tensor of each call.
type TensorKey = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def get_tensor_key(name: str, tensor: object) -> TensorKey:
    """Raise TypeError unless `tensor` is a dense tensor."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def check_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...] = INPUT_DTYPES) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, allowed))}; got {dtype}")


def check_tensor(name: str, tensor: object, shape: tuple[int, ...], device: torch.device) -> None:
    """Check an argument that must match x's shape and device."""
    check_tensor_key(name, get_tensor_key(name, tensor), shape, device)


def check_tensor_key(
    name: str,
    key: TensorKey,
    shape: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = INPUT_DTYPES,
) -> None:
    actual_shape, _, dtype, actual_device = key
    check_dtype(name, dtype, dtypes)
    if tuple(actual_shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)} to match x; got {tuple(actual_shape)}")
    if actual_device != device:
        raise ValueError(f"{name} is on {actual_device}, but x is on {device}")


def check_tensor_scale(value: torch.Tensor | float, device: torch.device) -> torch.Tensor | float:
    """Return the scale as a validated number or, where reading it would stall a device, as the tensor itself."""
    if isinstance(value, torch.Tensor):
        check_dtype("tensor_scale", value.dtype, (*INPUT_DTYPES, torch.float64))
        if value.numel() != 1:
            raise ValueError(f"tensor_scale must hold one value; got shape {tuple(value.shape)}")
        if not value.is_cpu:
            if value.device != device:
                raise ValueError(f"tensor_scale is on {value.device}, but must be on {device} or the CPU")
            return value
        value = value.item()
    check_number("tensor_scale", value, minimum=MIN_TENSOR_SCALE)
    return float(value)
