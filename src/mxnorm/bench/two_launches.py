"""Transformer Engine's design as a baseline: one launch computes rstd, and a second reads x again and casts it.

Transformer Engine's own kernels require Blackwell. This baseline is built from mxnorm's, so it has the same tiles,
prefetching and programmatic dependent launch as `compat.te`, and differs only in the second read from DRAM.
"""

import torch

from ..compat.te import MXFP8Output
from ..core.planning import QuantizeOptions, build_quantize_problem
from ..core.problems import QuantizeInputs, QuantizeOutputs
from ..core.tensor_meta import allocate_untraced
from ..kernels.quantize.plan import plan_quantize
from .cases import EPS, KernelCase
from .providers import Provider


def build_two_launch_baseline(case: KernelCase) -> Provider:
    device = torch.empty(0, device=case.device).device  # resolves the device index
    x_key = ((case.rows, case.hidden), (case.hidden, 1), case.dtype, device)
    weight_key = ((case.hidden,), (1,), case.dtype, device)
    rstd_problem = build_quantize_problem(QuantizeOptions("rms", None, eps=EPS), x_key)
    cast_options = QuantizeOptions("rms", "mxfp8", "te", eps=EPS, columnwise=True, is_layout_public=False)
    cast_problem = build_quantize_problem(cast_options, x_key, weight_key, is_rstd_given=True)
    launch_rstd, launch_cast = plan_quantize(rstd_problem), plan_quantize(cast_problem)

    def launch_kernels(x: torch.Tensor, weight: torch.Tensor, _: object) -> MXFP8Output:
        rstd = x.new_empty(case.rows, dtype=torch.float32)
        outputs = QuantizeOutputs._make(allocate_untraced(cast_problem.outputs, device))
        launch_rstd(QuantizeInputs(x), QuantizeOutputs(rstd=rstd))
        launch_cast(QuantizeInputs(x, weight, rstd=rstd), outputs)
        return MXFP8Output(outputs.data, outputs.scale, outputs.column_data, outputs.column_scale, rstd)

    return launch_kernels
