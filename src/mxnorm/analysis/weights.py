"""The census of stored tensors."""

from collections.abc import Iterable, Sequence

import torch

from .error_report import (
    ErrorReport,
    ScaleMap,
    Skipped,
    TensorErrors,
    WorstScaleTracker,
    sort_by_layer,
    summarize_tensors,
)
from .matrix import Matrix, UnsupportedTensorError, convert_to_tensor
from .schemes import Scheme
from .storage_error import ErrorAccumulator
from .tensor_files import Array


def create_sample() -> torch.Tensor:
    """Imitate a trained model's activations: Gaussian, with three outlier channels and two outlier tokens."""
    x = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    x[:, [100, 447, 800]] *= 30
    x[[0, 600], 447] = 500.0
    return x.bfloat16()


def measure_weights(
    tensors: Iterable[tuple[str, Array]], schemes: Sequence[Scheme], report: ErrorReport
) -> ScaleMap | None:
    """Fill in `report.weights`, and return the scales of the matrix with the lowest SNR."""
    tracker, measured = WorstScaleTracker(), []
    for name, stored in tensors:
        try:
            measured.append(_measure_tensor(name, stored, schemes, report.device, tracker))
        except UnsupportedTensorError as error:
            report.skipped.append(Skipped(name, str(error)))
        del stored  # Free it before the next tensor is read.
    report.weights = summarize_tensors(sort_by_layer(measured))
    return tracker.map


def _measure_tensor(
    name: str, stored: Array, schemes: Sequence[Scheme], device: str, tracker: WorstScaleTracker
) -> TensorErrors:
    tensor = convert_to_tensor(stored)
    matrix = Matrix(tensor.to(device))
    if not matrix.finite_count:
        raise UnsupportedTensorError(f"no finite value ({tensor.numel():,} non-finite)")
    accumulator = ErrorAccumulator(schemes).add(matrix)
    tracker.update(name, matrix, accumulator)
    return TensorErrors.from_accumulator(name, list(tensor.shape), tensor.dtype, accumulator, {})
