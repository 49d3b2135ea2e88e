"""The MXNorm paper's analysis of its estimate, measured on this library's norms."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from ..core.formats import BLOCKS
from ..core.norm import POWERS, Norm, correction
from ..functional.norms import apply_norm
from ..utils.arguments import check_choice
from .estimates import QUANTILES, compute_estimate_ratio

MAX_VALUES = 2**27  # In the largest sample.


@dataclass
class Constant:
    p: int
    block: int
    quadrature: float
    monte_carlo: float
    standard_error: float


@dataclass
class Convergence:
    """The 5th, 50th and 95th percentiles over rows of the estimate divided by the true RMS."""

    distribution: str
    p: int
    blocks: int
    low: float
    median: float
    high: float


@dataclass
class Outlier:
    norm: str
    outlier: float  # In standard deviations of the other values.
    largest_output: float
    bound: float


@dataclass
class Study:
    hidden: int
    block: int
    rows: int
    seed: int
    constants: list[Constant] = field(default_factory=list)
    convergence: list[Convergence] = field(default_factory=list)
    outliers: list[Outlier] = field(default_factory=list)


def _sample_gaussian(shape: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=generator)


def _sample_laplace(shape: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    return torch.empty(shape).exponential_(generator=generator).copysign_(_sample_gaussian(shape, generator))


def _sample_student_t(shape: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    """With four degrees of freedom, half a chi-squared variable is the sum of two exponential ones."""
    halves = torch.empty(shape).exponential_(generator=generator) + torch.empty(shape).exponential_(generator=generator)
    return _sample_gaussian(shape, generator) * (halves / 2).rsqrt_()


DISTRIBUTIONS = {"Gaussian": _sample_gaussian, "Laplace": _sample_laplace, "Student's t (4)": _sample_student_t}


def check_options(hidden: int, block: int, rows: int) -> None:
    check_choice("--block", block, BLOCKS)
    Norm("mx", block=block).check_width("--hidden", hidden)
    if rows < 2 or rows * hidden > MAX_VALUES:
        raise ValueError(f"--rows must be at least 2, and times --hidden at most {MAX_VALUES:,}; got {rows}")


def run_study(hidden: int, block: int, rows: int, seed: int, progress: Callable[[list], Iterable] = iter) -> Study:
    study, generator = Study(hidden, block, rows, seed), torch.Generator().manual_seed(seed)
    steps = [(_measure_constants, size) for size in BLOCKS] + [(_measure_convergence, name) for name in DISTRIBUTIONS]
    for step, argument in progress([*steps, (_measure_outliers, None)]):
        step(study, argument, generator)
    return study


def _measure_constants(study: Study, block: int, generator: torch.Generator) -> None:
    count = max(2, study.rows * study.hidden // block)
    block_amax = _sample_gaussian((count, block), generator).abs_().amax(1).double()
    for p in POWERS:
        deviation, mean = (value.item() for value in torch.std_mean(block_amax**p))
        c = mean ** (-1 / p)
        study.constants.append(
            Constant(p, block, correction(p, block), c, c * deviation / (p * mean * math.sqrt(count)))
        )


def _measure_convergence(study: Study, name: str, generator: torch.Generator) -> None:
    x, max_blocks = DISTRIBUTIONS[name]((study.rows, study.hidden), generator), study.hidden // study.block
    for p in POWERS:
        for blocks in sorted({max_blocks, *(2**i for i in range(max_blocks.bit_length()))}):
            ratios = compute_estimate_ratio(x[:, : blocks * study.block], Norm("mx", p, study.block))
            study.convergence.append(Convergence(name, p, blocks, *ratios.quantile(torch.tensor(QUANTILES)).tolist()))


def _measure_outliers(study: Study, _: None, generator: torch.Generator) -> None:
    sizes = 10 ** torch.linspace(0, 6, 25)
    x = _sample_gaussian((1, study.hidden), generator).repeat(len(sizes), 1)
    x[:, 0] = sizes
    norms = {"RMSNorm": Norm("rms"), **{f"MXNorm, p={p}": Norm("mx", p, study.block) for p in reversed(POWERS)}}
    for name, norm in norms.items():
        amax = apply_norm(x, None, norm, 0.0, 0.0).abs().amax(1)
        for size, value in zip(sizes.tolist(), amax.tolist(), strict=True):
            study.outliers.append(Outlier(name, size, value, norm.get_output_bound(study.hidden)))
