"""Verify and time each case, and collect the results in a `Report`."""

import platform
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from . import timing
from .baselines import build_baselines, get_baseline_builders, list_uncapturable_baselines
from .cases import KernelCase
from .layer_cases import LayerCase
from .layer_runner import run_layer_case
from .model_cases import ModelCase
from .model_runner import run_model_case
from .providers import build_providers
from .report import KernelResult, Report
from .verification import verify_provider


def run_cases(
    cases: Iterable[KernelCase | LayerCase | ModelCase],
    device: torch.device,
    selected_baselines: Sequence[str],
    all_modes: bool,
) -> Report:
    """Run `cases`. With `all_modes`, kernels are also timed without a CUDA graph, both eager and compiled."""
    is_cuda = device.type == "cuda"
    cpu_name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    # A backward pass runs on its forward pass's stream, and the default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream(device)) if is_cuda else nullcontext():
        bandwidth = timing.measure_copy_bandwidth(device)
        report = Report(torch.cuda.get_device_name(device) if is_cuda else cpu_name, {}, bandwidth)
        for case in cases:
            torch.compiler.reset()  # each case recompiles the same functions, which would hit Dynamo's recompile limit
            if isinstance(case, ModelCase):
                report.models.append(run_model_case(case))
            elif isinstance(case, LayerCase):
                run_layer_case(case, selected_baselines, report)
            else:
                _run_kernel_case(case, selected_baselines, all_modes, report)
    libraries = ["mxnorm", "torch", "triton", "torchao", "vllm", *(["transformers"] if report.models else [])]
    imported = (name for name in libraries if name in sys.modules)
    report.versions = {name: str(sys.modules[name].__version__) for name in imported}
    return report


def _run_kernel_case(case: KernelCase, selected_baselines: Sequence[str], all_modes: bool, report: Report) -> None:
    inputs = case.make_inputs(timing.choose_input_count(case.input_bytes, case.device))
    providers = build_providers(case)
    for name, provider in providers.items():
        verify_provider(name, provider, case, inputs[0])
    baselines = build_baselines(get_baseline_builders(case, selected_baselines), case, inputs[0], report.notes)
    if two_launches := baselines.get("two launches"):
        verify_provider("two launches", two_launches, case, inputs[0])  # the one baseline built from mxnorm's kernels
    is_cuda = case.device.type == "cuda"
    uncapturable = [] if case.quantized_output_count else list_uncapturable_baselines(case.format)
    times_by_mode = {
        "graph" if is_cuda else "eager": timing.time_providers(providers | baselines, inputs, case.device, uncapturable)
    }
    if all_modes:
        time_calls = timing.time_without_graph if is_cuda else partial(timing.time_providers, device=case.device)
        if is_cuda:
            times_by_mode["eager"] = time_calls(providers | baselines, inputs)
        compiled_providers = build_providers(case, compile=True)
        for name, provider in compiled_providers.items():
            verify_provider(name, provider, case, inputs[0])
        times_by_mode["compiled"] = time_calls(compiled_providers | baselines, inputs)

    for (mode, times), name in product(times_by_mode.items(), providers):
        bandwidth = case.min_traffic_bytes / times[name] / 1e3
        report.results.append(
            KernelResult(
                op=case.op,
                name=name,
                rows=case.rows,
                hidden=case.hidden,
                format=case.format_name if case.has_format else "",
                dtype=str(case.dtype).removeprefix("torch."),
                gain=case.has_weight,
                residual=case.has_residual,
                strides=case.strides,
                mode=mode,
                fewest_bytes=case.min_traffic_bytes,
                microseconds=times[name],
                gigabytes_per_second=bandwidth,
                share_of_floor=bandwidth / report.copy_gigabytes_per_second,
                speedups={baseline: times[baseline] / times[name] for baseline in baselines},
            )
        )
    if is_cuda and case.op == "rowwise" and not report.host_microseconds:
        eager_providers = providers | {name: baselines[name] for name in baselines.keys() & {"vLLM"}}
        (small_inputs,) = replace(case, rows=16).make_inputs(1)
        report.host_microseconds = timing.time_host_overhead(eager_providers, small_inputs)
