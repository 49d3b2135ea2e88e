import json

import pytest
from support import invoke_cli


def run_estimator(*arguments):
    return invoke_cli("estimator", *arguments)


def test_finds_what_the_paper_proves(tmp_path):
    result = run_estimator("--rows", 256, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    assert result.exit_code == 0, result.output
    assert "0.41851" in result.output and "estimate / RMS" in (tmp_path / "out.svg").read_text()
    study = json.loads((tmp_path / "out.json").read_text())

    for row in study["constants"]:
        assert abs(row["monte_carlo"] - row["quadrature"]) < 4 * row["standard_error"] < 0.003
    rows = {(row["distribution"], row["p"], row["blocks"]): row for row in study["convergence"]}
    for p in (1, 2):
        short_rows, long_rows = rows["Gaussian", p, 2], rows["Gaussian", p, 128]
        assert long_rows["median"] == pytest.approx(1, abs=0.005)
        assert long_rows["high"] - long_rows["low"] < (short_rows["high"] - short_rows["low"]) / 5
        assert rows["Laplace", p, 128]["low"] > 1.1 and rows["Student's t (4)", p, 128]["low"] > 1.1
    assert all(row["largest_output"] <= row["bound"] * (1 + 1e-6) for row in study["outliers"])
    limits = [row["largest_output"] for row in study["outliers"] if row["outlier"] > 9e5]
    assert limits == pytest.approx([64, 27.0, 300], rel=2e-3)


def test_a_single_block():
    assert "K=1" in run_estimator("--hidden", 16, "--block", 16, "--rows", 2).output


@pytest.mark.parametrize(
    ("option", "value"), [("--block", 24), ("--hidden", 100), ("--hidden", 0), ("--rows", 1), ("--rows", 10**9)]
)
def test_bad_options_are_named(option, value):
    result = run_estimator(option, value)
    assert result.exit_code == 2 and option in result.output
