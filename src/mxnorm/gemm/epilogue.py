"""Applies output scales and a bias to the result of a library GEMM."""

from collections.abc import Callable, Sequence

import torch


def apply_epilogue(
    out: torch.Tensor, output_scales: Sequence[torch.Tensor | None], bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Multiply `out` by each scale that is not None, add `bias` and return the result in `dtype`. Overwrites `out`.

    The last operation also casts to `dtype`, which saves a pass over the output.
    """
    steps: list[tuple[Callable[..., torch.Tensor], torch.Tensor]] = []
    steps += [(torch.mul, scale) for scale in output_scales if scale is not None]
    if bias is not None:
        steps.append((torch.add, bias))
    if not steps:
        return out.to(dtype)
    last_step, last_operand = steps.pop()
    for step, operand in steps:
        step(out, operand, out=out)
    return last_step(out, last_operand, out=out if dtype == out.dtype else torch.empty_like(out, dtype=dtype))
