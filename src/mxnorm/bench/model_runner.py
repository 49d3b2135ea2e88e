"""Verify and measure every provider of one model case, in every mode."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from ..utils.errors import format_error
from ..utils.torch_internals import set_recompile_limit
from . import model_measurements, model_providers, model_steps, model_verification
from .model_cases import ModelCase
from .model_steps import Step
from .report import ModelResult, StepResult

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Few enough tokens that the GPU keeps up with the host, and too many for the kernels that serve decoding.
HOST_TIME_SHAPE = (1, 384)
# Every provider and shape compiles the same `forward`. Past its limit, Dynamo would run the rest eagerly.
_RECOMPILE_LIMIT = 256

type _StepBuilder = Callable[[PreTrainedModel], Step]


@dataclass
class _Run:
    """One provider in one mode."""

    result: StepResult
    step: Step
    host_time_step: Step | None


def run_model_case(case: ModelCase) -> ModelResult:
    """Return a `StepResult` for each provider and mode. One that fails has the reason and no time."""
    results = [StepResult(provider, mode) for mode in case.modes for provider in case.providers]
    with set_recompile_limit(_RECOMPILE_LIMIT), _record_failure(*results):
        runs = _prepare_runs(case, results)
        if case.options.warmup_provider is None:
            _measure_runs(case, runs)
    return ModelResult(
        model=case.model_name,
        layer_count=case.config.num_hidden_layers,
        layers_only=case.options.layers_only,
        batch_size=case.batch_size,
        sequence_length=case.sequence_length,
        format=case.format_name,
        steps=results,
    )


@contextmanager
def _record_failure(*results: StepResult) -> Iterator[None]:
    """Record an exception in those of `results` that have no failure yet. The other results remain valid."""
    try:
        yield
    except Exception as error:  # out of memory, an unsupported device, an incompatible version or no C++ compiler
        for result in results:
            if result.status == "ok":
                result.status, result.reason = "failed", f"{type(error).__name__}: {format_error(error)[:400]}"


def _prepare_runs(case: ModelCase, results: list[StepResult]) -> list[_Run]:
    """Return the runs whose outputs are correct, each compiled and run once."""
    gc.collect()  # frees the previous case's parameters, which reference cycles keep alive
    base_model = model_providers.build_base_model(case.config, case.device)
    optimizer = None if case.options.layers_only else model_steps.create_optimizer(base_model)
    build_step = _make_step_builder(base_model, (case.batch_size, case.sequence_length), optimizer)
    has_host_time = case.options.measure_host_time and case.device.type == "cuda"
    build_host_time_step = _make_step_builder(base_model, HOST_TIME_SHAPE, optimizer) if has_host_time else None

    # Convert every model before any is compiled: torchao's conversion changes Inductor's code generation globally.
    runs = []
    for result in results:
        with _record_failure(result):
            model = model_providers.build_provider_model(base_model, result.provider, result.mode, case.format_name)
            runs.append(_Run(result, build_step(model), build_host_time_step(model) if build_host_time_step else None))
    _verify_runs(runs, build_step(base_model), case.format_name)
    for run in _select_valid(runs):
        with _record_failure(run.result):
            run.step()
            if run.host_time_step:
                run.host_time_step()
        base_model.zero_grad()
    return _select_valid(runs)


def _make_step_builder(
    base_model: "PreTrainedModel", shape: tuple[int, int], optimizer: torch.optim.Optimizer | None
) -> _StepBuilder:
    """Every step from the builder has the same inputs. Without `optimizer` it runs only the decoder layers."""
    tokens = model_steps.sample_tokens(base_model, shape)
    if optimizer is None:
        return partial(model_steps.LayerStackStep, inputs=model_steps.record_stack_inputs(base_model, tokens))
    return partial(model_steps.ModelStep, tokens=tokens, optimizer=optimizer)


def _verify_runs(runs: list[_Run], reference_step: Step, format_name: str) -> None:
    expected = model_verification.compute_outputs(reference_step)
    for run in runs:
        with _record_failure(result := run.result):
            errors = model_verification.compute_errors(model_verification.compute_outputs(run.step), expected)
            result.relative_errors = errors
            if mismatch := model_verification.describe_mismatch(errors, result.provider, format_name):
                result.status, result.reason = "wrong", mismatch


def _select_valid(runs: list[_Run]) -> list[_Run]:
    return [run for run in runs if run.result.status == "ok"]


def _measure_runs(case: ModelCase, runs: list[_Run]) -> None:
    named_runs = {f"{run.result.provider} {run.result.mode}": run for run in runs}
    steps = {name: run.step for name, run in named_runs.items()}
    times = model_measurements.time_steps(steps, case.device, wait_for_device=True)
    host_time_steps = {name: run.host_time_step for name, run in named_runs.items() if run.host_time_step}
    host_times = model_measurements.time_steps(host_time_steps, case.device, wait_for_device=False)
    for name, run in named_runs.items():
        result = run.result
        result.microseconds, result.host_microseconds = times[name], host_times.get(name)
        result.tokens_per_second = case.batch_size * case.sequence_length / times[name] * 1e6
        if bfloat16_time := times.get(f"bfloat16 {result.mode}"):
            result.speedup = bfloat16_time / times[name]
        if case.device.type == "cuda":
            result.peak_bytes, result.activation_bytes = model_measurements.measure_memory(run.step, case.device)
    # Profile last: once the profiler has been attached, kernel launches may remain slower.
    for run in runs:
        if case.options.profile and run.result.provider == "mxnorm":
            run.result.profile = model_measurements.profile_step(run.step, case.device)
