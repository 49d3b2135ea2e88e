"""Layer benchmark cases, with their parameters and inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core.norm import MAX_WIDTH
from ..utils.errors import require_transformers
from .cases import DTYPES, LAYER_OPS, MAX_NUMEL

HEAD_DIM = 128

_DEFAULT_SHAPES = {
    ("layer", "cuda"): [(8192, 4096, 6144)],
    ("frozen", "cuda"): [(tokens, 4096, 28_672) for tokens in (1, 16, 256, 8192)],
    ("decoder", "cuda"): [(8192, 4096, 14_336)],  # Llama 3 8B
    ("layer", "cpu"): [(512, 1024, 1536)],
    ("frozen", "cpu"): [(16, 1024, 4096)],
    ("decoder", "cpu"): [(256, 512, 1792)],
}


class LayerInputs(NamedTuple):
    """The arguments of one call of a layer provider."""

    replica_index: int  # selects one of the provider's replicas of the layer
    x: torch.Tensor
    grad_output: torch.Tensor | None  # None for inference


@dataclass(frozen=True)
class LayerCase:
    op: str
    tokens: int
    in_features: int
    out_features: int  # for "decoder", the MLP's intermediate size
    format_name: str
    dtype: torch.dtype
    device: torch.device
    flagged_fraction: float  # of grad_output's rows, and of its columns: those that hold an out-of-range block

    @property
    def is_training(self) -> bool:
        return self.op != "frozen"

    @property
    def title(self) -> str:
        return f"{self.op} at {self.tokens}x{self.in_features}x{self.out_features} in {self.format_name}"

    def sample_gaussian(self, *shape: int, seed: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, dtype=self.dtype, device=self.device, generator=generator)

    def make_parameter(self, *shape: int, seed: int) -> torch.Tensor:
        """Return a norm weight for a 1-D `shape`, or a linear weight for a 2-D one."""
        values = self.sample_gaussian(*shape, seed=seed)
        return 1 + values / 4 if values.ndim == 1 else values / values.size(1) ** 0.5

    def make_parameters(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the norm weight and the linear weight. Every call returns the same values."""
        norm_weight = self.make_parameter(self.in_features, seed=1)
        return norm_weight, self.make_parameter(self.out_features, self.in_features, seed=0)

    def make_inputs(self, count: int) -> list[LayerInputs]:
        return [
            LayerInputs(
                replica_index=index,
                x=self.sample_gaussian(self.tokens, self.in_features, seed=2 + 2 * index),
                grad_output=self._make_grad_output(seed=3 + 2 * index) if self.is_training else None,
            )
            for index in range(count)
        ]

    def _make_grad_output(self, seed: int) -> torch.Tensor:
        width = self.in_features if self.op == "decoder" else self.out_features
        grad = self.sample_gaussian(self.tokens, width, seed=seed)
        for matrix in (grad, grad.T) if self.flagged_fraction else ():
            flagged_count = max(1, round(self.flagged_fraction * len(matrix)))
            flagged_rows = torch.linspace(0, len(matrix) - 1, flagged_count, device=self.device).long()
            matrix[flagged_rows, :32] *= 2.0**-20
        return grad


def build_layer_cases(
    ops: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    formats: Sequence[str],
    dtype: str,
    device: torch.device,
    flagged_fraction: float,
) -> list[LayerCase]:
    if not set(ops) <= set(LAYER_OPS):
        raise ValueError("--op layer, frozen and decoder cannot be mixed with the others, whose shapes have two sizes")
    if "decoder" in ops:
        require_transformers("--op decoder")
    if not 0 <= flagged_fraction <= 1:
        raise ValueError(f"--strays must be from 0 to 1; got {flagged_fraction}")
    for shape in shapes:
        if len(shape) != 3:
            raise ValueError(f"--shape must be TOKENSxINxOUT for --op {ops[0]}, such as 8192x4096x6144")
        tokens, in_features, out_features = shape
        if "decoder" in ops and in_features % HEAD_DIM:
            raise ValueError(f"--shape for --op decoder needs a hidden size that is a multiple of {HEAD_DIM}")
        numel = max(tokens * in_features, tokens * out_features, in_features * out_features)
        if numel > MAX_NUMEL or in_features > MAX_WIDTH:
            limits = f"{MAX_NUMEL:,} values in a matrix and {MAX_WIDTH:,} in a row"
            raise ValueError(f"--shape {tokens}x{in_features}x{out_features} is too large: the limits are {limits}")
    return [
        LayerCase(
            op,
            tokens,
            in_features,
            out_features,
            name,
            DTYPES[dtype],
            device,
            flagged_fraction if op == "layer" else 0.0,
        )
        for op in ops
        for name in formats
        for tokens, in_features, out_features in shapes or _DEFAULT_SHAPES[op, device.type]
    ]
