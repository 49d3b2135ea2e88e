"""What importing mxnorm loads, and the errors for missing optional dependencies."""

import os
import subprocess
import sys

import pytest

import mxnorm


def run_python(program):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["COLUMNS"] = "200"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)


def test_help_imports_no_pytorch():
    result = run_python(
        "import sys; from mxnorm.cli import app\n"
        "app(['bench', '--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert "Example" in result.stdout
    assert result.stdout.split()[-1] == "False"


def test_the_cpu_path_imports_no_triton_and_requesting_triton_raises():
    result = run_python(
        "import sys, torch, mxnorm\n"
        "mxnorm.norm_quantize(torch.ones(2, 32), norm='mx').rowwise.dequantize()\n"
        "mxnorm.nn.NormLinear(32, 4, norm='mx')(torch.ones(2, 32)).sum().backward()\n"
        "print({'triton', 'torch._dynamo', 'matplotlib', 'typer'} & set(sys.modules))\n"
        "with mxnorm.backend('triton'): mxnorm.quantize(torch.ones(2, 32))"
    )
    assert result.stdout.strip() == "set()"
    assert "backend 'triton' needs" in result.stderr


@pytest.mark.parametrize(
    ("module", "program"),
    [
        ("transformers", "import mxnorm.hf"),
        ("transformers", "app(['train'])"),
        ("transformers", "app(['eval', 'model', '--text', 'text.txt'])"),
        ("huggingface_hub", "app(['census', 'someone/model'])"),
        ("matplotlib", "app(['census', '--plot', 'plot.png'])"),
    ],
)
def test_a_missing_extra_is_named(module, program):
    result = run_python(f"import sys; sys.modules['{module}'] = None; from mxnorm.cli import app; {program}")
    assert result.returncode != 0 and f"pip install '{module}" in result.stderr


def test_every_public_name_loads():
    assert all(getattr(mxnorm, name) is not None for name in dir(mxnorm))
    assert not hasattr(mxnorm, "quantise")
