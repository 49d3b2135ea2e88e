"""The examples and commands in the README and the docs run, as do release 0.5.1's examples, and links resolve."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from doc_pages import PAGES, ROOT, read_code_blocks, run_code_blocks
from support import invoke_cli
from vllm_mocks import install_vllm_mocks

from mxnorm.cli import app

RELEASED_EXAMPLES = json.loads((ROOT / "tests" / "data" / "examples_v0.5.1.json").read_text(encoding="utf-8"))
MODEL = "HuggingFaceTB/SmolLM2-135M"

# Appended to a documented command, to reduce its work.
SMALL_OPTIONS = {
    "train": ["--preset", "tiny", "--steps", "1", "--batch", "2", "--length", "32", "--device", "cpu", "--overwrite"],
    "estimator": ["--rows", "64"],
}
# Prepended to a command in running text that starts with an option.
REQUIRED_ARGUMENTS = {
    "census": [MODEL],
    "compare": ["runs"],
    "eval": [MODEL, "--text", "sample.txt"],
    "train": ["corpus", "--out", "run"],
}


def read_examples(page):
    return read_code_blocks(page, "python")


def read_shell_commands(page):
    """Return the arguments of each `mxnorm` command in the page's shell blocks."""
    lines = re.findall(r"^(?:torchrun .* -m )?mxnorm (.*)", "".join(read_code_blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def read_inline_commands(page):
    return sorted(set(re.findall(r"`mxnorm ([^`]*)`", page.read_text(encoding="utf-8"))))


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def get_page_name(page):
    return page.name


@pytest.mark.parametrize("page", list(filter(read_examples, PAGES)), ids=get_page_name)
def test_examples_run(page, monkeypatch):
    install_vllm_mocks(monkeypatch)
    assert "x" in run_code_blocks(read_examples(page), page)


@pytest.mark.parametrize("page_name", RELEASED_EXAMPLES)
def test_examples_of_release_0_5_1_run(page_name, monkeypatch):
    if RELEASED_EXAMPLES[page_name] in map(read_examples, PAGES):
        pytest.skip("identical to the current page's examples, which test_examples_run runs")
    install_vllm_mocks(monkeypatch)
    assert "x" in run_code_blocks(RELEASED_EXAMPLES[page_name], f"{page_name} of 0.5.1")


@pytest.fixture
def user_files(tmp_path, monkeypatch):
    """Small versions of the files that the commands name. A directory with the model's name replaces the hub."""
    from hf_models import make_small_config, make_small_model

    from mxnorm.train.corpus import create_byte_tokenizer

    monkeypatch.chdir(tmp_path)
    config = make_small_config("llama")
    config.vocab_size = 256
    model = make_small_model(config=config)
    for part in (model, create_byte_tokenizer()):
        part.save_pretrained(MODEL)
    torch.save(model.state_dict(), "checkpoint.pt")
    np.save("tokens.npy", np.arange(1000) % 200)
    Path("corpus").mkdir()
    for name in ("sample.txt", "test.txt", "code.txt", "corpus/a.txt"):
        Path(name).write_text("A sentence of sample text. " * 10, encoding="utf-8")


@pytest.fixture
def skip_benchmarks(monkeypatch):
    """`mxnorm bench` validates its arguments and builds its cases, but times none: they are sized for a GPU."""
    from mxnorm.bench.report import Report

    monkeypatch.setattr("mxnorm.bench.runner.run_cases", lambda *_, **__: Report("no device", {}, 1.0))


@pytest.mark.parametrize("page", list(filter(read_shell_commands, PAGES)), ids=get_page_name)
def test_commands_run(page, user_files, skip_benchmarks):
    """A training run is reduced to one step of the smallest model, in one process."""
    for name, *arguments in read_shell_commands(page):
        result = invoke_cli(name, *arguments, *SMALL_OPTIONS.get(name, ()))
        assert result.exit_code == 0, (name, arguments, result.output)


def assert_valid_command(line):
    """Check the names of the command and its options. If `line` gives an option a value, run it too.

    Running text may omit required arguments, or write "..." for them. The files that it names need not exist, so exit
    code 1, an error in the input files, is accepted. Exit code 2 is a usage error.
    """
    name, *tokens = (token for token in shlex.split(line) if token != "...")
    if name.startswith("-"):
        assert invoke_cli(name, *tokens).exit_code == 0, line
        return
    commands = typer.main.get_command(app).commands
    assert name in commands, line
    parameters = commands[name].params
    options = {flag: option for option in parameters for flag in option.opts + option.secondary_opts}
    assert {token for token in tokens if token.startswith("--")} <= {*options, "--help"}, line
    if tokens and tokens[-1].startswith("--") and not getattr(options.get(tokens[-1]), "is_flag", False):
        tokens.pop()  # an option that is mentioned without a value
    if all(token.startswith("--") for token in tokens):
        return
    if tokens[0].startswith("--"):
        tokens = [*REQUIRED_ARGUMENTS.get(name, ()), *tokens]
    result = invoke_cli(name, *tokens, *SMALL_OPTIONS.get(name, ()))
    assert result.exit_code != 2 and isinstance(result.exception, SystemExit | None), (line, result.output)


@pytest.mark.parametrize("page", list(filter(read_inline_commands, PAGES)), ids=get_page_name)
def test_inline_commands_are_valid(page, user_files, skip_benchmarks):
    for line in read_inline_commands(page):
        assert_valid_command(line)


def test_invalid_inline_commands_are_rejected(user_files, skip_benchmarks):
    for line in (
        "bench --op nonsense",
        "bench --op layer --shape 64x64",
        "bench --nonsense",
        "census --format nonsense",
        "estimator --block 7",
        "eval ... --norm nonsense",
        "train --format nonsense",
        "nonsense",
    ):
        with pytest.raises(AssertionError, match=re.escape(line)):
            assert_valid_command(line)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"
