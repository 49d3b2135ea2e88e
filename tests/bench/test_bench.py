"""`mxnorm bench`: its output, its verification of results, its baselines and its argument errors."""

import json

import pytest
import torch
from support import DEVICE, FORMAT_NAMES, format_test_id, invoke_cli, needs_gpu

import mxnorm
from mxnorm import QTensor
from mxnorm.bench import baselines, providers, sweep, timing, verification
from mxnorm.bench.cases import KERNEL_OPS, STRIDES, KernelCase
from mxnorm.bench.layer_cases import LayerCase
from mxnorm.ops.norm_backward import launch_norm_backward
from mxnorm.reference.rebase import find_flagged_rows


@pytest.fixture(autouse=True)
def single_timing_round(monkeypatch):
    """No test depends on the accuracy of a time."""
    monkeypatch.setattr(timing, "ROUND_COUNT", 1)


def run_bench(*arguments):
    return invoke_cli("bench", *arguments)


def test_writes_a_table_json_and_a_plot(tmp_path):
    pytest.importorskip("torchao")
    files = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    result = run_bench(
        "--shape", "33x96", "--shape", "2x100", "--format", "nvfp4", "--residual", "--peer", "torchao", *files
    )
    assert result.exit_code == 0, result.output
    assert "33x96" in result.output

    report = json.loads((tmp_path / "out.json").read_text())
    assert [(row["hidden"], row["name"], list(row["speedups"])) for row in report["results"]] == [
        (96, "rms", ["torchao"]),
        (96, "mx", ["torchao"]),
        (100, "rms", []),
    ]
    row = report["results"][0]
    traffic_bytes = 33 * 96 * (2 + 2 + 2 + 1 / 2 + 1 / 16) + 96 * 2
    assert row["gigabytes_per_second"] == pytest.approx(traffic_bytes / row["microseconds"] / 1e3)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("op", KERNEL_OPS)
def test_every_operation_is_checked_and_timed(op, tmp_path):
    result = run_bench("--op", op, "--shape", "70x160", "--peer", "two-launch", "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out.json").read_text())
    assert {row["op"] for row in report["results"]} == {op}
    assert report["notes"] == []


def test_the_sweep_ranks_every_mode(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(sweep, "WIDTHS", (128,))
    monkeypatch.setitem(sweep._LARGE_NUMEL, DEVICE, 1024)
    result = run_bench("--sweep", "--op", "backward", "--peer", "torch", "--json", tmp_path / "out.json")
    assert result.exit_code == 0 and "miss a target" in result.output, result.output
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["notes"] == [] and {row["strides"] for row in report["results"]} == set(STRIDES)
    assert {row["mode"] for row in report["results"]} == {"eager", "compiled", *["graph"] * (DEVICE == "cuda")}


def test_the_sweep_covers_every_operation_format_and_dtype():
    cases = sweep.build_sweep_cases(torch.device("cuda"), (), ())
    assert {case.op for case in cases} == {*KERNEL_OPS, "layer", "frozen"}
    assert {case.format_name for case in cases} == set(FORMAT_NAMES) and len({case.dtype for case in cases}) == 3


@pytest.mark.parametrize("op", ["fake-quantize", "dequantize"])
@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_baselines_return_the_same_values(monkeypatch, op, format):
    monkeypatch.setattr(baselines, "compile_fullgraph", lambda function: function)
    case = KernelCase(op, 5, 128, format, torch.bfloat16, torch.device(DEVICE), has_weight=False, has_residual=False)
    inputs = case.make_inputs(1)[0]
    for build in baselines.get_baseline_builders(case, ["torch", "torchao"]).values():
        # A baseline's NVFP4 tensor scale may differ in its last bit.
        assert (build(case)(*inputs) == providers.build_providers(case)["cast"](*inputs)).float().mean() > 0.99


def test_layers_are_checked_and_timed(monkeypatch, tmp_path):
    pytest.importorskip("torchao")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    options = ("--shape", "64x128x32", "--strays", 0.1, "--json", tmp_path / "out.json")
    result = run_bench("--op", "layer", "--op", "frozen", *options)
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out.json").read_text())
    assert [(row["op"], row["name"], list(row["speedups"])) for row in report["layers"]] == [
        *(("layer", name, ["torch", "torchao"]) for name in ("rms", "rms compiled", "mx", "mx compiled")),
        *(("frozen", name, ["torch"]) for name in ("rms", "rms rebased")),
    ]
    assert 0.5 < report["layers"][-1]["memory_shares"]["torch"] < 0.6
    assert "64x128x32" in result.output


def test_a_decoder_layer_is_checked_and_timed(monkeypatch, tmp_path):
    pytest.importorskip("torchao")
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    result = run_bench("--op", "decoder", "--shape", "64x128x96", "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "out.json").read_text())["layers"]
    assert [list(row["speedups"]) for row in rows] == [["torch", "torchao", "unfused"]] * 4


@pytest.mark.parametrize("op", ["layer", "decoder"])
def test_a_layer_with_a_wrong_gradient_is_not_timed(monkeypatch, op):
    pytest.importorskip("transformers")

    def inflate_weight_grad(*arguments):
        x_grad, weight_grad = launch_norm_backward(*arguments)
        *_, backend_name = arguments
        return x_grad, weight_grad * (1 if backend_name == "reference" else 1.1)

    for module in ("norms", "linear_autograd"):
        monkeypatch.setattr(f"mxnorm.functional.{module}.launch_norm_backward", inflate_weight_grad)
    with mxnorm.backend("triton"):
        result = run_bench("--op", op, "--shape", "32x128x32", "--peer", "none")
    assert result.exit_code == 1 and "differs from the reference in its gradient for" in result.output


@needs_gpu
def test_an_uncapturable_baseline_is_timed_with_the_profiler(monkeypatch, tmp_path):
    pytest.importorskip("torchao")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    result = run_bench("--op", "layer", "--shape", "64x96x32", "--format", "mxfp4", "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "out.json").read_text())["layers"][0]["speedups"]["torchao"] > 0


def test_flagged_fraction_sets_the_number_of_flagged_rows():
    case = LayerCase("layer", 400, 64, 200, "mxfp8", torch.bfloat16, torch.device(DEVICE), flagged_fraction=0.1)
    grad = case.make_inputs(1)[0].grad_output
    assert [find_flagged_rows(rows, mxnorm.Format("e4m3")).sum() for rows in (grad, grad.T)] == [40, 20]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("--op layer --shape 64x64", "--shape"),
        ("--op frozen --shape 1x100000x100000", "too large"),
        ("--op decoder --shape 64x96x64", "--op decoder needs"),
        ("--op layer --op rowwise", "cannot be mixed"),
        ("--op layer --strays 2", "--strays"),
        ("--op frozen --strays 0.5", "--strays"),
        ("--op layer --residual", "--residual"),
        ("--shape 64x64x64", "--shape"),
    ],
)
def test_bad_layer_options_are_named(arguments, expected_text):
    result = run_bench(*arguments.split())
    assert result.exit_code == 2
    assert expected_text in result.output


def test_the_two_launch_baseline_is_correct(kernels):
    case = KernelCase(
        "te",
        70,
        288,
        "mxfp8",
        torch.bfloat16,
        torch.empty(0, device=DEVICE).device,
        has_weight=True,
        has_residual=False,
    )
    x, weight, _ = inputs = case.make_inputs(1)[0]
    baseline = baselines._build_two_launches(case)
    verification.verify_provider("two launches", baseline, case, inputs)
    torch.testing.assert_close(baseline(*inputs).rsigma, mxnorm.compat.te.rmsnorm_mxfp8(x, weight, 1e-6).rsigma)


def test_a_wrong_result_is_not_timed(monkeypatch):
    def corrupt_last_byte(*args, **options):
        out = mxnorm.norm_quantize(*args, **options)
        out.rowwise.data.view(torch.uint8)[-1, -1] ^= 1
        return out

    monkeypatch.setattr(providers, "norm_quantize", corrupt_last_byte)
    result = run_bench("--shape", "4x64", "--peer", "none")
    assert result.exit_code == 1
    assert "differs from the reference in: row-wise data" in result.output


def test_a_failing_baseline_is_reported_and_the_others_are_timed(monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr(baselines, "_build_torchao_cast", lambda case: {}["[red]gone"])
    result = run_bench("--shape", "4x64", "--peer", "torchao")
    assert result.exit_code == 0
    assert "torchao did not run rowwise at 4x64 in mxfp8: '[red]gone'" in result.output


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "fp8_block128"], ids=format_test_id)
def test_baselines_compute_the_same_operation(monkeypatch, format):
    monkeypatch.setattr(baselines, "compile_fullgraph", lambda function: function)
    case = KernelCase(
        "rowwise", 130, 256, format, torch.float32, torch.device(DEVICE), has_weight=False, has_residual=True
    )
    x, _, residual = inputs = case.make_inputs(1)[0]
    tensor_scale = baselines._make_static_scale(case)
    for name, build in baselines.get_baseline_builders(case, ["torch", "torchao"]).items():
        [(data, scale)], summed = build(case)(*inputs)
        scale = scale.flatten() if case.layout == "swizzled" else scale
        values = QTensor(data, scale, format, layout=case.layout, tensor_scale=tensor_scale).dequantize()
        options = {"format": format, "residual": residual, "tensor_scale": tensor_scale}
        expected = mxnorm.norm_quantize(x, norm="mx" if name == "torch mx" else "rms", **options)
        # The last bit of a baseline's rstd may change the rounding of a value on a tie.
        assert torch.isclose(values, expected.rowwise.dequantize(), rtol=1e-5).float().mean() > 0.999
        assert torch.equal(summed, expected.residual)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--shape", "4096"),
        ("--shape", "0x64"),
        ("--shape", "1000000x1000000"),
        ("--op", "matmul"),
        ("--format", "fp8"),
        ("--dtype", "int8"),
        ("--strides", "odd"),
        ("--sweep", "--residual"),
        ("--device", "cuda:99"),
        ("--peer", "nobody"),
        ("--json", "no/such/directory/out.json"),
        ("--plot", "out.txt"),
    ],
)
def test_bad_options_are_named(option, value):
    result = run_bench(option, value)
    assert result.exit_code == 2
    assert option in result.output
