"""Compiles the kernels for one architecture, with no GPU, and prints what test_targets.py checks.

Usage: compile_kernels.py ARCH [PATTERN], where PATTERN is a regular expression that selects variants by name.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from mxnorm import Format, Norm
from mxnorm.core.formats import FORMATS
from mxnorm.core.planning import (
    GatedGradientOptions,
    QuantizeOptions,
    build_gated_gradient_problem,
    build_quantize_problem,
)
from mxnorm.core.problems import (
    DequantizeProblem,
    GemmProblem,
    NormBackwardInputs,
    NormBackwardOutputs,
    NormBackwardProblem,
    OperandMeta,
)
from mxnorm.core.tensor_meta import TensorMeta, make_contiguous_meta
from mxnorm.kernels.common import transpose
from mxnorm.kernels.gemm import fixup, small_m
from mxnorm.kernels.norm import backward
from mxnorm.kernels.quantize import dequantize, gated_gradients_plan, plan, rebase

ARCH = int(sys.argv[1])
PATTERN = sys.argv[2] if len(sys.argv) > 2 else ""
# Code for sm_80 also runs on sm_86, which has 99 KB.
SHARED_MEMORY_BYTES = 1024 * {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}[ARCH]
CPU = torch.device("cpu")


def make_options(norm, format, layout="compact", **options):
    return QuantizeOptions(norm, format, layout, is_layout_public=False, **options)


def plan_quantize(options, width, dtype=torch.bfloat16, *, is_aligned=True, weight=False, residual=False, **given):
    x_key, weight_key = ((3, 33, width), (40 * width, width, 1), dtype, CPU), ((width,), (1,), dtype, CPU)
    problem = build_quantize_problem(
        options, x_key, weight_key if weight else None, x_key if residual else None, **given
    )
    return plan.build_schedule(problem, ARCH, is_aligned).launches


def plan_rebased(name, width, norm=None, *, weight=False, is_rstd_given=False, **options):
    x_key, weight_key = ((33, width), (width, 1), torch.bfloat16, CPU), ((width,), (1,), torch.float32, CPU)
    options = make_options(norm, name, "rebased", eps=1e-6, **options)
    problem = build_quantize_problem(options, x_key, weight_key if weight else None, is_rstd_given=is_rstd_given)
    return plan.build_schedule(problem, ARCH, is_aligned=True).launches


def plan_gated(activation, name, layout, width, **options):
    key = (33, width), (2 * width, 1), torch.bfloat16, CPU
    problem = build_quantize_problem(make_options(None, name, layout, activation=activation, **options), key, up=key)
    return plan.build_schedule(problem, ARCH, is_aligned=True).launches


def plan_stacked(name, layout, width, *, is_aligned=True, weight=True, **options):
    key = (64, width), (width, 1), torch.bfloat16, CPU
    weight_key = ((width,), (1,), torch.float32, CPU) if weight else None
    problem = build_quantize_problem(make_options(None, name, layout, **options), key, weight_key, stacked=(key, key))
    return plan.build_schedule(problem, ARCH, is_aligned).launches


def plan_gated_gradients(activation, name, *layouts, dtype=torch.bfloat16, is_aligned=True):
    gate_up, grad = (((33, width), (width, 1), dtype, CPU) for width in (512, 256))
    options = GatedGradientOptions(activation, FORMATS["mxfp8"], FORMATS[name], *layouts)
    return gated_gradients_plan.build_launches(build_gated_gradient_problem(options, gate_up, grad), ARCH, is_aligned)


def plan_backward(width):
    x = make_contiguous_meta((33, width), torch.bfloat16)
    weight, rstd = (make_contiguous_meta((size,), torch.float32) for size in (width, 33))
    inputs = NormBackwardInputs(grad=x, x=x, weight=weight, rstd=rstd)
    outputs = NormBackwardOutputs(x_grad=x, weight_grad=weight)
    problem = NormBackwardProblem(CPU, weight_offset=1.0, inputs=inputs, outputs=outputs)
    return backward.build_schedule(problem, ARCH, is_aligned=True).launches


def make_gemm_problem(a, b, *, m, k, n=64):
    return GemmProblem(CPU, a, b, m=m, n=n, k=k, out_dtype=torch.bfloat16, bias_dtype=torch.float32)


def plan_small_m(a, b, **sizes):
    return small_m.build_schedule(make_gemm_problem(a, b, **sizes), ARCH).launches


def list_layer_variants():
    yield "folded norm weight", plan_quantize(make_options(None, "nvfp4", "swizzled"), 256, weight=True)
    for name in ("mxfp8", "nvfp4", "fp8_block128"):
        operand = OperandMeta(FORMATS[name])
        yield f"small M {name}", plan_small_m(operand, operand, m=3, k=2048)
    row_scale = make_options(None, "nvfp4", "swizzled", has_row_scale=True)
    for width in (3, 576, 14_336, 65_536):
        yield f"row scale {width}", plan_quantize(row_scale, width)
    yield "user row scale", plan_quantize(row_scale, 576, is_row_scale_given=True)
    nvfp4, mxfp8 = OperandMeta(FORMATS["nvfp4"]), OperandMeta(FORMATS["mxfp8"])
    yield "small M with row scales", plan_small_m(nvfp4._replace(has_row_scale=True), nvfp4, m=3, k=2048)
    yield "small M with a large weight", plan_small_m(mxfp8, mxfp8, m=3, k=2048, n=8192)
    float16, mxfp4 = OperandMeta(None, dtype=torch.float16), OperandMeta(FORMATS["mxfp4"], "swizzled")
    yield "small M weights only", plan_small_m(float16, mxfp4, m=100, k=100)
    if ARCH == 90:
        yield "rebase rows", plan_rebased("mxfp4", 1024, "mx") + plan_rebased("mxfp8", 32_768, "rms", weight=True)
        yield "rebase wide rows", plan_rebased("mxfp8", 65_536, "rms", weight=True, keep_values=True)
        yield "rebase short rows", plan_rebased("mxfp8", 64) + plan_rebased("mxfp8", 130)
        yield "rebase both", plan_rebased("mxfp8", 1024, columnwise=True)
        columns = plan_rebased("mxfp4", 1024, "rms", weight=True, is_rstd_given=True, rowwise=False, columnwise=True)
        yield "rebase columns", columns
        yield "rebase quantized", [rebase.build_launch(FORMATS["mxfp4"], "compact", (5, 256), CPU, ARCH)]
        rebased = OperandMeta(FORMATS["mxfp8"], "rebased", has_row_scale=True)
        schedule = fixup.build_schedule(make_gemm_problem(rebased, rebased, m=64, k=256), ARCH)
        yield "fix-up", [*schedule.launches, *schedule.precompiled]


def list_mlp_variants():
    yield "gated", plan_gated("silu", "mxfp8", "compact", 1024) + plan_gated("gelu", "nvfp4", "swizzled", 100)
    yield "gated both", plan_gated("gelu_tanh", "mxfp8", "swizzled", 1024, columnwise=True, round_first=True)
    yield "gated gradients", plan_gated_gradients("silu", "mxfp4", "compact", "swizzled")
    yield "stacked", plan_stacked("mxfp8", "swizzled", 1024, weight=False)
    yield "misaligned stacked", plan_stacked("mxfp4", "compact", 100, is_aligned=False)
    if ARCH == 90:
        for activation, name, width in (("silu", "mxfp8", 14_336), ("silu", "mxfp4", 2560), ("gelu", "mxfp8", 28_672)):
            yield f"hot gated rows {width}", plan_gated(activation, name, "rebased", width, round_first=True)
        yield "hot gated both", plan_gated("silu", "mxfp8", "rebased", 1024, columnwise=True, round_first=True)
        for activation, name in (("silu", "mxfp8"), ("silu", "mxfp4"), ("gelu", "mxfp8"), ("gelu_tanh", "mxfp8")):
            launches = plan_gated_gradients(activation, name, "rebased", "rebased")
            yield f"hot gated gradients {activation} {name}", launches
        yield "hot gated dgrad", plan_gated_gradients("silu", "mxfp8", "rebased", None)
        yield "gated gradients float32", plan_gated_gradients("silu", "mxfp8", None, "rebased", dtype=torch.float32)
        yield "misaligned gated gradients", plan_gated_gradients("silu", "mxfp8", "compact", None, is_aligned=False)
        yield "hot stacked rows", plan_stacked("mxfp8", "rebased", 4096)
        yield "hot stacked both", plan_stacked("mxfp8", "rebased", 4096, columnwise=True)


def list_variants():
    yield from list_layer_variants()
    yield from list_mlp_variants()
    for name, format in FORMATS.items():
        layout = "compact" if format.scale == "fp32" else "swizzled"
        yield f"rms {name}", plan_quantize(make_options("rms", name, layout), 1024, weight=True)
    for name in ("mxfp8_e5m2", "nvfp4"):
        problem = DequantizeProblem(CPU, FORMATS[name], "compact", make_contiguous_meta((5, 256), torch.float32))
        yield f"quantize {name}", plan_quantize(make_options(None, name, "swizzled"), 256)
        yield f"fake {name}", plan_quantize(make_options(None, name, keep_values=True), 256, torch.float16)
        yield f"dequantize {name}", [dequantize.build_launch(problem, ARCH)]
    every_option = make_options(
        "mx", "nvfp4", "swizzled", eps=1e-6, weight_offset=1.0, round_first=True, keep_values=True, sm_margin=1
    )
    yield "every option", plan_quantize(every_option, 2880, weight=True, residual=True, tensor_scale_type=torch.float64)
    yield "wide", plan_quantize(make_options(Norm("mx", p=1), "mxfp8"), 65_536, torch.float32, weight=True)
    yield "misaligned", plan_quantize(make_options("rms", Format("int2", rounding="floor")), 100, is_aligned=False)
    yield "both directions", plan_quantize(every_option._replace(columnwise=True), 2880, weight=True, residual=True)
    yield "nvfp4 both directions", plan_quantize(make_options(None, "nvfp4", columnwise=True), 256)
    square_mxfp8, square_block128 = Format.get("mxfp8", square=True), Format.get("fp8_block128", square=True)
    yield "wide te", plan_quantize(make_options("rms", square_mxfp8, "te", columnwise=True), 65_536)
    yield "te", plan_quantize(make_options("rms", "mxfp8", "te", columnwise=True), 4096, weight=True)
    yield "square", plan_quantize(make_options(None, square_block128, columnwise=True), 256)
    for norm in (None, "rms"):
        options = make_options(norm, square_mxfp8, columnwise=True)
        yield f"misaligned square {norm}", plan_quantize(options, 256, is_aligned=False)
    for name, width in (("mxfp8", 1), ("mxfp8", 258), ("mxfp6_e2m3", 2), ("mxfp4", 3)):
        yield f"{name} in {width} columns", plan_quantize(make_options("rms", name), width, weight=True)
    yield "narrow", plan_quantize(make_options("mx", "mxint8", "swizzled", columnwise=True), 128, weight=True)
    yield "narrow FP8", plan_quantize(make_options("mx", "mxfp8", "swizzled", columnwise=True), 128, weight=True)
    yield "transpose", [transpose.build_launch(TensorMeta((33, 256), (1, 33), torch.bfloat16), CPU, ARCH)]
    yield "backward", plan_backward(576) + plan_backward(14_336) + plan_backward(65_536)


def merges_uninitialized_register(kernel):
    """Return whether a conversion packs its result with a register that no conversion wrote. See common/elements.py."""
    if "cvt.rn.satfinite" not in kernel.asm["ptx"]:  # Disassembly takes a third of the compile time.
        return False
    converted = {"RZ"}
    # For sm_120, notes that start with ? or & may follow the operands.
    for name, operands in re.findall(r"\t(?:@\S+ )?(\S+) ([^;?&\n]*)", kernel.asm["sass"]):
        target, *sources = operands.replace(".reuse", "").strip().split(", ")
        if "MERGE_C" in name and sources[-1] not in converted:
            return True
        if "MERGE_C" in name or (name == "MOV" and sources[0] in converted - {"RZ"}):
            converted.add(target)
        elif target != "RZ":
            converted.discard(target)
    return False


def packs_and_decodes(kernel):
    """Return whether a conversion's result is both packed with another and converted back. See common/elements.py."""
    ptx = kernel.asm["ptx"]
    decoded = set(re.findall(r"cvt\.rn\.f16x2\.e\dm\dx2 %r\d+, (%rs\d+)", ptx))
    converted = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.f32 +(%rs\d+)", ptx))
    packed = set(re.findall(r"%rs\d+", "".join(re.findall(r", +\{ *%rs\d+,.*\}", ptx))))
    return bool(converted & decoded & packed)


def get_stack_bytes(kernel):
    """Return the size of each thread's stack frame, which holds spilled registers."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


instructions = {}
for name, launches in list_variants():
    if not re.search(PATTERN, name):
        continue
    kernels = [launch.signature.compile(ARCH) for launch in launches]
    if max(kernel.metadata.shared for kernel in kernels) > SHARED_MEMORY_BYTES:
        sys.exit(f"{name} needs more shared memory than sm_{ARCH} has")
    if ARCH >= 90 and any(map(merges_uninitialized_register, kernels)):
        sys.exit(f"ptxas has merged two equal conversions in {name}")
    if any(map(packs_and_decodes, kernels)):
        sys.exit(f"{name} gives ptxas a conversion that it may merge wrongly")
    if ARCH == 90 and name == "narrow FP8" and (stack_bytes := max(map(get_stack_bytes, kernels))) > 8:
        sys.exit(f"the register cap leaves {name} a stack of {stack_bytes} bytes")
    if name.startswith("hot ") and (stack_bytes := max(map(get_stack_bytes, kernels))):
        sys.exit(f"{name} spills registers to a stack of {stack_bytes} bytes")
    ptx = "".join(kernel.asm["ptx"] for kernel in kernels)
    instructions[name] = sorted(set(re.findall(r"\b(?:cvt|griddepcontrol|ld\.global)[\w.:]+", ptx)))
print(json.dumps(instructions))
