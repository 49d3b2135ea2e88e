"""A table of what is converted in a model, what is not, and why."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch

from .. import nn
from ..nn.frozen_weight import FrozenWeight
from ..nn.linear import QuantizedLinear
from ..utils.printing import format_table
from .convert import SKIP_REASON
from .names import check_model, get_pattern
from .plan import BYPASSED, plan_conversion


class Row(NamedTuple):
    name: str  # with * for a layer's index, where several modules are alike
    modules: int
    kind: str
    converted: bool
    detail: str
    parameter_count: int = 0  # in all the row's modules. A tied parameter counts in its first row.


class Description(tuple[Row, ...]):
    """Rows that print as a table. `converted_fraction` is the part of all parameters that are quantised weights."""

    converted_fraction: float

    def __new__(cls, rows: Iterable[Row] = (), converted_fraction: float = 0.0) -> Self:
        description = super().__new__(cls, rows)
        description.converted_fraction = converted_fraction
        return description

    def __repr__(self) -> str:
        lines = [(row.name, str(row.modules), row.kind, f"{row.parameter_count:,}", row.detail) for row in self]
        table = format_table([("Module", "Count", "Class", "Parameters", "Detail"), *lines])
        return f"{table}\nQuantised weights hold {self.converted_fraction:.1%} of the parameters."


def describe(model: torch.nn.Module) -> Description:
    """Return a row for each norm and each module that holds a matrix. Those that differ only in index share one."""
    check_model(model)
    plan = plan_conversion(model, None, (), is_strict=False)
    names: dict[Row, list[str]] = {}
    parameter_counts: Counter[Row] = Counter()
    counted: set[torch.Tensor | FrozenWeight] = set()
    total_count = quantized_count = 0
    for name, module in model.named_modules():
        weights = [*module.parameters(recurse=False), *(m for m in module.children() if isinstance(m, FrozenWeight))]
        count = sum(weight.shape.numel() for weight in weights if weight not in counted)
        counted.update(weights)
        total_count += count
        if name in plan.modules or any(len(weight.shape) > 1 for weight in weights):
            row = _build_row(name, module, plan.skip_reasons.get(name), is_candidate=name in plan.modules)
            names.setdefault(row, []).append(name)
            parameter_counts[row] += count
            if row.converted and isinstance(module, QuantizedLinear) and module.recipe and module.recipe.weight:
                quantized_count += min(count, module.weight.shape.numel())
    rows = (
        row._replace(
            name=row.name if len(group) > 1 else group[0] or "(the model)",
            modules=len(group),
            parameter_count=parameter_counts[row],
        )
        for row, group in names.items()
    )
    return Description(rows, quantized_count / max(total_count, 1))


def _build_row(name: str, module: torch.nn.Module, reason: str | None, is_candidate: bool) -> Row:
    pattern, kind = get_pattern(name), type(module).__name__
    if not isinstance(module, QuantizedLinear | nn.RMSNorm | nn.MXNorm) or reason == BYPASSED:
        reason = vars(module).get(SKIP_REASON, reason) if is_candidate else _get_matrix_skip_reason(name, module)
        return Row(pattern, 1, kind, False, f"left: {reason}" if reason else "not converted")
    kind = "MXNorm" if isinstance(module, nn.MXNorm) else kind
    parts = [f"recipe={module.recipe}"]
    if isinstance(module, nn.NormLinear | nn.RMSNorm | nn.MXNorm):
        norm = module.norm
        parts.insert(0, "exact RMSNorm" if norm.kind == "rms" else f"MXNorm, p={norm.p}, block={norm.block}")
    if getattr(module, "is_frozen", False):
        parts.append("frozen")
    return Row(pattern, 1, f"mxnorm.nn.{kind}", True, ", ".join(parts))


def _get_matrix_skip_reason(name: str, module: torch.nn.Module) -> str:
    if isinstance(module, torch.nn.Embedding):
        return "it is an embedding"
    holds_experts = "expert" in f"{name} {type(module).__name__}".lower()
    return "it holds stacked experts, which are not supported" if holds_experts else "it is not a linear layer"
