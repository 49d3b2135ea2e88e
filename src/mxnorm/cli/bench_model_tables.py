"""The tables that `mxnorm bench --op model` prints."""

from rich.console import Console
from rich.table import Table

from ..bench.report import KernelTime, ModelResult, StepResult
from ..utils.printing import escape_control_characters
from . import outputs

_PROFILE_ROW_COUNT = 25
_KERNEL_NAME_LENGTH = 90


def print_model_result(console: Console, result: ModelResult) -> None:
    scope = "decoder layers only" if result.layers_only else "whole step"
    console.print(
        f"\n{escape_control_characters(result.model)}, {result.layer_count} layers, "
        f"{result.batch_size}x{result.sequence_length} tokens, {result.format}, {scope}:\n"
    )
    for step in result.steps:
        if step.profile:
            console.print(f"Profile of one step, {step.provider} {step.mode}:\n")
            console.print(_build_profile_table(step.profile), "")
    if timed_steps := [step for step in result.steps if step.microseconds is not None]:
        console.print(_build_step_table(timed_steps))
    for step in result.steps:
        if step.reason is not None:
            outcome = "is wrong" if step.status == "wrong" else "did not run"
            console.print(f"{step.provider} {step.mode} {outcome}: {escape_control_characters(step.reason)}")
        elif step.microseconds is None:
            console.print(f"{step.provider} {step.mode} ran, and was not timed.")


def _build_step_table(steps: list[StepResult]) -> Table:
    """Omit the columns that have no value, such as memory on a CPU."""
    columns = {
        "provider": [step.provider for step in steps],
        "mode": [step.mode for step in steps],
        "step,\nms": [_format_value(step.microseconds, "{:,.2f}", 1e3) for step in steps],
        "tokens/s": [_format_value(step.tokens_per_second, "{:,.0f}") for step in steps],
        "vs\nbfloat16": [_format_value(step.speedup, "{:.2f}x") for step in steps],
        "peak,\nGB": [_format_value(step.peak_bytes, "{:,.2f}", 1e9) for step in steps],
        "activations,\nGB": [_format_value(step.activation_bytes, "{:,.3f}", 1e9) for step in steps],
        "host,\nms": [_format_value(step.host_microseconds, "{:,.2f}", 1e3) for step in steps],
        "gradient\nerror": [f"{step.relative_errors['gradients']:.1%}" for step in steps],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = outputs.create_table(*columns, left=("provider", "mode"))
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    return table


def _build_profile_table(kernels: list[KernelTime]) -> Table:
    rows = kernels[:_PROFILE_ROW_COUNT]
    if remaining := kernels[_PROFILE_ROW_COUNT:]:
        rows.append(_sum_kernels(f"{len(remaining)} others", remaining))
    total = _sum_kernels("total", kernels)
    table = outputs.create_table("ms", "of total", "calls", "name", left=["name"])
    for row in (*rows, total):
        fraction = row.microseconds / total.microseconds
        name = row.name[:_KERNEL_NAME_LENGTH]
        table.add_row(f"{row.microseconds / 1e3:,.2f}", f"{fraction:.1%}", f"{row.call_count:,}", name)
    return table


def _sum_kernels(name: str, kernels: list[KernelTime]) -> KernelTime:
    call_count = sum(kernel.call_count for kernel in kernels)
    return KernelTime(name, call_count, sum(kernel.microseconds for kernel in kernels))


def _format_value(value: float | None, template: str, divisor: float = 1) -> str:
    return "" if value is None else template.format(value / divisor)
