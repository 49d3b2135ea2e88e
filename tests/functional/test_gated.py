"""The gated activation, forward and backward: its bytes are those of quantising the unfused result."""

import math

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    FORMAT_NAMES,
    assert_same_bytes,
    assert_same_operand,
    format_test_id,
    make_extreme_values,
    make_transposed_copy,
    poison_allocator,
    quantize_with_reference,
    randn,
)

import mxnorm
from mxnorm import Format, Recipe
from mxnorm.core.activations import ACTIVATION_GRADIENTS, ACTIVATIONS
from mxnorm.core.recipe import OperandConfig
from mxnorm.functional.gated import quantize_gated_gradients
from mxnorm.functional.operands import Gating, quantize_operands

MXFP8, MXFP4 = Format.get("mxfp8"), Format.get("mxfp4")


@pytest.fixture
def backend_activations(backend, monkeypatch):
    """Run on each back end, with ACTIVATIONS and ACTIVATION_GRADIENTS computing what that back end does."""
    if backend == "triton":
        from kernel_activations import patch_activations

        patch_activations(monkeypatch)
    return backend


def skip_unless_supported(backend, *layouts):
    if backend == "reference" and "rebased" in layouts:
        pytest.skip("only the Triton back end writes the rebased layout")


def make_gate_up(rows, width, dtype=torch.bfloat16):
    """Return [gate | up] with non-finite values, and with blocks that are out of range when rebased."""
    gate_up = randn(rows, 2 * width, dtype=dtype) * 3
    gate_up[:32, width + 32 : width + 64] *= 2.0**-20
    gate_up[-1, 0], gate_up[-2, -1] = math.nan, math.inf
    return gate_up


def check_gated_quantize(gate, up, activation="silu", format="mxfp8", layout="compact", **directions):
    h = ACTIVATIONS[activation](gate.float().contiguous()) * up if gate.numel() else gate
    poison_allocator()
    out = mxnorm.gated_quantize(gate, up, activation=activation, format=format, layout=layout, **directions)
    assert (out.rowwise is not None) == directions.get("rowwise", True)
    assert (out.columnwise is not None) == directions.get("columnwise", False)
    for q, values in ((out.rowwise, h), (out.columnwise, make_transposed_copy(h))):
        if q is not None:
            assert_same_bytes(q, quantize_with_reference(values, format, layout=layout))


@pytest.mark.parametrize("format", [*FORMAT_NAMES, Format.get("mxfp8", square=True)], ids=format_test_id)
def test_every_format(backend_activations, format):
    check_gated_quantize(*make_gate_up(35, 72).chunk(2, 1), format=format, columnwise=True)


@pytest.mark.parametrize(("activation", "dtype"), list(zip(ACTIVATIONS, DTYPES, strict=True)), ids=format_test_id)
def test_extreme_values(backend_activations, activation, dtype):
    gate, up = (make_extreme_values(40, 256, dtype) for _ in range(2))
    check_gated_quantize(gate, up, activation)
    check_gated_quantize(gate, randn(40, 256, dtype=dtype), activation, "nvfp4", "swizzled")


def test_strides_and_ragged_sizes(backend_activations):
    check_gated_quantize(randn(37, 33).T, randn(33, 37), rowwise=False, columnwise=True)
    check_gated_quantize(randn(40, 24).T, randn(40, 24).T)
    check_gated_quantize(randn(3, 5, 64), randn(5, 3, 64).transpose(0, 1), layout="swizzled")
    check_gated_quantize(randn(4, 64), randn(257)[1:].view(4, 64))
    check_gated_quantize(randn(4, 64), randn(4, 1).expand(4, 64))
    check_gated_quantize(randn(7), randn(7))
    check_gated_quantize(randn(0, 64), randn(0, 64), format="nvfp4", columnwise=True)


@pytest.mark.parametrize(
    ("name", "activation", "dtype", "shape", "layouts"),
    [
        ("mxfp8", "silu", torch.bfloat16, (3, 14_336), ("rebased", None)),
        ("mxfp8", "silu", torch.bfloat16, (3, 28_672), ("rebased", None)),
        ("mxfp4", "gelu", torch.bfloat16, (40, 200), ("rebased", "rebased")),
        ("mxfp8", "gelu_tanh", torch.float16, (40, 128), (None, "rebased")),
        ("mxfp8", "silu", torch.float32, (40, 100), ("compact", "swizzled")),
        ("nvfp4", "silu", torch.bfloat16, (40, 128), ("compact", "compact")),
    ],
    ids=format_test_id,
)
def test_operands_round_as_eager_pytorch(backend_activations, name, activation, dtype, shape, layouts):
    skip_unless_supported(backend_activations, *layouts)
    (gate, up), config = make_gate_up(*shape, dtype).chunk(2, 1), Recipe.get(name).fprop.a
    actual = quantize_operands(gate, config, *layouts, gating=Gating(up, activation))
    expected = quantize_operands(ACTIVATIONS[activation](gate) * up, config, *layouts)
    assert_same_operand(actual.rowwise, expected.rowwise)
    assert_same_operand(actual.columnwise, expected.columnwise)


def check_gradients(gate_up, grad, activation, grad_format, input_format, dgrad_layout, wgrad_layout):
    gate, up = gate_up.chunk(2, 1)
    gate_grad = ACTIVATION_GRADIENTS[activation](grad.float() * up, gate.float())
    gate_up_grad = torch.cat([gate_grad, grad.float() * ACTIVATIONS[activation](gate.float())], 1)
    expected = quantize_operands(gate_up_grad, OperandConfig(grad_format), dgrad_layout, wgrad_layout)
    h = quantize_operands(ACTIVATIONS[activation](gate) * up, OperandConfig(input_format), None, wgrad_layout)
    poison_allocator()
    actual = quantize_gated_gradients(gate_up, grad, activation, grad_format, input_format, dgrad_layout, wgrad_layout)
    assert_same_operand(actual.grad_rowwise, expected.rowwise)
    assert_same_operand(actual.grad_columnwise, expected.columnwise)
    assert_same_operand(actual.activation_columnwise, h.columnwise)
    return actual


@pytest.mark.parametrize(
    ("activation", "dtype", "grad_format", "input_format", "layouts"),
    [
        ("silu", torch.bfloat16, MXFP8, MXFP4, ("rebased", "rebased")),
        ("gelu", torch.float16, Format.get("mxfp8_e5m2"), MXFP8, ("rebased", None)),
        ("gelu_tanh", torch.bfloat16, MXFP8, MXFP8, (None, "rebased")),
        ("silu", torch.float32, MXFP8, Format.get("mxint8"), ("rebased", "compact")),
        ("gelu", torch.bfloat16, MXFP8, MXFP4, ("swizzled", "swizzled")),
        ("gelu_tanh", torch.float16, Format("e4m3", 128), MXFP8, ("swizzled", None)),
        ("silu", torch.bfloat16, Format.get("fp8_block128"), Format("e2m1", 16), ("compact", "compact")),
    ],
    ids=format_test_id,
)
def test_gradient_operands(backend_activations, activation, dtype, grad_format, input_format, layouts):
    skip_unless_supported(backend_activations, *layouts)
    gate_up, grad = make_gate_up(37, 128, dtype), randn(37, 128, dtype=dtype)
    check_gradients(gate_up, grad, activation, grad_format, input_format, *layouts)


def test_gradient_row_scales_span_tiles(kernels, monkeypatch):
    from kernel_activations import patch_activations

    patch_activations(monkeypatch)
    operands = check_gradients(make_gate_up(130, 256), randn(130, 256), "silu", MXFP8, MXFP8, "rebased", "rebased")
    for q in operands:
        assert (q.row_scale < 0).any() and (q.row_scale > 0).any() and q.row_scale.isnan().any()


def test_gradients_with_strides(backend_activations):
    check_gradients(randn(256, 9).T, randn(1, 1).expand(9, 128), "silu", MXFP8, MXFP8, "compact", "compact")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_match_autograd(backend, activation):
    gate_up, grad = randn(32, 256), randn(32, 128)
    actual = quantize_gated_gradients(gate_up, grad, activation, MXFP8, MXFP8, "compact", None).grad_rowwise
    exact_input = gate_up.double().requires_grad_()
    gate, up = exact_input.chunk(2, 1)
    (expected,) = torch.autograd.grad(ACTIVATIONS[activation](gate) * up, exact_input, grad.double())
    # Half a step of E4M3 is 2^-4 of a normal value, and under 2^-17 of the amax for a subnormal one.
    atol = 2**-17 * expected.abs().max().item()
    torch.testing.assert_close(actual.dequantize(torch.float64), expected, rtol=2**-4, atol=atol)


def test_gradients_of_no_tokens(backend):
    poison_allocator()
    operands = quantize_gated_gradients(randn(0, 256), randn(0, 128), "silu", MXFP8, MXFP8, "rebased", "rebased")
    assert [q.shape for q in operands] == [(0, 256), (256, 0), (128, 0)]
    assert not any(q.row_scale.any() for q in operands)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_compiled_calls_give_the_same_bytes(backend):
    layout = "rebased" if backend == "triton" else "swizzled"
    config = OperandConfig(MXFP8)

    def quantize_all(gate_up, grad):
        gate, up = gate_up.chunk(2, 1)
        return (
            mxnorm.gated_quantize(gate, up, activation="gelu", format="mxfp4").rowwise,
            quantize_operands(gate, config, layout, gating=Gating(up, "silu")).rowwise,
            quantize_operands(gate, config, layout, stacked=(up, grad)).rowwise,
            *quantize_gated_gradients(gate_up, grad, "silu", MXFP8, MXFP4, None, "compact"),
        )

    torch.compiler.reset()
    compiled = torch.compile(quantize_all, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    for rows, stance in ((33, "default"), (70, "fail_on_recompile")):
        arguments = randn(rows, 256), randn(rows, 128)
        for argument in arguments:
            torch._dynamo.mark_dynamic(argument, 0)
        with torch.compiler.set_stance(stance):
            results = compiled(*arguments)
        for actual, expected in zip(results, quantize_all(*arguments), strict=True):
            assert_same_operand(actual, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gate": [1.0]}, TypeError, "gate must be a torch.Tensor"),
        ({"gate": torch.ones(4, 32, dtype=torch.int32)}, TypeError, "gate must have dtype"),
        ({"up": None}, TypeError, "up must be a torch.Tensor"),
        ({"up": torch.ones(4, 16)}, ValueError, "up must have gate's shape"),
        ({"up": torch.ones(4, 32).half()}, TypeError, "up must have gate's dtype"),
        ({"up": torch.ones(4, 32, device="meta")}, ValueError, "up is on meta"),
        ({"activation": "relu"}, ValueError, "activation must be one of 'silu'"),
        ({"activation": None}, ValueError, "activation must be one of 'silu'"),
        ({"activation": ["silu"]}, ValueError, "activation must be one of 'silu'"),
        ({"layout": "rebased"}, ValueError, "layout must be one of"),
        ({"rowwise": False}, ValueError, "rowwise and columnwise are both False"),
    ],
)
def test_gated_quantize_errors(changes, error, message):
    with pytest.raises(error, match=message):
        mxnorm.gated_quantize(**{"gate": torch.ones(4, 32), "up": torch.ones(4, 32)} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad": torch.ones(4, 100)}, "grad must be a matrix whose width is a multiple of 128"),
        ({"gate_up": torch.ones(4, 128)}, r"gate_up must have shape \(4, 256\)"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"grad_format": Format.get("nvfp4")}, "grad_format needs a Format with no tensor scale"),
        ({"input_format": Format.get("mxfp8", square=True)}, "input_format needs .* no square blocks"),
        ({"dgrad_layout": "te"}, "dgrad_layout must be one of"),
        ({"input_format": Format.get("mxint8"), "wgrad_layout": "rebased"}, "wgrad_layout='rebased' needs"),
        ({"dgrad_layout": "rebased"}, "only on the Triton back end"),
    ],
)
def test_gradient_errors(changes, message):
    arguments = {"gate_up": torch.ones(4, 256), "grad": torch.ones(4, 128), "activation": "silu"}
    arguments |= {"grad_format": MXFP8, "input_format": MXFP8, "dgrad_layout": "compact", "wgrad_layout": "compact"}
    with pytest.raises(ValueError, match=message):
        quantize_gated_gradients(**arguments | changes)
