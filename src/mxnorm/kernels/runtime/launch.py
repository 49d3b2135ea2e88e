"""Launches a kernel with little work on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import triton_api
from .compiler import LOADED_KERNELS, Config, load_signatures, make_signature
from .device import compute_occupancy, get_sm_count
from .triton_api import IS_INTERPRETING, Kernel, Pointers


class Launch:
    """A kernel whose grid and arguments are fixed, except for `ptrs` and `scalar`, which `enqueue` takes.

    Args:
        dtypes: the kernel's `ptrs`, holding a dtype for each tensor and None for each that is absent.
        unaligned: the names of the pointers that may not be a multiple of 16.
        sm_margin: if positive, the grid is limited to the CTAs that are resident on that many fewer SMs.
    """

    def __init__(
        self,
        kernel: Kernel,
        config: Config,
        *,
        device: torch.device,
        cta_count: int,
        dtypes: NamedTuple,
        params: NamedTuple,
        unaligned: Sequence[str] = (),
        sm_margin: int = 0,
    ) -> None:
        self.signature = make_signature(kernel, config, dtypes, params, unaligned)
        self.device, self.cta_count, self.params, self._sm_margin = device, cta_count, params, sm_margin
        self.enqueue: Callable[..., None] = self._interpret if IS_INTERPRETING else self._load_and_enqueue

    def _interpret(self, ptrs: Pointers, scalar: float = 1.0) -> None:
        signature = self.signature
        # Triton has no FP4 or E8M0 pointer types.
        tensors = (t.view(torch.uint8) if t is not None and t.itemsize == 1 else t for t in ptrs)
        cta_count = min(self.cta_count, get_sm_count(self.device)) if self._sm_margin else self.cta_count
        signature.kernel[(cta_count,)](signature.pointer_types._make(tensors), scalar, self.params, signature.config)

    def _load_and_enqueue(self, ptrs: Pointers, scalar: float = 1.0) -> None:
        load_kernels(self)
        loaded = LOADED_KERNELS[self.signature, self.device]
        if self._sm_margin:
            usable_sms = get_sm_count(self.device) - self._sm_margin
            self.cta_count = min(self.cta_count, usable_sms * compute_occupancy(loaded, self.device))
        self.enqueue = triton_api.launch_and_bind(loaded, self.device, self.cta_count, tuple(self.params), ptrs, scalar)


def load_kernels(*launches: Launch) -> None:
    """Compile and load the launches' kernels now, in parallel, and not when each is first enqueued."""
    load_signatures((launch.signature, launch.device) for launch in launches)
