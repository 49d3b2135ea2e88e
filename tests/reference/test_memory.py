"""A call allocates its outputs and no temporary of the input's size."""

import pytest
import torch
from support import HAS_GPU
from torch.profiler import ProfilerActivity, profile

import mxnorm


def measure_peak_bytes(call, device):
    if device == "cuda":
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        return result, torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        result = call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return result, changes.cumsum(0).max().item()


@pytest.mark.parametrize("device", ["cpu", "cuda"] if HAS_GPU else ["cpu"])
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_no_full_size_temporary(format, strided, device):
    pool = torch.ones(64, 130, 8192, dtype=torch.bfloat16, device=device)
    x, residual = (pool[:, 2:, :4096], pool[:, 2:, 4096:]) if strided else pool.view(2, -1, 4096)[:, :8192]
    weight = torch.ones_like(pool[0, 0, :4096])
    options = {"format": format, "layout": "swizzled"}
    calls = [
        lambda: mxnorm.quantize(x, **options),
        lambda: (
            mxnorm.norm_quantize(x, weight, norm="rms", residual=residual, residual_out=residual, **options).rowwise
        ),
    ]
    for call in calls:
        q, peak = measure_peak_bytes(call, device)
        # The CPU works in chunks of a few MB. The smallest full-size temporary would be 32 MB.
        assert 0 <= peak - q.data.nbytes - q.scale.nbytes < (2**16 if device == "cuda" else 2**24)
