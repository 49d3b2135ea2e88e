"""Measurements of a training step: wall-clock time, host time, memory, and time by kernel."""

import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch

from . import timing
from .model_steps import Step
from .report import KernelTime


class StepMemory(NamedTuple):
    peak_bytes: int
    activation_bytes: int


def time_steps(steps: Mapping[str, Step], device: torch.device, wait_for_device: bool) -> dict[str, float]:
    """Return each step's median microseconds from an idle device. Without `wait_for_device`, the time to enqueue it."""

    def measure_seconds(step: Step) -> float:
        _synchronize_device(device)
        start = time.perf_counter()
        step()
        if wait_for_device:
            _synchronize_device(device)
        return time.perf_counter() - start

    return timing.measure_medians({name: partial(measure_seconds, step) for name, step in steps.items()}, call_count=1)


def measure_memory(step: Step, device: torch.device) -> StepMemory:
    """Measure on a CUDA device, after the optimizer has allocated its state. Other providers' tensors are excluded."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    allocated_before = torch.cuda.memory_allocated(device)
    output = step.run_forward()
    activation_bytes = torch.cuda.memory_allocated(device) - allocated_before
    step.run_backward(output)
    step.finish_step()
    peak_bytes = torch.cuda.max_memory_allocated(device) - allocated_before + step.count_state_bytes()
    return StepMemory(peak_bytes, activation_bytes)


def profile_step(step: Step, device: torch.device) -> list[KernelTime]:
    """Return one step's GPU time by kernel name, longest first. On a CPU, return each operator's self time."""
    _synchronize_device(device)
    with torch.profiler.profile(acc_events=True) as profile:
        step()
        _synchronize_device(device)
    durations: dict[str, list[float]] = defaultdict(list)
    for event in profile.events() or ():
        if event.device_type.name == device.type.upper() and not event.is_user_annotation:
            duration = event.time_range.elapsed_us() if device.type == "cuda" else event.self_cpu_time_total
            durations[event.name].append(duration)
    kernels = [KernelTime(name, len(values), sum(values)) for name, values in durations.items()]
    return sorted(kernels, key=lambda kernel: -kernel.microseconds)


def _synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
