"""mxnorm census with a text, and mxnorm eval."""

import json
import math
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import census_reference
import numpy as np
import pytest
import torch
from hf_models import make_small_config, make_small_model, transformers
from support import DEVICE, invoke_cli

import mxnorm
from mxnorm.analysis import language_model
from mxnorm.train.corpus import create_byte_tokenizer

TEXT = "".join(f"{number} squared is {number**2}. Voilà.\n" for number in range(20))
WINDOWS = torch.tensor(list(TEXT.encode()[:100])).split(40)
SHORT = ["--tokens", 100, "--length", 40]


def save_model(model, directory):
    model.save_pretrained(directory)
    create_byte_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def model():
    config = make_small_config("llama")
    config.vocab_size = 256
    return make_small_model(config=config).to(DEVICE)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def run_command(tmp_path, text):
    def read_results(name, model, *options):
        directory, out = save_model(model, tmp_path / "model"), tmp_path / "out.json"
        result = invoke_cli(name, directory, "--text", text, *SHORT, "--json", out, *options)
        assert result.exit_code == 0, result.output
        return json.loads(out.read_text())

    return read_results


@torch.no_grad()
def compute_perplexity(model):
    windows = [window[None].to(DEVICE) for window in WINDOWS]
    return math.exp(sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows) / 97)


def test_activations_matmuls_and_norms_match_a_float64_calculation(model, run_command, tmp_path):
    actual = run_command("census", model, "--plot", tmp_path / "plot.png", "--csv", tmp_path / "out.csv")
    modules, inputs = dict(model.named_modules()), {}
    for name, module in modules.items():
        if name.endswith(("proj", "head", "norm")):
            recorded = inputs[name] = []
            module.register_forward_pre_hook(
                lambda _, x, recorded=recorded: recorded.append(x[0][0].double().cpu().numpy())
            )
    compute_perplexity(model)

    assert actual["tokens"] == 100 and len(actual["activations"]["tensors"]) == 15 and len(actual["norms"]) == 10
    for layer in actual["activations"]["tensors"]:
        windows, weight = inputs[layer["name"]], modules[layer["name"]].weight.detach().double().cpu().numpy()
        exact = np.concatenate(windows) @ weight.T
        for row in layer["rows"]:
            scheme = row.pop("scheme")
            expected = census_reference.compute_metrics(windows, scheme, has_row_scale=True)
            assert row == pytest.approx(expected, rel=1e-4, abs=2e-7)
            rounded = [census_reference.fake_quantize(x, scheme, has_row_scale=True)[0] for x in windows]
            rounded_weight = census_reference.fake_quantize(weight, scheme)[0]
            error = np.linalg.norm(np.concatenate(rounded) @ rounded_weight.T - exact) / np.linalg.norm(exact)
            assert layer["output_errors"][scheme] == pytest.approx(error, rel=1e-3)
    for norm in actual["norms"]:
        x, p = np.concatenate(inputs[norm["name"]]), norm["p"]
        estimates = {1: 0.42606, 2: 0.41851}[p] * (np.abs(x).reshape(100, -1, 32).max(2) ** p).mean(1) ** (1 / p)
        expected = np.quantile(estimates / np.sqrt((x**2).mean(1)), [0.05, 0.5, 0.95])
        assert [norm["low"], norm["median"], norm["high"]] == pytest.approx(expected, rel=1e-4)
    assert (tmp_path / "out.csv").read_text().count("\nnorm,") == 10


def test_a_frozen_models_layers_are_listed_as_skipped(model, run_command):
    actual = run_command("census", mxnorm.freeze(mxnorm.convert(model, norm="mx")))
    assert [layer["name"] for layer in actual["activations"]["tensors"]] == ["lm_head"]
    assert {"name": "model.layers.0.mlp.up_proj", "reason": "its weight: already quantised"} in actual["skipped"]


def test_eval_gives_the_perplexities_of_converted_models(model, run_command):
    results = run_command("eval", model, "--format", "mxfp4")["results"]
    assert [(r["norm"], r["format"], r["quantised"]) for r in results] == [
        ("RMSNorm", "as saved", ""),
        ("RMSNorm", "mxfp4", "weights"),
        ("RMSNorm", "mxfp4", "weights and activations"),
    ]
    expected = [compute_perplexity(model)]
    both = compute_perplexity(mxnorm.convert(model, norm="rms", recipe="mxfp4"))
    for name, weight in mxnorm.convert(model, norm="rms", recipe=None).named_parameters():
        if "proj" in name:
            weight.data = mxnorm.fake_quantize(weight.data, "mxfp4")
    assert [r["perplexity"] for r in results] == pytest.approx([*expected, compute_perplexity(model), both], rel=1e-4)
    assert len({round(r["perplexity"], 1) for r in results}) == 3 and 0.5 < results[1]["quantised_share"] < 0.7


def test_eval_measures_a_frozen_model_as_saved(model, run_command, text, tmp_path):
    (result,) = run_command("eval", mxnorm.freeze(mxnorm.convert(model, norm="mx")))["results"]
    assert result["format"] == "as saved" and 0.5 < result["quantised_share"] < 0.7
    assert result["perplexity"] == pytest.approx(compute_perplexity(model), rel=1e-4)
    assert (
        "is frozen, so --format" in invoke_cli("eval", tmp_path / "model", "--text", text, "--format", "mxfp4").output
    )


def test_eval_reads_the_text_field_of_json_lines(model, run_command, tmp_path):
    records = [json.dumps({"body": line}) for line in TEXT.splitlines()]
    (path := tmp_path / "text.jsonl").write_text("\n".join(records))
    (result,) = run_command("eval", model, "--text", path, "--text-field", "body", "--format", "none")["results"]
    assert result["perplexity"] == pytest.approx(compute_perplexity(model), rel=1e-4)


def test_the_norm_changes_only_on_request(model, run_command):
    unchanged = compute_perplexity(model)
    as_saved, swapped = run_command("eval", model, "--norm", "mx", "--p", 1, "--format", "none")["results"]
    options = {"norm": mxnorm.Norm("mx", p=1), "skip": ["*.0.input_layernorm"]}
    expected = compute_perplexity(mxnorm.convert(model, norm=options["norm"], recipe=None))
    assert [as_saved["perplexity"], swapped["perplexity"]] == pytest.approx([unchanged, expected], rel=1e-4)

    mxnorm.convert(model, norm="rms", recipe=None)  # so that the skipped norm is an RMSNorm
    results = run_command("eval", mxnorm.convert(model, recipe="mxfp4", **options), "--format", "mxfp8")["results"]
    assert {result["norm"] for result in results} == {"MXNorm, p=1"}
    expected = [compute_perplexity(model), compute_perplexity(mxnorm.convert(model, recipe="mxfp8", **options))]
    assert [results[0]["perplexity"], results[2]["perplexity"]] == pytest.approx(expected, rel=1e-3)


def test_gpt2s_transposed_layers_count_as_linear(run_command):
    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval().to(DEVICE)
    as_saved, weights, _ = run_command("eval", model, "--format", "mxfp4")["results"]
    assert (
        as_saved["perplexity"] == pytest.approx(compute_perplexity(model), rel=1e-4)
        and weights["loss"] != as_saved["loss"]
    )
    assert len(run_command("census", model)["activations"]["tensors"]) == 5


def test_each_window_starts_as_the_tokenizer_starts_a_text(model, text, tmp_path):
    directory, tokenizer = save_model(model, tmp_path / "model"), create_byte_tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "<0x01>", True
    tokenizer.save_pretrained(directory)
    text.write_bytes(b"\xef\xbb\xbfab\r\ncd")
    _, windows = language_model.load_model_and_windows(
        str(directory), language_model.TextSource(text, 100, 4), torch.device("cpu")
    )
    assert [bytes(window[0]) for window in windows] == [b"\1ab\n", b"\1cd"]


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda _, text: text.unlink(), [], "text.txt cannot be read"),
        (lambda _, text: text.write_text(""), [], "text.txt is empty"),
        (lambda _, text: text.write_text("a"), [], "text.txt is too short"),
        (lambda _, text: text.write_text(TEXT, encoding="utf-16"), [], "text.txt is not UTF-8"),
        (lambda directory, _: shutil.rmtree(directory), [], "model does not exist"),
        (lambda directory, _: [file.unlink() for file in directory.glob("tok*")], [], "tokenizer"),
        (lambda directory, _: (directory / "config.json").unlink(), [], "cannot be loaded as a causal"),
        (lambda directory, _: (directory / "model.safetensors").write_text("version https://git-lfs"), [], "Git LFS"),
        (lambda directory, _: make_small_model().model.save_pretrained(directory), [], "it lacks lm_head.weight"),
        (lambda directory, _: make_small_model().save_pretrained(directory), [], "which the model does not have"),
        (None, ["--length", 10**6], "--length must be at most"),
        (None, ["--format", "int8_column"], "baseline"),
        (None, ["--norm", "layer"], "norm must be"),
        (None, ["--p", 1], "--norm mx"),
    ],
)
def test_eval_names_what_is_wrong(model, text, tmp_path, damage, options, message):
    directory = save_model(model, tmp_path / "model")
    if damage:
        damage(directory, text)
    result = invoke_cli("eval", directory, "--text", text, *options)
    assert result.exit_code != 0 and isinstance(result.exception, SystemExit) and message in result.output


@pytest.mark.skipif(find_spec("lm_eval") is None, reason="needs lm-evaluation-harness")
def test_the_zero_shot_example_scores_a_local_task(model, tmp_path):
    questions = [{"text": f"{n} + 1 =", "choices": [str(n + 1), str(n + 2)], "right": 0} for n in range(4)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {"task": "sums", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task["dataset_kwargs"] = {
        "data_files": {"test": str(tmp_path / "sums.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "right"}
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    directory, tokenizer = save_model(model, tmp_path / "model"), create_byte_tokenizer()
    tokenizer.eos_token = "<0x02>"
    tokenizer.save_pretrained(directory)
    example = Path(__file__).parents[2] / "examples/zero_shot.py"
    options = [directory, "--norm", "rms", "--task", "sums", "--include-path", tmp_path]
    result = subprocess.run([sys.executable, example, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [part.count("|sums") for part in result.stdout.split("In mxfp8")] == [1, 1]
