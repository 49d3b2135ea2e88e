"""The results of a census. The dataclasses' field names are the keys of its JSON output."""

import math
import re
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .matrix import Matrix
from .schemes import DEFAULTS
from .storage_error import ErrorAccumulator, Row, compute_snr_db

# Caps the SNR in means and plots, which exact results would otherwise dominate.
MAX_SNR_DB = 60


@dataclass
class TensorErrors:
    """The errors of one stored tensor, or of all inputs of one linear layer."""

    name: str
    shape: list[int]
    dtype: str
    largest: float
    peak_over_rms: float
    rows: list[Row]
    output_errors: dict[str, float]  # By scheme: the relative L2 error of the layer's matmul.

    @staticmethod
    def from_accumulator(
        name: str, shape: list[int], dtype: object, accumulator: ErrorAccumulator, outputs: dict[str, float]
    ) -> "TensorErrors":
        dtype = str(dtype).removeprefix("torch.")
        return TensorErrors(
            name, shape, dtype, accumulator.amax, accumulator.peak_over_rms, list(accumulator.compute_rows()), outputs
        )

    @property
    def is_matrix(self) -> bool:
        return math.prod(self.shape[:-1]) > 1

    @property
    def output_quality(self) -> float:
        return statistics.fmean(min(compute_snr_db(error**2), MAX_SNR_DB) for error in self.output_errors.values())


@dataclass
class Estimate:
    """The 5th, 50th and 95th percentiles over rows of MXNorm's estimate divided by the true RMS."""

    name: str
    p: int
    low: float
    median: float
    high: float


@dataclass
class Skipped:
    name: str
    reason: str


@dataclass
class ReportSection:
    summary: list[Row] = field(default_factory=list)
    tensors: list[TensorErrors] = field(default_factory=list)  # In layer order.

    def sort_worst_first(self) -> list[TensorErrors]:
        """Sort by ascending SNR. Vectors come last, as no layer quantizes its norm weight or bias."""
        return sorted(self.tensors, key=lambda tensor: (not tensor.is_matrix, compute_mean_snr(tensor.rows)))


@dataclass
class ErrorReport:
    source: str
    device: str
    tokens: int = 0
    weights: ReportSection = field(default_factory=ReportSection)
    activations: ReportSection = field(default_factory=ReportSection)
    norms: list[Estimate] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def compute_mean_snr(rows: list[Row]) -> float:
    """Return the mean SNR over the schemes, by which tensors are ranked."""
    return statistics.fmean(min(row.snr_db, MAX_SNR_DB) for row in rows)


def sort_by_layer(tensors: list[TensorErrors]) -> list[TensorErrors]:
    """Sort numbers in names by value, as files may list layer 10 before layer 2."""
    return sorted(tensors, key=lambda tensor: re.sub(r"\d+", lambda number: number[0].zfill(9), tensor.name))


def summarize_tensors(tensors: list[TensorErrors]) -> ReportSection:
    """Aggregate the rows, weighting each tensor by its element count and not by its magnitude."""
    sizes = [math.prod(tensor.shape) for tensor in tensors]

    def aggregate_rows(rows: tuple[Row, ...]) -> Row:
        finite = [size - row.non_finite for size, row in zip(sizes, rows, strict=True)]
        parts = [(row.rms_error**2, 10 ** (-row.snr_db / 10), row.flushed, row.saturated) for row in rows]
        square, noise, flushed, saturated = np.average(parts, axis=0, weights=finite).tolist()
        bits = statistics.fmean([row.bits_per_value for row in rows], sizes)
        errors = max(row.max_error for row in rows), math.sqrt(square), compute_snr_db(noise)
        return Row(rows[0].scheme, *errors, flushed, saturated, bits, sum(sizes) - sum(finite))

    return ReportSection(
        [aggregate_rows(rows) for rows in zip(*(tensor.rows for tensor in tensors), strict=True)], tensors
    )


class ScaleMap(NamedTuple):
    name: str
    scheme: str
    size: tuple[int, int]
    scales: np.ndarray


class WorstScaleTracker:
    """Keeps the block scales of the matrix with the lowest SNR so far, for the plot."""

    def __init__(self) -> None:
        self.map: ScaleMap | None = None
        self._rank = (True, math.inf)

    def update(self, name: str, matrix: Matrix, accumulator: ErrorAccumulator) -> None:
        rank = (matrix.rows == 1, compute_mean_snr(list(accumulator.compute_rows())))
        if self.map is None or rank < self._rank:
            scheme = next((scheme for scheme in accumulator.schemes if scheme.scale_for == "block"), DEFAULTS["mxfp8"])
            self.map = ScaleMap(name, scheme.name, (matrix.rows, matrix.width), matrix.compute_scale_map(scheme))
            self._rank = rank
