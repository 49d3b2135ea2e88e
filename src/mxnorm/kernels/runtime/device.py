"""The properties of a device that launches are planned for."""

import torch

from .triton_api import IS_INTERPRETING, LoadedKernel

# The architecture of Triton's interpreter, which has no inline assembly and whose casts to narrow floats round wrongly.
INTERPRETER = 0


def get_architecture(device: torch.device) -> int:
    """Return the compute capability as one number (90 for sm_90), or `INTERPRETER`."""
    if IS_INTERPRETING:
        return INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def get_sm_count(device: torch.device) -> int:
    if IS_INTERPRETING or device.type != "cuda":
        return 3  # few enough that the loops of persistent kernels iterate
    return torch.cuda.get_device_properties(device).multi_processor_count


def compute_occupancy(kernel: LoadedKernel, device: torch.device) -> int:
    """Return how many CTAs of `kernel` are resident on one SM. Every supported GPU allows at least 16."""
    properties = torch.cuda.get_device_properties(device)
    # Each quarter of an SM has 16,384 registers, which are allocated to warps in units of 256.
    register_limit = 4 * (16384 // (-(-kernel.register_count // 8) * 256)) // kernel.warp_count
    thread_limit = properties.max_threads_per_multi_processor // (32 * kernel.warp_count)
    shared_memory_limit = properties.shared_memory_per_multiprocessor // (kernel.shared_memory_bytes + 1024)
    return max(1, min(16, register_limit, thread_limit, shared_memory_limit))
