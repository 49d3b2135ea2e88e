"""`mxnorm bench --recorded`, which `make run` runs."""

import json

import pytest
import torch
from support import DEVICE, FORMAT_NAMES, invoke_cli

import mxnorm
from mxnorm.bench import recorded
from mxnorm.bench.verification import WrongResultError


def test_the_command_prints_and_stores_each_error(tmp_path):
    pytest.importorskip("torchao")
    result = invoke_cli("bench", "--recorded", "--shape", "4x64", "--peer", "torchao", "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    assert "SmolLM2-135M" in result.output and "model.layers.15.input_layernorm" in result.output
    assert f"The baselines ran on PyTorch {torch.__version__}." in result.output
    rows = json.loads((tmp_path / "out.json").read_text())["recorded"]
    assert [row["format"] for row in rows] == ["mxfp8", "mxfp4", "nvfp4"] * 7

    x, weight = recorded.load_hidden_states()[rows[0]["module"]]
    exact = torch.nn.functional.rms_norm(x.double(), (576,), weight.double(), 1e-5)
    error = (mxnorm.fake_quantize(exact.float()) - exact).norm() / exact.norm()
    assert rows[0]["relative_error"] == pytest.approx(error.item(), rel=1e-4)


def test_every_format_passes():
    assert len(recorded.verify_hidden_states(FORMAT_NAMES, torch.device(DEVICE))) == 7 * len(FORMAT_NAMES)


@pytest.mark.parametrize(
    ("options", "failed_check"),
    [
        ({"eps": 1e-6}, r"rstd \(float64\)"),
        ({"round_first": True}, r"data \(reference\).*rounding \(float64\)"),
        ({"format": mxnorm.Format("e4m3", rounding="ceil")}, r"scales \(reference\), scales \(float64\)"),
        ({"format": mxnorm.Format("e4m3", rounding="floor")}, r"scales \(reference\), scales \(float64\)"),
    ],
    ids=["eps", "double-rounding", "scale-too-large", "scale-too-small"],
)
def test_a_wrong_result_is_rejected(monkeypatch, options, failed_check):
    monkeypatch.setattr(
        recorded, "norm_quantize", lambda *args, **kwargs: mxnorm.norm_quantize(*args, **kwargs | options)
    )
    with pytest.raises(WrongResultError, match=failed_check):
        recorded.verify_hidden_states(["mxfp8"], torch.device(DEVICE))


@pytest.mark.parametrize("format", recorded.DEFAULT_FORMATS)
def test_float64_finds_a_fault_that_the_reference_shares(monkeypatch, format):
    def corrupt_code(quantized):
        quantized.data.view(torch.uint8)[-1, -1] ^= 2
        return quantized

    def corrupt_norm_quantize(*args, **kwargs):
        output = mxnorm.norm_quantize(*args, **kwargs)
        corrupt_code(output.rowwise)
        return output

    monkeypatch.setattr(recorded, "norm_quantize", corrupt_norm_quantize)
    monkeypatch.setattr(recorded, "quantize", lambda *args, **kwargs: corrupt_code(mxnorm.quantize(*args, **kwargs)))
    with pytest.raises(WrongResultError, match=r"is wrong in: rounding \(float64\)$"):
        recorded.verify_hidden_states([format], torch.device(DEVICE))
