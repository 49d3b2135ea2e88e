"""QTensor as a pytree, and its copying and serialisation."""

import copy
import io
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
from support import DEVICE, FORMAT_NAMES, assert_same_bytes, assert_same_values, format_test_id, get_best_layout, randn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map

import mxnorm
from mxnorm import Format, QTensor

FORMATS = [*FORMAT_NAMES, Format("int4", 16, rounding="floor"), Format.get("nvfp4", square=True)]
CASES = [(format, layout) for format in FORMATS for layout in sorted({"compact", get_best_layout(format)})]
each_case = pytest.mark.parametrize(("format", "layout"), CASES, ids=format_test_id)


def make_quantized(format, layout="compact"):
    """Return a 3-D tensor whose last dimension is not a multiple of any block size."""
    with mxnorm.backend("reference"):
        return mxnorm.quantize(randn(2, 3, 200), format, layout=layout)


def assert_independent_copy(actual, expected):
    assert type(actual) is QTensor and actual.device == expected.device
    assert_same_bytes(actual, expected)
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert actual_leaf.data_ptr() != expected_leaf.data_ptr()
        assert actual_leaf.stride() == expected_leaf.stride()
    with mxnorm.backend("reference"):
        assert_same_values(actual.dequantize(), expected.dequantize())


def save_to_buffer(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


@each_case
def test_the_pytree_leaves_are_the_tensors(format, layout):
    q = make_quantized(format, layout)
    names = ["data", "scale", *(["tensor_scale"] if q.format.has_tensor_scale else [])]
    leaves, _ = tree_flatten_with_path(q)
    assert [keystr(path) for path, _ in leaves] == [f".{name}" for name in names]
    assert all(leaf is getattr(q, name) for (_, leaf), name in zip(leaves, names, strict=True))
    assert_independent_copy(tree_map(torch.clone, {"q": q})["q"], q)


def test_tree_map_may_change_the_leading_dimensions():
    q = make_quantized("mxfp8")
    sliced = tree_map(lambda tensor: tensor[1], q)
    assert sliced.shape == (3, 200)
    assert_same_values(sliced.dequantize(), q.dequantize()[1])


@pytest.mark.parametrize(("format", "layout"), [("nvfp4", "swizzled"), ("fp8_block128", "compact")])
def test_compiled_input_and_output_as_the_token_count_changes(format, layout):
    def requantize(q):
        return mxnorm.quantize(q.dequantize() * 2, format, layout=layout)

    torch.compiler.reset()
    compiled = torch.compile(requantize, fullgraph=True, backend="aot_eager")
    for index, token_count in enumerate((5, 130, 33, 128, 300)):
        q = mxnorm.quantize(randn(token_count, 200), format, layout=layout)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            actual = compiled(q)
        assert_same_bytes(actual, requantize(q))


def test_exported_input_and_output_with_a_dynamic_token_count():
    class Requantize(torch.nn.Module):
        def forward(self, q):
            return mxnorm.quantize(q.dequantize(), "nvfp4")

    example, q = (mxnorm.quantize(randn(token_count, 200)) for token_count in (4, 9))
    tokens = {0: torch.export.Dim("tokens")}
    exported = torch.export.export(Requantize(), (example,), dynamic_shapes=([tokens, tokens],))
    assert_same_bytes(exported.module()(q), Requantize()(q))


@each_case
def test_to_keeps_the_bytes_and_the_metadata(format, layout):
    q = make_quantized(format, layout)
    on_cpu, on_meta = q.to("cpu"), q.to("meta")
    assert_same_bytes(on_cpu, q)
    assert_same_bytes(on_cpu.to(DEVICE, non_blocking=True), q)
    assert on_cpu.device.type == "cpu"
    assert (on_meta.format, on_meta.shape, on_meta.layout) == (q.format, q.shape, q.layout)
    for actual, expected in zip(tree_leaves(on_meta), tree_leaves(q), strict=True):
        assert actual.is_meta
        assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())


def test_to_refuses_a_dtype():
    with pytest.raises(TypeError, match=r"device must be a device; got torch\.float32.*dequantize"):
        make_quantized("mxfp8").to(torch.float32)


@each_case
def test_deepcopy(format, layout):
    q = make_quantized(format, layout)
    assert_independent_copy(copy.deepcopy(q), q)


@each_case
def test_save_and_load_with_weights_only(format, layout):
    q = make_quantized(format, layout)
    assert_independent_copy(torch.load(save_to_buffer(q), weights_only=True), q)


def test_load_in_a_new_process(tmp_path):
    tensors = [make_quantized(format, layout).to("cpu") for format, layout in CASES]
    torch.save(tensors, tmp_path / "input.pt")
    program = (
        "import sys, torch\n"
        "from mxnorm import QTensor\n"
        "tensors = torch.load(sys.argv[1], weights_only=True)\n"
        "torch.save([(q, q.dequantize()) for q in tensors], sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "input.pt", tmp_path / "output.pt"], check=True)
    for (actual, values), expected in zip(torch.load(tmp_path / "output.pt", weights_only=True), tensors, strict=True):
        assert_same_bytes(actual, expected)
        assert_same_values(values, expected.dequantize())


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("data", torch.zeros(2, 3, 8, dtype=torch.uint8), "data must have shape"),
        ("scale", torch.zeros(2, 3, 1, dtype=torch.uint8), "scale must have shape"),
        ("scale", torch.zeros(2, 3, 13), "scale must have dtype"),
        ("shape", (2, 4, 200), "data must have shape"),
        ("layout", "rebased", "layout must be one of"),
        ("tensor_scale", None, "tensor_scale must be given"),
        ("tensor_scale", torch.tensor(-1.0), "tensor_scale must be at least"),
    ],
)
def test_a_file_with_inconsistent_fields_is_refused(attribute, value, message):
    q = make_quantized("nvfp4").to("cpu")
    setattr(q, attribute, value)
    buffer = save_to_buffer(q)
    with pytest.raises((TypeError, ValueError), match=message):
        torch.load(buffer, weights_only=True)


def test_a_file_with_a_corrupted_format_is_refused():
    corrupted = io.BytesIO()
    with zipfile.ZipFile(save_to_buffer(make_quantized("nvfp4"))) as source, zipfile.ZipFile(corrupted, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"e2m1 16", b"e9m9 16"))
    corrupted.seek(0)
    with pytest.raises(ValueError, match=r"element must be one of .* 'e9m9'"):
        torch.load(corrupted, weights_only=True)


def test_a_pickle_names_only_the_public_module():
    stored = pickle.dumps(make_quantized("mxfp8"), protocol=2)
    assert b"cmxnorm\nrebuild_qtensor\n" in stored
    assert b"mxnorm." not in stored
