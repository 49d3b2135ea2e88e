"""Inputs and comparisons that the tests share."""

import math

import pytest
import torch
from typer.testing import CliRunner

import mxnorm
from mxnorm import Format, Norm
from mxnorm.cli import app
from mxnorm.core.formats import ELEMENTS, FORMATS, ROUNDINGS

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FORMAT_NAMES = list(FORMATS)
NORMS = [Norm("rms"), Norm("mx"), Norm("mx", p=1)]
POWER_OF_TWO_FORMATS = [
    Format(name, rounding=rounding)
    for name, element in ELEMENTS.items()
    for rounding in ROUNDINGS
    if not (element.is_integer and rounding == "even")
]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], env={"COLUMNS": "300"})


def format_test_id(value):
    if isinstance(value, Format | Norm):
        return "-".join(str(field) for field in vars(value).values())
    return str(value).removeprefix("torch.")


def get_best_layout(format):
    return "compact" if Format.get(format).scale == "fp32" else "swizzled"


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def make_block(*values, dtype=torch.float32, size=32):
    return torch.tensor([[*values, *[0.0] * (size - len(values))]], dtype=dtype, device=DEVICE)


def make_extreme_values(rows, width, dtype):
    """Return blocks of 16 at every magnitude of `dtype`, with subnormals, ties, zeros and non-finite values."""
    info = torch.finfo(dtype)
    low, high = math.log2(info.tiny * info.eps) - 2, math.log2(info.max)
    exponents = torch.rand(rows, 1) * (high - low) + low + torch.randint(-6, 1, (rows, width // 16 + 1))
    exponents[0], exponents[-1] = math.log2(info.tiny) - 1, high - 1
    noise = torch.randn(rows, width, dtype=torch.float64)
    noise = torch.where(torch.rand(rows, width) < 0.5, (noise * 16).round() / 16, noise)
    x = noise * 2.0 ** exponents.double().round().repeat_interleave(16, 1)[:, :width]
    x = x.clamp(-info.max, info.max).to(dtype)
    for special in (0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf):
        x.view(-1)[torch.randint(x.numel(), (1 + x.numel() // 8192,))] = special
    x[rows // 2, :128] = 0
    return x.to(DEVICE)


def get_bits(tensor):
    """Return a tensor's bits as integers, on the CPU."""
    return tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]).cpu()


def assert_same_values(actual, expected):
    """Compare bit for bit, except for NaN payloads."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (torch.where(t.isnan(), math.nan, t) for t in (actual.cpu(), expected.cpu()))
    torch.testing.assert_close(get_bits(actual), get_bits(expected), rtol=0, atol=0)


def assert_same_bytes(actual, expected):
    assert (actual.format, actual.shape, actual.layout) == (expected.format, expected.shape, expected.layout)
    assert (actual.data.dtype, actual.scale.dtype) == (expected.data.dtype, expected.scale.dtype)
    torch.testing.assert_close(get_bits(actual.scale), get_bits(expected.scale), rtol=0, atol=0)
    torch.testing.assert_close(get_bits(actual.data), get_bits(expected.data), rtol=0, atol=0)
    assert (actual.tensor_scale is None) == (expected.tensor_scale is None)
    if expected.tensor_scale is not None:
        assert_same_values(actual.tensor_scale, expected.tensor_scale)


def quantize_with_reference(x, format, *, tensor_scale=None, **options):
    """Return the result of the reference back end on the CPU, which defines every byte."""
    if isinstance(tensor_scale, torch.Tensor):
        tensor_scale = tensor_scale.cpu()
    with mxnorm.backend("reference"):
        return mxnorm.quantize(x.cpu(), format, tensor_scale=tensor_scale, **options)


def make_transposed_copy(x):
    """Return a contiguous transpose, with the leading dimensions folded."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T.clone(memory_format=torch.contiguous_format)


def compute_exact_rstd(h, norm, eps=1e-6):
    norm, h = Norm.get(norm), h.double()
    if norm.kind == "rms":
        mean_square = h.square().mean(-1)
    else:
        block_amax = h.abs().reshape(*h.shape[:-1], h.shape[-1] // norm.block, norm.block).amax(-1)
        mean_square = (mxnorm.correction(norm.p, norm.block) * block_amax.pow(norm.p).mean(-1).pow(1 / norm.p)) ** 2
    return (mean_square + eps).clamp(min=2.0**-126).rsqrt()


def check_norm_quantize(x, weight=None, **options):
    """Call norm_quantize. Check rstd to a relative error of 2^-20, and every other output bit for bit given rstd."""
    residual = options.get("residual")
    h = x.cpu().float() if residual is None else x.cpu().float() + residual.cpu().float()
    out = mxnorm.norm_quantize(x, weight, **options)

    rstd = out.rstd.cpu()
    expected = compute_exact_rstd(h, options["norm"], options.get("eps", 1e-6))
    expected = torch.where(h.isfinite().all(-1), expected, math.nan).float()
    torch.testing.assert_close(rstd, expected, rtol=2**-20, atol=0, equal_nan=True)

    y = h * rstd.unsqueeze(-1)
    if weight is not None:
        offset = options.get("weight_offset", 0.0)
        y = y * (weight.cpu().float() + offset if offset else weight.cpu().float())
    assert (out.residual is None) == (residual is None)
    if residual is not None:
        assert_same_values(out.residual, h.to(residual.dtype))
    assert (out.normed is not None) == options.get("keep_normed", False)
    if out.normed is not None:
        assert_same_values(out.normed, y.to(x.dtype))
    if options.get("round_first"):
        y = y.to(x.dtype)
    format, layout = options.get("format", "mxfp8"), options.get("layout", "compact")
    assert (out.rowwise is not None) == options.get("rowwise", True)
    assert (out.columnwise is not None) == options.get("columnwise", False)
    for q, values in ((out.rowwise, y), (out.columnwise, make_transposed_copy(y))):
        if q is not None:
            assert_same_bytes(q, quantize_with_reference(values, format, layout=layout, tensor_scale=q.tensor_scale))
    return out


def poison_allocator():
    """Write 0xFF to the memory that the next allocations are likely to get."""
    buffers = [
        torch.full((2**bits,), 0xFF, dtype=torch.uint8, device=DEVICE) for bits in range(9, 22) for _ in range(4)
    ]
    del buffers


class OpRecorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Records each call of an mxnorm op, and the tensors that any op returns."""

    def __init__(self):
        super().__init__()
        self.calls, self.outputs = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mxnorm":
            self.calls.append((op, args, kwargs))
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.outputs += [t for t in torch.utils._pytree.tree_leaves(result) if isinstance(t, torch.Tensor)]
        return result

    def count(self, *names):
        return sum(op.name().removeprefix("mxnorm::") in names for op, _, _ in self.calls)

    @property
    def norm_count(self):
        """The number of calls that computed a norm's rstd."""
        calls = [
            dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
            for op, args, _ in self.calls
        ]
        return sum(call.get("norm") is not None and call.get("rstd") is None for call in calls)


def assert_same_operand(actual, expected):
    """As `assert_same_bytes`, for a layer's operand, which may be None or have row scales."""
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert_same_bytes(actual, expected)
        assert (actual.row_scale is None) == (expected.row_scale is None)
        if expected.row_scale is not None:
            assert_same_values(actual.row_scale, expected.row_scale)
