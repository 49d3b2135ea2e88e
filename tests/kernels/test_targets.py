"""The kernels compile for every supported GPU, and use each one's instructions."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

VECTORIZED_VARIANTS = ("rms mxfp8", "rms nvfp4", "quantize nvfp4", "every option", "wide", "gated gradients", "stacked")
# sm_89 compiles the same source as sm_80, and sm_120 the same as sm_100 except in the GEMMs. So these two compile only
# the variants that are inspected below, the GEMMs, and the shapes in which ptxas has merged conversions wrongly.
SUBSET = f"^({'|'.join(VECTORIZED_VARIANTS)}|rms mxfp4)$|small M|columns|misaligned square"


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_compiles(arch):
    # Another process, as this one may have defined the kernels for the interpreter.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[1] / "scripts" / "compile_kernels.py", str(arch)]
    command += [SUBSET] if arch in (89, 120) else []
    instructions = json.loads(subprocess.check_output(command, env=environment | {"TRITON_DISABLE_LINE_INFO": "1"}))

    assert all(("griddepcontrol.wait" in used) == (arch >= 90) for used in instructions.values())
    assert ("cvt.rn.satfinite.e4m3x2.f32" in instructions["rms mxfp8"]) == (arch >= 90)
    for name in ("rms mxfp4", "rms nvfp4", "quantize nvfp4"):
        assert ("cvt.rn.satfinite.e2m1x2.f32" in instructions[name]) == (arch >= 100)
    for name in VECTORIZED_VARIANTS:
        assert any(instruction.endswith(".v4.b32") for instruction in instructions[name])
