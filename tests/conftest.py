import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before any import of the kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# The scripts that tests start import the helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent / "helpers")])
)

import mxnorm
from mxnorm.ops import quantize


def pytest_configure():
    if "TRITON_INTERPRET" in os.environ and find_spec("triton"):
        from fast_interpreter import patch_once_per_launch

        patch_once_per_launch()


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    """Run the test on each back end: on the GPU if there is one, or else with Triton interpreted."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with mxnorm.backend(request.param):
        yield request.param


@pytest.fixture
def large_input_schedule(monkeypatch):
    """Under a norm, use a large input's schedule for 2-D tiles, in which one grid also computes the row statistics."""
    pytest.importorskip("triton")
    monkeypatch.setattr("mxnorm.kernels.quantize.tile_2d_plan.should_precompute_rstd", lambda *_: False)
    monkeypatch.setattr(quantize, "_get_plan", quantize._Plan)


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    with mxnorm.backend("triton"):
        yield
