"""The selection of a GEMM back end. None of these tests needs a GPU."""

import itertools

import pytest
import torch
from support import DTYPES, FORMAT_NAMES, format_test_id

from mxnorm import Format, Recipe
from mxnorm.core.problems import GemmProblem, OperandMeta
from mxnorm.gemm import cublas, table

CPU = torch.device("cpu")
MAJORS = [None, 8, 9, 10, 11, 12]  # None is the reference back end
REBASED_NAMES = ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"]


@pytest.fixture(autouse=True)
def assume_rowwise_cublas(monkeypatch):
    monkeypatch.setattr(cublas, "has_rowwise_cublas", lambda: True)


def select_name(major, a, b, *, m=4096, b_layout="compact", out_dtype=torch.bfloat16, **options):
    operands = OperandMeta(a and Format.get(a)), OperandMeta(b and Format.get(b), b_layout)
    return table.select_backend(GemmProblem(CPU, *operands, m, 64, 128, out_dtype, **options), major).name


def select_all_except_exact(major, **options):
    """Return {(a, b): back end} over the named formats and unquantised operands."""
    pairs = itertools.product([None, *FORMAT_NAMES], repeat=2)
    return {pair: name for pair in pairs if (name := select_name(major, *pair, **options)) != "exact"}


@pytest.mark.parametrize("out_dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("major", MAJORS)
def test_every_pair_of_formats(major, out_dtype):
    expected = {}
    if major == 9:
        expected = dict.fromkeys(itertools.product(REBASED_NAMES, repeat=2), "rebased")
        del expected["mxfp8_e5m2", "mxfp8_e5m2"]
        expected["fp8_block128", "fp8_block128"] = "block128"
    if major in (10, 12):
        expected = {("mxfp8", "mxfp8"): "native", ("nvfp4", "nvfp4"): "native"}
    if (major, out_dtype) == (10, torch.bfloat16):
        expected["mxfp4", "mxfp4"] = "native"
    assert select_all_except_exact(major, out_dtype=out_dtype) == expected
    assert select_all_except_exact(major, out_dtype=out_dtype, exact=True) == {}


@pytest.mark.parametrize("out_dtype", DTYPES, ids=format_test_id)
def test_hopper_before_cuda_12_9(monkeypatch, out_dtype):
    monkeypatch.setattr(cublas, "has_rowwise_cublas", lambda: False)
    pairs = [(a, b) for a, b in itertools.product(REBASED_NAMES, repeat=2) if b != "mxfp8_e5m2"]
    expected = dict.fromkeys(pairs, "rebased") if out_dtype == torch.bfloat16 else {}
    assert select_all_except_exact(9, out_dtype=out_dtype) == expected


@pytest.mark.parametrize(
    ("major", "a", "b", "options", "limit", "large_m_backend"),
    [
        (8, "mxfp8", "mxfp8", {}, 256, "exact"),
        (9, "mxfp8", "mxfp8", {}, 128, "rebased"),
        (9, "mxfp8", "mxfp4", {"b_layout": "swizzled"}, 128, "rebased"),
        (9, "mxfp8", "mxfp8", {"b_layout": "rebased"}, 16, "rebased"),
        (9, "mxfp8", "mxfp8", {"b_layout": "rebased", "exact": True}, 256, "exact"),
        (9, "fp8_block128", "fp8_block128", {}, 16, "block128"),
        (9, "nvfp4", "nvfp4", {}, 256, "exact"),
        (9, None, "mxfp8", {}, 256, "exact"),
        (10, "mxfp8", "mxfp8", {}, 16, "native"),
        (10, "mxfp4", "mxfp4", {"out_dtype": torch.float32}, 256, "exact"),
        (12, "nvfp4", "nvfp4", {"b_layout": "swizzled"}, 16, "native"),
    ],
    ids=str,
)
def test_small_m_limit(major, a, b, options, limit, large_m_backend):
    actual = [select_name(major, a, b, m=m, is_b_stored=True, **options) for m in (1, limit, limit + 1)]
    assert actual == ["small_m", "small_m", large_m_backend]
    assert select_name(major, a, b, m=1, is_b_stored=False, **options) == large_m_backend
    assert select_name(None, a, b, m=1, is_b_stored=True, **options) == "exact"


@pytest.mark.parametrize("major", MAJORS)
def test_operands_are_quantized_in_the_backends_layout(monkeypatch, major):
    monkeypatch.setattr(table, "get_major_capability", lambda backend_name, device: major)
    select_layout = table.select_layout.__wrapped__
    expected = {9: "rebased", 10: "swizzled", 12: "swizzled"}.get(major, "compact")
    assert select_layout(None, CPU, Recipe().fprop) == expected
    assert select_layout(None, CPU, Recipe(exact=True).fprop) == "compact"
    assert select_layout(None, CPU, Recipe.get("fp8_block128").fprop) == "compact"
