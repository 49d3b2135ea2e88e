"""The census of the inputs of a model's linear layers and norms. It does not change the model's output."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from ..core.norm import POWERS, Norm
from ..nn import MXNorm, RMSNorm
from .error_report import ErrorReport, Estimate, ScaleMap, Skipped, TensorErrors, WorstScaleTracker, summarize_tensors
from .estimates import QUANTILES, compute_estimate_ratio
from .matrix import Matrix, UnsupportedTensorError, convert_to_tensor
from .schemes import Scheme
from .storage_error import ErrorAccumulator


class _LinearObserver:
    """Accumulates one layer's errors. Each window is quantized independently, as a batch would be, with row scales."""

    def __init__(self, name: str, schemes: Sequence[Scheme], tracker: WorstScaleTracker) -> None:
        self.name, self.accumulator, self._tracker = name, ErrorAccumulator(schemes), tracker
        self._signal, self._noise = 0.0, np.zeros(len(schemes))

    def observe_input(self, module: torch.nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        if not inputs[0].numel():
            return  # An expert that received no token.
        x, self._dtype, self._width = Matrix(inputs[0], has_row_scale=True), inputs[0].dtype, inputs[0].shape[-1]
        weight = Matrix(module.weight)
        self._tracker.update(self.name, x, self.accumulator.add(x))
        exact = x.read_values() @ weight.read_values().T
        self._signal += _sum_squares(exact)
        for i, scheme in enumerate(self.accumulator.schemes):
            self._noise[i] += _sum_squares((x.read_values(scheme) @ weight.read_values(scheme).T).sub_(exact))

    def compute_errors(self) -> TensorErrors:
        errors = np.sqrt(self._noise / self._signal if self._signal else self._noise).tolist()
        by_scheme = {scheme.name: error for scheme, error in zip(self.accumulator.schemes, errors, strict=True)}
        shape = [self.accumulator.value_count // self._width, self._width]
        return TensorErrors.from_accumulator(self.name, shape, self._dtype, self.accumulator, by_scheme)


def _sum_squares(matrix: torch.Tensor) -> float:
    return torch.linalg.vector_norm(matrix, dim=1).double().square().sum().item()


class _NormObserver:
    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self.name, self.block = name, module.norm.block if isinstance(module, MXNorm) else Norm("mx").block
        self.ratios: dict[int, list[np.ndarray]] = defaultdict(list)

    def observe_input(self, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        for p in reversed(POWERS) if inputs[0].shape[-1] % self.block == 0 else ():
            ratios = compute_estimate_ratio(inputs[0], Norm("mx", p, self.block))
            self.ratios[p].append(ratios[ratios.isfinite()].cpu().numpy())

    def compute_estimates(self) -> list[Estimate]:
        ratios_by_power = {p: np.concatenate(parts) for p, parts in self.ratios.items()}
        return [
            Estimate(self.name, p, *np.quantile(x, QUANTILES).tolist()) for p, x in ratios_by_power.items() if x.size
        ]


def measure_activations(
    model: torch.nn.Module,
    windows: Iterable[torch.Tensor],
    schemes: Sequence[Scheme],
    is_selected: Callable[[str], bool],
    report: ErrorReport,
    advance: Callable[[float], None],
) -> ScaleMap | None:
    """Fill in `report.activations` and `report.norms`, and return the scales of the input with the lowest SNR.

    `advance` is called after each layer with its fraction of a window.
    """
    tracker, layers, norms = WorstScaleTracker(), [], []
    hooks: list[RemovableHandle] = []
    for name, module in model.named_modules():
        if not (is_selected(name) or is_selected(f"{name}.weight")):
            continue
        if isinstance(module, torch.nn.Linear):
            try:
                if not isinstance(module.weight, torch.Tensor):
                    raise UnsupportedTensorError("already quantised")
                convert_to_tensor(module.weight)
            except UnsupportedTensorError as error:
                report.skipped.append(Skipped(name, f"its weight: {error}"))
                continue
            layers.append(_LinearObserver(name, schemes, tracker))
            hooks += map(
                module.register_forward_pre_hook, (layers[-1].observe_input, lambda *_: advance(1 / len(layers)))
            )
        elif _is_rms_norm(module):
            norms.append(_NormObserver(name, module))
            hooks.append(module.register_forward_pre_hook(norms[-1].observe_input))
    with torch.no_grad():
        for window in windows:
            model(window, use_cache=False)
            report.tokens += window.numel()
    for hook in hooks:
        hook.remove()

    report.activations = summarize_tensors(
        [layer.compute_errors() for layer in layers if layer.accumulator.finite_count]
    )
    report.skipped += [
        Skipped(layer.name, "it got no finite input") for layer in layers if not layer.accumulator.finite_count
    ]
    for norm in norms:
        report.norms += (estimates := norm.compute_estimates())
        if not estimates:
            report.skipped.append(Skipped(norm.name, f"it got no finite, non-zero row of whole blocks of {norm.block}"))
    return tracker.map


def _is_rms_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, MXNorm | RMSNorm | torch.nn.RMSNorm) or type(module).__name__.endswith("RMSNorm")
