"""A norm's effective weight, and a row's reciprocal RMS, exact or estimated."""

import math
from typing import overload

import torch

from ..core.norm import MIN_MEAN_SQUARE, Norm
from ..utils.arguments import FLOAT32_MAX
from .scales import compute_block_amax

# From 32,768 values, PyTorch splits a single row among threads.
_UNSPLIT_ON_CPU = 2**14


@overload
def add_weight_offset(weight: torch.Tensor, offset: float) -> torch.Tensor: ...
@overload
def add_weight_offset(weight: None, offset: float) -> None: ...
def add_weight_offset(weight: torch.Tensor | None, offset: float) -> torch.Tensor | None:
    """Return offset + weight in a new float32 tensor."""
    if weight is None:
        return None
    copy = weight.to(torch.float32, copy=True)
    return copy.add_(offset) if offset else copy


def compute_rstd(rows: torch.Tensor, norm: Norm, eps: float) -> torch.Tensor:
    """Return the rstd of each float32 row, as a column. NaN where the statistic is NaN or overflows."""
    terms = rows if norm.kind == "rms" else compute_block_amax(rows, norm.block)
    mean = sum_rows_(terms * terms if norm.p == 2 else terms) * norm.get_sum_scale(rows.shape[-1])
    under_root = (mean if norm.p == 2 else mean * mean).add_(eps).clamp_(min=MIN_MEAN_SQUARE)
    return torch.where(under_root <= FLOAT32_MAX, under_root.rsqrt(), math.nan)


def sum_rows_(terms: torch.Tensor) -> torch.Tensor:
    """Sum each row in an order that, unlike torch.sum's, does not depend on the row count. Overwrites `terms`."""
    count = terms.shape[-1]
    while count > (_UNSPLIT_ON_CPU if terms.is_cpu else 1):
        half = count // 2
        terms[:, :half].add_(terms[:, count - half : count])
        count -= half
    return terms[:, :count].sum(1, keepdim=True)
