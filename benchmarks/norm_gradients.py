"""Runs `mxnorm train` with MXNorm's true gradient, through the block maxima, in place of the straight-through one.

python benchmarks/norm_gradients.py [the arguments of mxnorm train]

Nothing else changes, so a difference in loss from a plain run is caused by the gradient. It supports only p=2.
"""

import sys
from unittest import mock

import torch
import torch._functorch.config

from mxnorm import Norm
from mxnorm.cli import app

NORM = Norm("mx")


def compute_exact_gradients(
    grad: torch.Tensor, x: torch.Tensor, norm_weight: torch.Tensor, rstd: torch.Tensor, weight_offset: float, *_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    """The estimate depends only on each block's amax. Elements that tie for it divide its gradient equally."""
    rstd = rstd.view(*x.shape[:-1], 1)
    z, dz, blocks = (
        x * rstd,
        grad.float() * (norm_weight.float() + weight_offset),
        x.abs().unflatten(-1, (-1, NORM.block)),
    )
    is_amax = blocks == blocks.amax(-1, keepdim=True)
    fractions = (is_amax / is_amax.sum(-1, keepdim=True)).flatten(-2)
    x_grad = rstd * (dz - z * fractions * (dz * z).sum(-1, keepdim=True) * NORM.get_sum_scale(x.shape[-1]))
    return x_grad.to(x.dtype), (grad * z).sum_to_size(norm_weight.shape).to(norm_weight.dtype)


if __name__ == "__main__":
    torch._functorch.config.enable_autograd_cache = False  # its key would not show the change
    # A converted model has separate norms, whose backward pass looks the function up in this module.
    with mock.patch("mxnorm.functional.norms.launch_norm_backward", compute_exact_gradients):
        app(["train", *sys.argv[1:], "--norm", "mx", "--p", "2"])
