"""What the launches of every grid derive from a `QuantizeProblem` in the same way."""

from itertools import accumulate
from typing import NamedTuple

import torch

from ...core.layouts import TILE_BLOCKS, TILE_ROWS, ceil_div
from ...core.problems import QuantizeProblem
from ...core.tensor_meta import TensorMeta
from ..common.addressing import compute_row_addressing, get_dtypes
from ..common.config import LAYOUTS, RowConfig, Tile2D, Tiling, make_codec
from ..norm.statistics import make_norm_config
from ..runtime.launch import Launch
from ..runtime.triton_api import Kernel
from .config import InputTransform, QuantizeConfig, QuantizeParams, QuantizePointers, make_rebase_config

_STRIDED_POINTERS = ("x", "weight", "residual", "residual_out", "up", "x2", "x3")


class Schedule(NamedTuple):
    launches: list[Launch]
    scratch_size: int = 0  # in 32-bit words
    precompiled: tuple[Launch, ...] = ()  # not enqueued, but the same call with more rows would need them


class LaunchBuilder:
    """Builds the configs and launches for `problem`. `is_aligned` is whether its inputs start on multiples of 16."""

    def __init__(self, problem: QuantizeProblem, arch: int, is_aligned: bool) -> None:
        inputs, outputs, transform, format = problem.inputs, problem.outputs, problem.transform, problem.format
        self.problem, self.arch, self.layout = problem, arch, LAYOUTS[problem.layout]
        tensors = [inputs.x, inputs.residual or inputs.x, outputs.residual or inputs.x, inputs.up or inputs.x]
        addressing = compute_row_addressing(tensors, inputs.weight)
        x_strides, residual_strides, residual_out_strides, up_strides = addressing.strides
        x2, x3 = (matrix and compute_row_addressing([matrix]) for matrix in (inputs.x2, inputs.x3))
        _, *stacked_first_rows, _ = accumulate((matrix.rows for matrix in (inputs.x, *problem.stacked)), initial=0)
        self.params = QuantizeParams(
            row_count=problem.rows,
            width=problem.width,
            row_sizes=addressing.row_sizes,
            x_strides=x_strides,
            residual_strides=residual_strides,
            residual_out_strides=residual_out_strides,
            weight_stride=addressing.weight_stride,
            eps=transform.eps if transform else 0.0,
            weight_offset=transform.weight_offset if transform else 0.0,
            up_strides=up_strides if inputs.up else (),
            x2_strides=x2.strides[0] if x2 else (),
            x3_strides=x3.strides[0] if x3 else (),
            stacked_first_rows=tuple(stacked_first_rows),
        )
        self.is_vectorized = is_aligned and all(each.can_vectorize for each in (addressing, x2, x3) if each)
        self.value_bytes = sum(meta.dtype.itemsize for meta in (inputs.x, inputs.residual, inputs.up) if meta)
        self.stores_only_fp32 = (
            not outputs.data and outputs.values is not None and outputs.values.dtype == torch.float32
        )
        self.norm_block = transform.norm.block if transform and transform.norm.kind == "mx" else 16
        self.padded_width = self.layout.get_padded_width(problem.width, format.block) if format else problem.width
        self.tensor_scale_source = _get_tensor_scale_source(problem)
        self.transform = _make_input_transform(problem)
        # A rebased output is encoded in `format`, and `QuantizeConfig.storage` describes how it is stored.
        layout = "compact" if self.layout.is_rebased else problem.layout
        has_user_scale = inputs.tensor_scale is not None or inputs.row_scale is not None
        self.codec = make_codec(format, layout, width=problem.width, has_user_scale=has_user_scale) if format else None

    def make_config(self, tiling: Tiling, *, row_width: int | None, tile_2d: Tile2D | None = None) -> QuantizeConfig:
        """`row_width` is the number of columns that `tiling` covers, or None if the width is a run-time value."""
        problem, row, rebase = self.problem, None, None
        if row_width is not None:
            row = RowConfig(
                width=problem.width,
                tile_count=ceil_div(row_width, tiling.tile_width),
                adds_weight_offset=self.params.weight_offset != 0,
            )
        if problem.format and self.layout.is_rebased:
            rebase = make_rebase_config(problem.format, self.arch, tiling)
        dequantized = None if problem.transform or rebase else problem.outputs.values
        return QuantizeConfig(
            arch=self.arch,
            tiling=tiling,
            is_vectorized=self.is_vectorized,
            codec=self.codec,
            row=row,
            tile_2d=tile_2d,
            transform=self.transform,
            rebase=rebase,
            tensor_scale_source=self.tensor_scale_source,
            fake_quantize_limit=torch.finfo(dequantized.dtype).max if dequantized else None,
            is_persistent=problem.sm_margin > 0 and self.transform.computes_rstd and rebase is None,
        )

    def make_launch(self, kernel: Kernel, config: QuantizeConfig, params: QuantizeParams, cta_count: int) -> Launch:
        inputs = self.problem.inputs
        user_scale = inputs.tensor_scale if isinstance(inputs.tensor_scale, TensorMeta) else inputs.row_scale
        dtypes = get_dtypes((inputs.x, inputs.weight, inputs.residual, user_scale, inputs.rstd, *self.problem.outputs))
        scratch_dtype = torch.int32 if params.scratch_size else None
        return Launch(
            kernel,
            config,
            device=self.problem.device,
            cta_count=cta_count,
            dtypes=QuantizePointers._make((*dtypes, scratch_dtype, *get_dtypes((inputs.up, inputs.x2, inputs.x3)))),
            params=params,
            unaligned=("user_scale", *(() if self.is_vectorized else _STRIDED_POINTERS)),
            sm_margin=self.problem.sm_margin if config.is_persistent else 0,
        )

    def count_tiles(self, byte_count: int, tile_values: int) -> int:
        """Return how many tiles of `tile_values` values hold `byte_count` bytes of input."""
        return ceil_div(byte_count, tile_values * self.value_bytes)

    def count_padding_items(self, tiling: Tiling) -> int:
        """Return how many work items `layouts.clear_padding_rows` needs."""
        if self.codec is None or not self.layout.pads_scales or self.problem.rows % TILE_ROWS == 0:
            return 0
        word_count = ceil_div(self.problem.width, self.codec.block * TILE_BLOCKS) * TILE_ROWS
        return ceil_div(word_count, tiling.thread_count)


def _get_tensor_scale_source(problem: QuantizeProblem) -> str:
    if problem.outputs.tensor_scale is None:
        return ""
    if problem.inputs.tensor_scale is None:
        return "bound" if problem.transform else "amax"
    return "tensor" if isinstance(problem.inputs.tensor_scale, TensorMeta) else "scalar"


def _make_input_transform(problem: QuantizeProblem) -> InputTransform:
    if problem.gating is not None:
        return InputTransform(activation=problem.gating.activation, rounds_gating=problem.gating.round_first)
    if problem.transform is None:
        return InputTransform()
    return InputTransform(
        norm=make_norm_config(problem.transform.norm, problem.width),
        computes_rstd=problem.inputs.rstd is None,
        fold_norm_weight=problem.transform.fold_norm_weight,
        round_first=problem.transform.round_first,
    )
