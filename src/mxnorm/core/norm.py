"""The two norms, and the constant that turns block maxima into an estimate of the RMS.

MXNorm is from McLean, Prince, Payot, Balança and Luschi, arXiv 2603.13180.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from ..utils.arguments import check_choice
from .formats import BLOCKS

KINDS = ("rms", "mx")
POWERS = (1, 2)
MAX_WIDTH = 2**24

# The lower bound on the value under the square root, so that a row of zeros stays zero with eps=0.
MIN_MEAN_SQUARE = 2.0**-126


def correction(p: int, block: int) -> float:
    """c(p, B) = E[max(|z_1|, ..., |z_B|) ** p] ** (-1 / p) for standard normal z.

    Times the p-mean of a Gaussian row's block maxima, it gives the row's RMS.
    """
    check_choice("p", p, POWERS)
    if isinstance(block, bool) or not isinstance(block, int) or not 1 <= block <= 2**64:
        raise ValueError(f"block must be a whole number from 1 to 2**64; got {block!r}")
    return _integrate_amax_moment(p, block) ** (-1 / p)


@lru_cache
def _integrate_amax_moment(p: int, block: int) -> float:
    """Simpson's rule on E[m^p] = integral of p t^(p-1) P(m > t). Past 14 the tail is under 2^-80."""
    steps, step = 3584, 1 / 256

    def evaluate_integrand(t: float) -> float:
        exceeds = -math.expm1(block * math.log1p(-math.erfc(t / math.sqrt(2)))) if t else 1.0
        return p * t ** (p - 1) * exceeds

    inner = math.fsum((4 if i % 2 else 2) * evaluate_integrand(i * step) for i in range(1, steps))
    return (evaluate_integrand(0.0) + inner) * step / 3


@dataclass(frozen=True)
class Norm:
    """How a row's RMS is found.

    Args:
        kind: "rms" computes it exactly. "mx" (MXNorm) estimates it from the row's block maxima, which
            suits models trained with MXNorm only.
        p: MXNorm averages the maxima (1) or their squares (2).
        block: values in each of MXNorm's blocks. It does not follow the format's block.
    """

    kind: str
    p: int = 2
    block: int = 32

    def __post_init__(self) -> None:
        check_choice("norm", self.kind, KINDS)
        check_choice("p", self.p, POWERS)
        check_choice("block", self.block, BLOCKS)
        if self.kind == "rms" and self.p != 2:
            raise ValueError("p=1 applies to norm 'mx'; exact RMSNorm always averages squares")

    @staticmethod
    def get(norm: "str | Norm") -> "Norm":
        """The norm of that name, or the norm itself."""
        if isinstance(norm, Norm):
            return norm
        # Under torch.compile, building one adds a slow guard to every call.
        return _NAMED[norm] if isinstance(norm, str) and norm in _NAMED else Norm(norm)

    @property
    def code(self) -> str:
        """The fields as one string, in which a norm crosses an op boundary."""
        return f"{self.kind} {self.p} {self.block}"

    @staticmethod
    @lru_cache
    def from_code(code: str) -> "Norm":
        kind, p, block = code.split()
        return Norm(kind, int(p), int(block))

    def check_width(self, name: str, width: int) -> None:
        if not 0 < width <= MAX_WIDTH:
            raise ValueError(f"{name} must be from 1 to {MAX_WIDTH:,} under a norm; got {width}")
        if self.kind == "mx" and width % self.block:
            raise ValueError(f"{name} must be a multiple of the norm's block, {self.block}, for norm 'mx'; got {width}")

    def get_sum_scale(self, width: int) -> float:
        """Return the constant that turns a row's sum (of squares, or of maxima to the power p) into RMS ** p."""
        if self.kind == "rms":
            return 1 / width
        return correction(self.p, self.block) ** self.p / (width // self.block)

    def get_output_bound(self, width: int) -> float:
        """Return the largest magnitude that a normalised row can contain, before the norm weight is applied."""
        return self.get_sum_scale(width) ** (-1 / self.p)


_NAMED = {kind: Norm(kind) for kind in KINDS}
