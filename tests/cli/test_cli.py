"""Options that all commands share."""

import pytest
from support import invoke_cli

import mxnorm


def test_version():
    result = invoke_cli("--version")
    assert (result.exit_code, result.output) == (0, f"mxnorm {mxnorm.__version__}\n")


@pytest.mark.parametrize("name", ["", "bench", "census", "compare", "estimator", "eval", "train"])
def test_short_help_option(name):
    result = invoke_cli(*name.split(), "-h")
    assert result.exit_code == 0 and result.output == invoke_cli(*name.split(), "--help").output
