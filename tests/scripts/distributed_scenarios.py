"""Run by torchrun for test_distributed.py: each check compares two CPU processes with one."""

import copy
import json
import sys
import traceback

import pytest
import torch
import torch._functorch.config
import torch.distributed as dist
from layer_model import Block, compute_gradients, compute_relative_error
from support import OpRecorder
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import mxnorm
from mxnorm import Recipe
from mxnorm.nn.parallel import NormLinearParallel


class Model(torch.nn.Module):
    """An attention block's layers, then an MLP's. Every shard is a whole number of blocks."""

    def __init__(self, norm, recipe):
        super().__init__()
        self.block = Block(norm, recipe, "cpu")
        self.block.k, self.block.v = (mxnorm.nn.Linear(128, 64, recipe=recipe) for _ in range(2))
        self.out = mxnorm.nn.Linear(64, 128, recipe=recipe)
        self.fused = mxnorm.nn.NormLinear(128, (64, 64), True, norm=norm, recipe=recipe)
        self.fused.norm_weight.data += torch.randn(128) / 2
        self.down = mxnorm.nn.Linear(64, 128, recipe=recipe)

    def forward(self, x):
        # The two halves are independent, so that the last bits of one cannot change a rounding in the other.
        q, k, v = self.block(x)
        gate, up = self.fused(x)
        return self.out(q * k + v), self.down(gate * up)


def build_scenario(norm, recipe):
    torch.manual_seed(0)
    model, x, grads = Model(norm, recipe), torch.randn(2, 64, 128), [torch.randn(2, 64, 128) for _ in range(2)]
    return copy.deepcopy(model), x, grads, compute_gradients(model, x, grads)


def assert_same_results(actual, expected, get_shard=lambda t: t, grad_scale=1):
    (outputs, x_grad, grads), (expected_outputs, expected_x_grad, expected_grads) = actual, expected
    for local, full in zip((*outputs, x_grad), (*expected_outputs, expected_x_grad), strict=True):
        assert compute_relative_error(local, get_shard(full).double()) < 1e-5
    assert grads.keys() == expected_grads.keys()
    for name, grad in grads.items():
        assert compute_relative_error(grad_scale * grad.full_tensor(), expected_grads[name].double()) < 1e-5, name


def check_fsdp(norm, recipe):
    model, x, grads, expected = build_scenario(norm, recipe)
    # The norm is a separate FSDP unit, whose parameter is freed before the layers run.
    for module in (model.block.norm, model.block.q, model.fused, model):
        fully_shard(module, mesh=MESH)
    actual = compute_gradients(model, x[RANK], [grad[RANK] for grad in grads])
    assert_same_results(actual, expected, lambda t: t[RANK], grad_scale=2)  # FSDP takes the mean


def check_fsdp_with_fusion():
    """Each block is one FSDP unit, so that its layers have no hooks and stay fused."""
    torch.manual_seed(0)
    groups = {"1.norm": ["q", "k", "v"]}
    blocks = mxnorm.nn.GatedMLP(128, 128, norm="mx"), Block("mx", device="cpu")
    model = mxnorm.convert(
        torch.nn.Sequential(*blocks), norm="mx", groups=groups | {"0.norm": ["gate_proj", "up_proj"]}, fuse=True
    )
    x = torch.randn(2, 32, 128)
    results = [compute_gradients(copy.deepcopy(model), rows) for rows in x]
    for module in (*blocks, model):
        fully_shard(module, mesh=MESH)
    with OpRecorder() as recorder:
        outputs, x_grad, grads = compute_gradients(model, x[RANK])
    assert recorder.count("gemm") == 9
    expected_outputs, expected_x_grad, _ = results[RANK]
    torch.testing.assert_close((outputs, x_grad), (expected_outputs, expected_x_grad))
    for name, grad in grads.items():
        torch.testing.assert_close(2 * grad.full_tensor(), sum(each[name] for _, _, each in results))


def check_tensor_parallel(norm, recipe, compiled=False):
    model, x, grads, expected = build_scenario(norm, recipe)
    plan = {f"block.{name}": ColwiseParallel() for name in "qkv"}
    plan |= {"out": RowwiseParallel(), "fused": NormLinearParallel(), "down": RowwiseParallel()}
    parallelize_module(model, MESH, plan)
    outputs, x_grad, parameter_grads = compute_gradients(
        model, x, grads, torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else None
    )
    parameter_grads["block.norm.weight"] = DTensor.from_local(parameter_grads["block.norm.weight"], MESH)
    assert_same_results((outputs, x_grad, parameter_grads), expected)


def check_sequence_parallel(norm, recipe, compiled=False):
    model, x, grads, expected = build_scenario(norm, recipe)
    tokens = Shard(1)
    plan = {f"block.{name}": ColwiseParallel(input_layouts=tokens) for name in "qkv"}
    plan |= {name: RowwiseParallel(output_layouts=tokens) for name in ("out", "down")}
    plan |= {"block.norm": SequenceParallel(), "fused": NormLinearParallel(input_layouts=tokens)}
    if norm == "mx":
        # After the all-gather each layer quantises the norm's output itself, and does not fold the norm weight.
        single = copy.deepcopy(model)
        single.block.norm.recipe = None
        expected = compute_gradients(single, x, grads)
    parallelize_module(model, MESH, plan)

    def get_shard(tensor):
        return tensor.chunk(2, 1)[RANK]

    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else None
    assert_same_results(
        compute_gradients(model, get_shard(x), [get_shard(grad) for grad in grads], call), expected, get_shard
    )


def check_row_scales(mesh_shape, x_placements, weight_placements):
    """Each row's NVFP4 scale covers all of its features, and no other token, however the input is sharded."""
    torch.manual_seed(0)
    mesh, layer = init_device_mesh("cpu", mesh_shape), mxnorm.nn.Linear(64, 32, bias=False, recipe="nvfp4")
    x = torch.randn(5, 64) * torch.logspace(-2, 2, 5)[:, None]
    with torch.no_grad():
        expected = torch.stack([layer(row) for row in x])
        layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight, mesh, weight_placements))
        actual = layer(distribute_tensor(x, mesh, x_placements)).full_tensor()
    assert compute_relative_error(actual, expected.double(), dim=1) < 1e-5


def check_norm_functions():
    torch.manual_seed(0)
    x, weight, grad = torch.randn(5, 64).requires_grad_(), torch.randn(64).requires_grad_(), torch.randn(5, 64)
    y = mxnorm.mx_norm(x, weight)
    expected = (y, *torch.autograd.grad(y, (x, weight), grad))
    for placement in (Shard(0), Shard(1), Replicate()):  # five rows do not divide evenly
        leaves = [
            distribute_tensor(t.detach(), MESH, [p]).requires_grad_() for t, p in ((x, placement), (weight, Shard(0)))
        ]
        y = mxnorm.mx_norm(*leaves)
        actual = (y, *torch.autograd.grad(y, leaves, distribute_tensor(grad, MESH, y.placements)))
        torch.testing.assert_close([t.full_tensor() for t in actual], list(expected))


def check_errors():
    layer = parallelize_module(mxnorm.nn.Linear(64, 64), MESH, ColwiseParallel())
    x = distribute_tensor(torch.ones(2, 64), MESH)
    for call, message in [
        (lambda: mxnorm.freeze(layer), "model is sharded"),
        (lambda: mxnorm.nn.Linear(64, 64)(x), "x is a DTensor, so weight must be one too"),
        (lambda: mxnorm.freeze(mxnorm.nn.Linear(64, 64))(x), "this frozen layer's weight is not sharded"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


CHECKS = {
    "fsdp rms": lambda: check_fsdp("rms", "mxfp8"),
    "fsdp mx": lambda: check_fsdp("mx", "mxfp4"),
    "fsdp fused": check_fsdp_with_fusion,
    "tensor rms": lambda: check_tensor_parallel("rms", "mxfp8"),
    "tensor mx": lambda: check_tensor_parallel("mx", "mxfp8"),
    "tensor nvfp4": lambda: check_tensor_parallel("mx", Recipe("nvfp4", "nvfp4", "nvfp4")),
    "tensor compiled": lambda: check_tensor_parallel("mx", "mxfp8", compiled=True),
    "sequence rms": lambda: check_sequence_parallel("rms", "mxfp8"),
    "sequence mx": lambda: check_sequence_parallel("mx", "mxfp8"),
    "sequence compiled": lambda: check_sequence_parallel("rms", "mxfp8", compiled=True),
    "row scales, sharded features": lambda: check_row_scales((2,), [Shard(1)], [Shard(1)]),
    "row scales, sharded tokens": lambda: check_row_scales((2, 1), [Shard(0), Shard(1)], [Replicate(), Shard(1)]),
    "norm functions": check_norm_functions,
    "errors": check_errors,
}


def run_check(check):
    """Return the traceback if `check` fails, or else None."""
    try:
        check()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH, RANK = init_device_mesh("cpu", (2,)), dist.get_rank()
    torch._functorch.config.enable_autograd_cache = False
    with open(f"{sys.argv[1]}/{RANK}.json", "w") as file:
        json.dump({name: run_check(check) for name, check in CHECKS.items()}, file)
    dist.destroy_process_group()
