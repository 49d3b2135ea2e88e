"""The accuracy of MXNorm's estimate of the RMS."""

import torch

from ..core.norm import Norm
from ..functional.norms import apply_norm

# The median, and the range that holds 90% of rows
QUANTILES = (0.05, 0.5, 0.95)


def compute_estimate_ratio(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """Return each row's estimate divided by its RMS. The ratio is not finite for a row of zeros."""
    return apply_norm(x.float(), None, norm, 0.0, 0.0).square_().mean(-1).rsqrt_()
