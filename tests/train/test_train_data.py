"""mxnorm train: the data files that it reads."""

import json

import numpy as np
import pytest
from train_support import TEXT, invoke_command, read_losses, train_one_step

pytest.importorskip("transformers")

DOCUMENTS = [f'{number} "squared"\tis\n{number**2}.\u2028Voilà.' for number in range(30)]
TOKENS = np.random.default_rng(0).integers(0, 300, 2000)


def read_tokenized_text(run):
    return np.load(run / "tokens.npy").tobytes().decode()


def write_parquet(path, columns):
    pytest.importorskip("pyarrow.parquet").write_table(pytest.importorskip("pyarrow").table(columns), path, 7)


def test_json_lines_give_their_text_field(tmp_path):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in [*DOCUMENTS, ""]]
    (path := tmp_path / "A.JSONL").write_text("\n\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    train_one_step(path, "--out", tmp_path / "run")
    assert read_tokenized_text(tmp_path / "run") == "\n".join([*DOCUMENTS, ""])


def test_parquet_gives_its_text_field(tmp_path):
    write_parquet(path := tmp_path / "a.parquet", {"id": range(30), "content": DOCUMENTS})
    assert "set --text-field to one of ['id', 'content']" in train_one_step(
        path, "--out", tmp_path / "run", exit_code=1
    )
    train_one_step(path, "--text-field", "content", "--out", tmp_path / "run")
    assert read_tokenized_text(tmp_path / "run") == "\n".join([*DOCUMENTS, ""])


def test_raw_tokens_need_their_dtype_and_match_npy(tmp_path):
    TOKENS.astype("<u2").tofile(raw := tmp_path / "train.bin")
    np.save(tmp_path / "a.npy", TOKENS)
    assert "--token-dtype" in train_one_step(raw, "--out", tmp_path / "raw", exit_code=1)
    train_one_step(raw, "--token-dtype", "uint16", "--out", tmp_path / "raw")
    train_one_step((tmp_path / "a.npy").rename(tmp_path / "A.NPY"), "--out", tmp_path / "npy")
    assert read_losses(tmp_path / "raw") == read_losses(tmp_path / "npy")


def test_a_directory_gives_its_visible_files_in_any_case_and_through_links(tmp_path):
    files = {"data/B.TXT": TEXT, "data/a.txt": "a", "other/c.txt": "c", "data/.ipynb_checkpoints/a.txt": "stale"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    data, run = tmp_path / "data", tmp_path / "data" / "run"
    (data / "linked").symlink_to(tmp_path / "other")
    (data / "loop").symlink_to(data)
    train_one_step(data, "--out", run)
    assert read_tokenized_text(run) == TEXT + "ac"

    # The first run's tokens.npy and log.jsonl are not data, but another .jsonl file may be.
    (data / "d.jsonl").write_text("{}")
    assert "holds .jsonl and .txt files" in train_one_step(data, "--out", tmp_path / "second", exit_code=1)
    (data / "d.jsonl").unlink()
    (data / "e.txt").symlink_to("missing")
    assert "e.txt is a broken link" in train_one_step(data, "--out", tmp_path / "second", exit_code=1)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', [], "line 2 is not JSON Lines"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', [], "line 3 has no field 'text'"),
        ("a.jsonl", b'{"text": null}', [], "must hold a string; got null"),
        ("a.jsonl", b'{"text": "\\ud83d"}', [], "unpaired surrogate"),
        ("a.json", b'[{"text": "a"}]', [], "must be a JSON object"),
        ("a.parquet", b"not a table", [], "cannot be read as Parquet"),
        ("a.jsonl.gz", b"\x1f\x8b", [], "extract it first"),
        ("a.dat", b"a\0" * 999, [], "contains NUL bytes"),
        ("a.bin", b"abc", ["--token-dtype", "uint16"], "has 3 bytes"),
        ("a.txt", b"ab" * 999, ["--token-dtype", "uint16"], "holds text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, options, message):
    (path := tmp_path / name).write_bytes(content)
    output = train_one_step(path, *options, "--out", tmp_path / "run", exit_code=1)
    assert name in output and message in output
    assert list(tmp_path.iterdir()) == [path]


def test_more_shards_than_file_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    (data := tmp_path / "data").mkdir()
    for index in range(2000):
        np.save(data / f"{index}.npy", TOKENS[:17])
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, soft_limit), hard_limit))
    try:
        train_one_step(data, "--glob", "*.npy", "--out", tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    assert len(json.loads((tmp_path / "run/run.json").read_text())["corpus"]["arrays"]) == 2000


def test_compare_ranks_only_runs_on_the_same_data(tmp_path):
    for name, tokens, seed in (("a", TOKENS, 0), ("b", TOKENS, 1), ("c", TOKENS % 2, 0)):
        np.save(tmp_path / f"{name}.npy", tokens)
        train_one_step(tmp_path / f"{name}.npy", "--seed", seed, "--out", tmp_path / "runs" / name)
    output = invoke_command("compare", tmp_path / "runs", "--json", tmp_path / "out.json")
    a, b, _ = (run["validation_loss"] for run in json.loads((tmp_path / "out.json").read_text())["runs"])
    gaps = [word for word in output.split() if word.startswith("+")]
    assert gaps == [f"{a / min(a, b) - 1:+.2%}", f"{b / min(a, b) - 1:+.2%}", "+0.00%"]
    assert "differ in data" in output
