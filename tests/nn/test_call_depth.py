"""The Python frames between a layer's call and its first kernel launch, each of which costs host time."""

import sys
import traceback
from pathlib import Path

import pytest
from layer_model import make_layer
from support import randn

import mxnorm

PACKAGE_DIRECTORY = Path(mxnorm.__file__).parent
MAX_FRAME_COUNT = 7
# What `Launch.enqueue` is bound to after its first call: in Triton's interpreter, and on a GPU
LAUNCHERS = {"Launch._interpret", "launch_and_bind.<locals>.enqueue"}


def get_stack_at_first_launch(function, *arguments):
    """Call `function`, and return the names of mxnorm's functions on the stack at its first launch, outermost first."""
    stack, previous_profiler = [], sys.getprofile()

    def record_stack(frame, event, _):
        if event == "call" and frame.f_code.co_qualname in LAUNCHERS:
            sys.setprofile(previous_profiler)
            codes = reversed([each.f_code for each, _ in traceback.walk_stack(frame)])
            stack.extend(code.co_qualname for code in codes if PACKAGE_DIRECTORY in Path(code.co_filename).parents)

    sys.setprofile(record_stack)
    try:
        function(*arguments)
    finally:
        sys.setprofile(previous_profiler)
    return stack


@pytest.mark.parametrize("norm", ["rms", "mx"])
def test_a_training_call_reaches_its_first_launch_within_seven_frames(kernels, norm):
    layer, x = make_layer(128, 32, norm), randn(8, 128).requires_grad_()
    layer(x)  # fills the plan cache and loads the kernels
    stack = get_stack_at_first_launch(layer, x)
    assert stack[0] == "NormLinear.forward" and stack[-1] in LAUNCHERS
    assert len(stack) <= MAX_FRAME_COUNT, stack
