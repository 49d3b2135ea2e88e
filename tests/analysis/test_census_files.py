"""mxnorm census: the files that it reads and writes."""

import argparse
import csv
import io
import json
import os
import pickle
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, invoke_cli

import mxnorm

save_file = pytest.importorskip("safetensors.torch").save_file

X = torch.randn(37, 100, generator=torch.Generator().manual_seed(0))


def run_census(tmp_path, *arguments):
    result = invoke_cli("census", *arguments, "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    actual = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    return actual, {tensor["name"]: tensor["rows"] for tensor in actual["weights"]["tensors"]}, result.output


def compute_rows(tensor):
    rows = [asdict(row) for row in mxnorm.census(tensor.to(DEVICE))]
    return [row | {"snr_db": None} if row["snr_db"] == np.inf else row for row in rows]


def get_error_message(*arguments):
    result = invoke_cli("census", *arguments)
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit), result.output
    (line,) = result.output.strip().splitlines()
    return line


def test_with_no_argument_it_measures_a_sample_on_the_best_device(tmp_path):
    actual, rows, output = run_census(tmp_path, "--plot", tmp_path / "plot.png")
    assert actual["device"] == DEVICE and len(rows["sample"]) == 11 and "int8_column" in output
    assert actual["weights"]["tensors"][0]["peak_over_rms"] > 100 and (tmp_path / "plot.png").stat().st_size


@pytest.mark.parametrize("save", [save_file, torch.save], ids=["safetensors", "pt"])
def test_every_kind_of_tensor_is_measured_or_listed(tmp_path, save):
    measured = {str(dtype): X.to(dtype, copy=True) for dtype in (torch.bfloat16, torch.float16, torch.float64)}
    measured |= {"vector": X[0].clone(), "scalar": torch.tensor(0.3), "kernel": torch.randn(5, 4, 3, 3)}
    measured |= {"experts": torch.randn(2, 3, 65), "zeros": torch.zeros(2, 2), "nonfinite": X.where(X < 2, np.inf)}
    skipped = {
        "integers": torch.arange(4),
        "empty": torch.ones(0, 4),
        "already quantised": X.to(torch.float8_e4m3fn),
        "already quantised (float4": torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "not real": torch.ones(2, dtype=torch.bool),
        "no finite value (3": torch.full((3,), np.nan),
    }
    save(measured | skipped, path := tmp_path / ("a.safetensors" if save is save_file else "a.pt"))
    actual, rows, output = run_census(tmp_path, path, "--plot", tmp_path / "plot.png")
    assert rows == {name: compute_rows(tensor) for name, tensor in measured.items()}
    assert [item["reason"].startswith(item["name"]) for item in actual["skipped"]] == [True] * len(skipped)
    assert actual["weights"]["summary"][0]["non_finite"] == (X >= 2).sum()
    assert "With non-finite values: 1" in output and "Skipped: 6" in output


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8"])
def test_numpy_files(tmp_path, dtype, order):
    array = np.asarray(X.numpy(), dtype, order=order)
    expected = compute_rows(torch.from_numpy(array.astype(dtype[1:], order="C")))
    np.save(tmp_path / "x.npy", array)
    np.savez_compressed(tmp_path / "x.npz", x=array, words=np.array(["a"]), step=np.int64(3))
    assert run_census(tmp_path, tmp_path / "x.npy")[1] == {"x": expected}
    actual, rows, _ = run_census(tmp_path, tmp_path / "x.npz")
    assert rows == {"x": expected} and [item["name"] for item in actual["skipped"]] == ["words", "step"]


def can_read_legacy_format():
    torch.save(X, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), X)
    except pickle.UnpicklingError:
        return False


@pytest.mark.parametrize("archive", [True, False])
def test_a_training_checkpoint(tmp_path, archive):
    model = torch.nn.Linear(40, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(X[:, :40]).sum().backward()
    optimizer.step()
    stored = {"model": model.state_dict(), "optimiser": optimizer.state_dict(), "args": argparse.Namespace(lr=0.1)}
    stored["loop"] = [X.T, stored]
    torch.save(stored, tmp_path / "LAST.CKPT", _use_new_zipfile_serialization=archive)
    if not archive and not can_read_legacy_format():
        assert "not a zip archive, as torch.save writes" in get_error_message(tmp_path / "LAST.CKPT")
        return
    rows = run_census(tmp_path, tmp_path / "LAST.CKPT")[1]
    assert rows["model.weight"] == compute_rows(model.weight) and rows["loop.0"] == compute_rows(X.T.contiguous())
    assert "optimiser.state.0.exp_avg" in rows
    assert list(run_census(tmp_path, tmp_path / "LAST.CKPT", "--only", "model.*")[1]) == ["model.bias", "model.weight"]
    assert "--only matches no tensor" in get_error_message(tmp_path / "LAST.CKPT", "--only", "weight")


def test_shards_are_listed_by_their_index(tmp_path):
    (directory := tmp_path / "model").mkdir()
    shards = {"layers.10": "model-1.safetensors", "layers.2": "model-2.safetensors"}
    for name, file in (*shards.items(), ("copy", "consolidated.safetensors")):
        save_file({name: X}, directory / file)
    (index := directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert list(run_census(tmp_path, directory)[1]) == list(run_census(tmp_path, index)[1]) == ["layers.2", "layers.10"]
    (directory / "model-2.safetensors").unlink()
    assert "model-2.safetensors does not exist" in get_error_message(directory)
    index.write_text("[]")
    assert "is not an index" in get_error_message(directory)


def test_files_that_repeat_a_name_are_told_apart(tmp_path):
    (directory := tmp_path / "model").mkdir()
    assert "holds no tensor file" in get_error_message(directory)
    for name in "ab":
        torch.save({"w": X}, directory / f"{name}.pt")
    (directory / "._a.pt").write_bytes(b"\0\5\26\7")
    assert list(run_census(tmp_path, directory)[1]) == ["a.pt: w", "b.pt: w"]


def test_a_name_is_fetched_from_the_hub(tmp_path, monkeypatch):
    def download_snapshot(name, **_):
        if name != "someone/model":
            raise ValueError("404\nnot found")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    save_file({"w": X}, tmp_path / "model.safetensors")
    assert list(run_census(tmp_path, "someone/model")[1]) == ["w"]
    assert "someone/else is not a path, and the hub did not give it: 404 not found" in get_error_message("someone/else")
    assert get_error_message("weights.npy").endswith("weights.npy does not exist")


WRITERS = {
    ".safetensors": lambda path: save_file({"x": X}, path),
    ".npy": lambda path: np.save(path, X.numpy()),
    ".npz": lambda path: np.savez(path, x=X.numpy()),
    ".pt": lambda path: torch.save({"x": X}, path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_gets_one_line(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"x{suffix}")
    whole = path.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
    cases = [(whole[:size], "truncated") for size in (3, 60, len(whole) // 2, -40)]
    for content, cause in (*cases, (b"<html>" * 50, "not a"), (b"", "empty"), (pointer, "Git LFS")):
        path.write_bytes(content)
        assert str(path) in (line := get_error_message(path)) and cause in line


def test_a_pickle_runs_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": X, "other": CreatesDirectory()}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(CreatesDirectory(), protocol=2))
    np.save(tmp_path / "c.npy", np.array([CreatesDirectory()]))
    np.savez(tmp_path / "d.npz", x=np.array([CreatesDirectory()]))
    (tmp_path / "e.pt").write_bytes(pickle.dumps(CreatesDirectory(), protocol=4))
    torch.save(CreatesDirectory(), tmp_path / "f.pt", pickle_protocol=5)
    for name in ("a.pt", "b.pt", "c.npy", "d.npz", "e.pt", "f.pt"):
        assert "run code" in get_error_message(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_no_result_overwrites_an_input(tmp_path):
    np.save(path := tmp_path / "x.npy", X.numpy())
    assert "would be overwritten" in get_error_message(path, "--csv", path)
    assert np.array_equal(np.load(path), X.numpy())


def test_names_stay_text(tmp_path):
    names = ["[red]a[/red]", "=SUM(A1)", "$\\broken{$", "a\x1b[2Jb\n", ":smile:", '权重,"x"']
    save_file({name: X * i for i, name in enumerate(names, 1)}, path := tmp_path / "a.safetensors")
    _, rows, output = run_census(tmp_path, path, "--csv", tmp_path / "out.csv", "--plot", tmp_path / "plot.svg")
    assert set(rows) == set(names)
    names[3] = "a\\x1b[2Jb\\n"
    assert all(name in output for name in names) and "\x1b" not in output
    assert "$\\broken{$" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert {line["name"] for line in lines} == {"'=SUM(A1)", *names} - {"=SUM(A1)"}
    assert len(lines) == 66 and float(lines[0]["max_error"]) > 0


def test_the_worst_matrix_comes_first_and_the_summary_weighs_by_size(tmp_path):
    tensors = {
        "plain": X,
        "outliers": (X * 10).where(X > 2, X)[:20].clone(),
        "norm_weight": torch.tensor([1e3, 1, 1, 1.1]),
    }
    save_file(tensors, path := tmp_path / "a.safetensors")
    actual, rows, output = run_census(tmp_path, path, "--format", "mxint8")
    assert output.index("outliers") < output.index("plain") < output.index("norm_weight")
    sizes, (summary,) = [tensors[name].numel() for name in rows], actual["weights"]["summary"]
    assert summary["flushed"] == pytest.approx(np.average([row["flushed"] for (row,) in rows.values()], weights=sizes))
    assert summary["max_error"] == max(row["max_error"] for (row,) in rows.values())


@pytest.mark.skipif(not Path("/proc/self/status").exists() or DEVICE != "cpu", reason="reads Linux's count of memory")
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz"])
def test_memory_follows_the_largest_tensor(tmp_path, suffix):
    program = (
        "import re, sys; from mxnorm.cli import app\n"
        "for path in sys.argv[1:]:\n"
        "    app(['census', path, '--format', 'fp8_tensor', '--top', '0'], standalone_mode=False)\n"
        "    print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1], file=sys.stderr)"
    )
    paths = [tmp_path / f"{count}{suffix}" for count in (1, 64)]
    for path in paths:
        tensors = {str(i): torch.ones(1024, 1024, dtype=torch.float64) for i in range(int(path.stem))}
        {".safetensors": save_file, ".pt": torch.save}.get(suffix, lambda t, p: np.savez(p, **t))(tensors, path)
    result = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True, check=True)
    paths[1].unlink()
    small_file_peak, large_file_peak = map(int, result.stderr.split())
    assert (large_file_peak - small_file_peak) << 10 < 256 << 20  # half of the file


def test_the_scales_of_a_quantized_checkpoint_are_skipped(tmp_path):
    codes = torch.ones(4, 16, dtype=torch.uint8)
    scales = ["a.weight_global_scale", "a.input_global_scale", "b.weight_scale_2", "b.input_scale", "b.k_scale"]
    scales += ["c.weight_scale_inv", "d.scales", "e.scale"]
    weights = ["norm.scale", "layer_scale", "f.weight", "f.scale"]
    tensors = {name: X.clone() for name in scales + weights}
    tensors |= {name: codes.clone() for name in ("a.weight_packed", "d.qweight", "e.weight")}
    save_file(tensors, path := tmp_path / "model.safetensors")
    actual, rows, _ = run_census(tmp_path, path, "--format", "mxfp8")
    assert set(rows) == set(weights)
    assert {item["name"] for item in actual["skipped"] if "scale" in item["reason"]} == set(scales)
