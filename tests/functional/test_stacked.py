"""Quantising stacked matrices gives the bytes of quantising their concatenation."""

import pytest
import torch
from support import assert_same_operand, format_test_id, poison_allocator, randn

from mxnorm import Format, Norm
from mxnorm.core.problems import NormTransform
from mxnorm.core.recipe import OperandConfig
from mxnorm.functional.operands import Gating, quantize_operands


def check_stacked(matrices, name, layouts, weight=None):
    (x, *stacked), config = matrices, OperandConfig(Format.get(name))
    expected = quantize_operands(torch.cat(matrices), config, *layouts, weight=weight)
    poison_allocator()
    actual = quantize_operands(x, config, *layouts, weight=weight, stacked=tuple(stacked))
    assert_same_operand(actual.rowwise, expected.rowwise)
    assert_same_operand(actual.columnwise, expected.columnwise)


@pytest.mark.parametrize(
    ("name", "row_counts", "layouts", "has_weight"),
    [
        ("mxfp8", (96, 32, 32), ("rebased", None), True),
        ("mxfp4", (32, 64), ("rebased", "rebased"), False),
        ("mxfp8", (32, 32, 32), (None, "rebased"), True),
        ("mxfp4", (96, 32, 32), ("swizzled", None), False),
        ("mxfp8", (32, 32), ("swizzled", "swizzled"), True),
        ("fp8_block128", (96, 64, 32), ("compact", "compact"), False),
    ],
    ids=format_test_id,
)
def test_bytes_equal_those_of_the_concatenation(backend, name, row_counts, layouts, has_weight):
    if backend == "reference" and "rebased" in layouts:
        pytest.skip("only the Triton back end writes the rebased layout")
    matrices = [randn(rows, 96) * 4**index for index, rows in enumerate(row_counts)]
    check_stacked(matrices, name, layouts, randn(96) if has_weight else None)


def test_each_matrix_has_its_own_strides_and_alignment(backend):
    layouts = "compact", "compact"
    check_stacked([randn(32, 64), randn(32, 128)[:, 64:], randn(32, 72)[:, :64]], "mxfp8", layouts)
    check_stacked([randn(32, 64), randn(32 * 64 + 1)[1:].view(32, 64)], "mxfp8", layouts)
    check_stacked([randn(5, 50), randn(0, 50), randn(50, 7).T], "mxfp8", layouts)


def test_reference_chunks_span_matrices(monkeypatch):
    monkeypatch.setattr("mxnorm.reference.chunks._CPU_ELEMENTS", 64 * 128)
    check_stacked([torch.randn(rows, 128) for rows in (96, 64, 64)], "mxfp8", ("compact", "compact"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"stacked": (torch.ones(32, 32),)}, ValueError, "stacked must hold matrices of x's width, 64"),
        ({"stacked": (torch.ones(32, 64).half(),)}, TypeError, "stacked must have x's dtype"),
        ({"stacked": (torch.ones(32, 64, device="meta"),)}, ValueError, "stacked is on meta"),
        ({"stacked": (torch.ones(32, 64),) * 3}, ValueError, "stacked must hold at most 2 matrices"),
        ({"config": OperandConfig(Format.get("nvfp4"))}, ValueError, "stacked needs a Format with no tensor scale"),
        ({"transform": NormTransform(Norm("rms"))}, ValueError, "stacked cannot be combined with a norm"),
        ({"gating": Gating(torch.ones(32, 64), "silu")}, ValueError, "gating cannot be combined with .* stacked rows"),
    ],
)
def test_errors(changes, error, message):
    arguments = {"config": OperandConfig(Format.get("mxfp8")), "stacked": (torch.ones(32, 64),)}
    with pytest.raises(error, match=message):
        quantize_operands(torch.ones(32, 64), rowwise_layout="compact", **arguments | changes)
