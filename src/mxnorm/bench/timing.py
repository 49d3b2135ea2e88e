"""Timers. Providers are interleaved, so that drift in clock frequency or load affects all of them equally."""

import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch

from .providers import Provider

ROUND_COUNT = 7

type _Arguments = Sequence[object]  # of one call
type _Timer = Callable[[], float]  # runs a provider on all its inputs, and returns the elapsed seconds


def choose_input_count(input_bytes: int, device: torch.device) -> int:
    """On a GPU, return enough distinct inputs (about 1 GB) that each is evicted from L2 before it is read again."""
    if device.type != "cuda":
        return 1
    budget_bytes = min(2**30, torch.cuda.get_device_properties(device).total_memory // 24)
    return max(2, min(200, budget_bytes // input_bytes))


def time_providers(
    providers: Mapping[str, Provider],
    inputs: Sequence[_Arguments],
    device: torch.device,
    uncapturable: Collection[str] = (),
) -> dict[str, float]:
    """Return each provider's median microseconds per call.

    On a GPU the calls are captured in a CUDA graph, so the current stream must not be the default one. The providers
    named in `uncapturable` are timed with the profiler instead.
    """
    timers = {}
    for name, provider in providers.items():
        if device.type != "cuda":
            timers[name] = _make_wall_timer(provider, inputs)
        else:
            timers[name] = (_make_profiler_timer if name in uncapturable else _make_graph_timer)(provider, inputs)
    return measure_medians(timers, len(inputs))


def time_without_graph(providers: Mapping[str, Provider], inputs: Sequence[_Arguments]) -> dict[str, float]:
    """Return the median microseconds per call of at least 10 calls from Python, including the wait for the GPU."""
    calls = [*inputs] * math.ceil(10 / len(inputs))

    def measure_seconds(provider: Provider) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        _make_wall_timer(provider, calls)()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    timers = {name: partial(measure_seconds, provider) for name, provider in providers.items()}
    return measure_medians(timers, len(calls))


def time_host_overhead(providers: Mapping[str, Provider], small_inputs: _Arguments) -> dict[str, float]:
    """Return the median host microseconds per call. The kernel for `small_inputs` must finish before the next call."""
    calls = [small_inputs] * 200
    timers = {name: _make_wall_timer(provider, calls) for name, provider in providers.items()}
    return measure_medians(timers, len(calls))


def measure_copy_bandwidth(device: torch.device) -> float:
    """Return the bandwidth of a large copy in GB/s, counting the bytes read and the bytes written."""
    byte_count = 2**28
    shape = (choose_input_count(byte_count, device), byte_count // 8)
    sources = torch.empty(shape, dtype=torch.int64, device=device).random_()
    pairs = list(zip(torch.zeros_like(sources), sources, strict=True))
    return 2 * byte_count / time_providers({"copy": torch.Tensor.copy_}, pairs, device)["copy"] / 1e3


def measure_medians(timers: Mapping[str, _Timer], call_count: int) -> dict[str, float]:
    """Return the median microseconds per call over `ROUND_COUNT` rounds, after one warm-up round."""
    # Shuffle the order in each round: a power-limited GPU runs faster just after lighter work.
    shuffle_names = partial(random.Random(0).sample, list(timers), len(timers))
    _warmup, *rounds = [{name: timers[name]() for name in shuffle_names()} for _ in range(ROUND_COUNT + 1)]
    return {name: statistics.median(seconds[name] for seconds in rounds) * 1e6 / call_count for name in timers}


def _make_wall_timer(provider: Provider, inputs: Sequence[_Arguments]) -> _Timer:
    def measure_seconds() -> float:
        start = time.perf_counter()
        for arguments in inputs:
            provider(*arguments)
        return time.perf_counter() - start

    return measure_seconds


def _make_profiler_timer(provider: Provider, inputs: Sequence[_Arguments]) -> _Timer:
    """Sum the kernels' durations, which excludes host overhead as a CUDA graph does."""

    def measure_seconds() -> float:
        with torch.profiler.profile(acc_events=True) as profile:
            _make_wall_timer(provider, inputs)()
            torch.cuda.synchronize()
        events = profile.events() or ()
        kernels = [event for event in events if event.device_type.name == "CUDA" and not event.is_user_annotation]
        return sum(kernel.time_range.elapsed_us() for kernel in kernels) / 1e6

    return measure_seconds


def _make_graph_timer(provider: Provider, inputs: Sequence[_Arguments]) -> _Timer:
    for arguments in inputs:
        provider(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        # Keep every output alive, so that each call writes to distinct memory.
        outputs = [provider(*arguments) for arguments in inputs]
    return partial(_time_replay, graph, outputs)


def _time_replay(graph: torch.cuda.CUDAGraph, outputs: list[object]) -> float:
    """Return the seconds of one replay. `outputs` is passed only to keep the graph's output tensors alive."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the host enqueues the timed replay
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
