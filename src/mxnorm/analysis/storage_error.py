"""Measuring each scheme's quantization error on a tensor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..core.formats import Format
from ..core.qtensor import QTensor
from ..utils.printing import format_table
from . import schemes
from .matrix import Matrix, UnsupportedTensorError, convert_to_tensor
from .schemes import Scheme

# A float32 scale can leave its block's maximum a rounding error past the largest element.
_SATURATION_MARGIN = 1 + 2.0**-20

HEADINGS = ("bits", "SNR, dB", "RMS error", "max error", "flushed", "saturated")


@dataclass(frozen=True)
class Row:
    """One scheme's metrics over the finite values. Both errors are divided by the tensor's amax."""

    scheme: str
    max_error: float
    rms_error: float
    snr_db: float
    flushed: float  # The fraction that became zero.
    saturated: float  # The fraction above the largest value that its scale can represent.
    bits_per_value: float
    non_finite: int

    @property
    def cells(self) -> tuple[str, ...]:
        """The formatted values, in the order of `HEADINGS`."""
        errors = f"{self.rms_error:.3e}", f"{self.max_error:.3e}"
        fractions = f"{self.flushed:.2%}", f"{self.saturated:.2%}"
        return f"{self.bits_per_value:.2f}", f"{self.snr_db:.1f}", *errors, *fractions


class Rows(tuple[Row, ...]):
    """A tuple of rows whose repr is a table."""

    def __repr__(self) -> str:
        return format_table([("scheme", *HEADINGS), *((row.scheme, *row.cells) for row in self)])


def census(tensor: torch.Tensor | np.ndarray, formats: Iterable[str | Format] | str | Format | None = None) -> Rows:
    """Return a row for each scheme: the error of storing `tensor` in it, with blocks along the last dimension.

    Args:
        tensor: floating-point, of any shape. The work is done on its device, or on the CPU for an MPS tensor.
        formats: Formats or schemes' names. The default, "all", is every named format and three baselines.
    """
    selected_schemes = schemes.resolve_schemes("formats", "all" if formats is None else formats)
    if isinstance(tensor, QTensor):
        raise TypeError("tensor cannot be measured: already quantised (a QTensor)")
    if not isinstance(tensor, torch.Tensor | np.ndarray | np.generic):
        raise TypeError(f"tensor must be a torch.Tensor or a NumPy array; got {type(tensor).__name__}")
    try:
        matrix = Matrix(convert_to_tensor(tensor))
    except UnsupportedTensorError as error:
        raise (ValueError if str(error) == "empty" else TypeError)(f"tensor cannot be measured: {error}") from None
    return ErrorAccumulator(selected_schemes).add(matrix).compute_rows()


class ErrorAccumulator:
    """Accumulates errors over matrices that are quantized independently.

    Magnitudes are relative to the running `amax`, so that no square overflows or underflows.
    """

    def __init__(self, selected_schemes: Sequence[Scheme]) -> None:
        self.schemes, self.value_count, self.finite_count, self.amax = selected_schemes, 0, 0, 0.0
        self._signal, self._noise = 0.0, np.zeros(len(selected_schemes))
        self._max_errors = np.zeros(len(selected_schemes))
        self._counts = np.zeros((3, len(selected_schemes)))  # flushed, saturated, bits

    def add(self, matrix: Matrix) -> "ErrorAccumulator":
        signal, max_error, (noise, *counts) = _measure_errors(matrix, self.schemes)
        amax = max(self.amax, float(matrix.amax))
        old, new = (self.amax / amax, float(matrix.amax) / amax) if amax else (0.0, 0.0)
        self._signal, self._noise = self._signal * old**2 + signal * new**2, self._noise * old**2 + noise * new**2
        self._max_errors, self.amax = np.maximum(self._max_errors * old, max_error * new), amax
        bits = [scheme.count_bits(matrix.rows, matrix.width, matrix.has_row_scale) for scheme in self.schemes]
        self._counts += [*counts, bits]
        self.value_count += matrix.rows * matrix.width
        self.finite_count += matrix.finite_count
        return self

    @property
    def peak_over_rms(self) -> float:
        return math.sqrt(self.finite_count / self._signal) if self._signal else math.nan

    def compute_rows(self) -> Rows:
        count, rows = self.finite_count or math.nan, []
        metrics = np.vstack([self._max_errors, self._noise, self._counts]).T.tolist()
        for scheme, (max_error, noise, flushed, saturated, bits) in zip(self.schemes, metrics, strict=True):
            max_error, snr = (
                (max_error, compute_snr_db(noise / (self._signal or 1))) if self.finite_count else (math.nan, math.nan)
            )
            fractions = flushed / count, saturated / count
            rest = bits / self.value_count, self.value_count - self.finite_count
            rows.append(Row(scheme.name, max_error, math.sqrt(noise / count), snr, *fractions, *rest))
        return Rows(rows)


def compute_snr_db(noise_over_signal: float) -> float:
    return -10 * math.log10(noise_over_signal) + 0.0 if noise_over_signal else math.inf


def _measure_errors(matrix: Matrix, selected_schemes: Sequence[Scheme]) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the sum of squares, each scheme's maximum error, and its squared error, flushed and saturated counts."""
    unit = matrix.amax.where(matrix.amax > 0, 1.0)
    signal, max_error = unit.new_zeros((), dtype=torch.float64), unit.new_zeros(len(selected_schemes))
    sums = signal.new_zeros(3, len(selected_schemes))
    for chunk, chunk_values in matrix.read_chunks(*selected_schemes):
        magnitudes, non_zero = chunk_values.abs(), chunk_values.count_nonzero()
        signal += (chunk_values / unit).square_().sum()
        for i, scheme in enumerate(selected_schemes):
            values, scale = matrix.fake_quantize(scheme, chunk, chunk_values)
            element, is_nonzero = scheme.format.encoding, values != 0
            required_range = (
                magnitudes
                if element.lowest == -element.max
                else chunk_values.maximum(chunk_values * element.max / element.lowest)
            )
            saturated = (
                required_range > scale.to(chunk_values.dtype) * (element.max * _SATURATION_MARGIN)
            ).logical_and_(is_nonzero)
            errors = values.sub_(chunk_values).div_(unit).abs_()
            max_error[i].clamp_(min=errors.max())
            sums[0, i] += errors.square_().sum()
            sums[1, i] += non_zero - is_nonzero.count_nonzero()
            sums[2, i] += saturated.count_nonzero()
    return float(signal), max_error.double().cpu().numpy(), sums.cpu().numpy()
