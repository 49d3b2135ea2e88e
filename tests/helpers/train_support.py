"""Helpers for the tests of mxnorm train. They use only the command line and the run's files."""

import json
import multiprocessing
import shutil
from pathlib import Path

from support import invoke_cli

TEXT = "".join(f"{number} squared is {number**2}. Voilà.\n" for number in range(400))
SMALLEST = ["--steps", 1, "--batch", 2, "--length", 16, "--device", "cpu"]


def invoke_command(*arguments, exit_code=0):
    result = invoke_cli(*arguments)
    assert result.exit_code == exit_code and not isinstance(result.exception, Exception), result.output
    return result.output


def train_one_step(*arguments, exit_code=0):
    options = [*SMALLEST, "--layers", 1, "--format", "bf16", "--norm", "rms"]
    return invoke_command("train", *options, *arguments, exit_code=exit_code)


def run_processes(program, *argument_lists):
    """Run `program` once for each list of arguments, concurrently, and return the exit codes.

    The processes fork from a server that has imported the trainer, which saves seconds for each. They cannot use CUDA.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mxnorm.cli", "mxnorm.train.loop"])
    sources = [f"import sys; sys.argv[1:] = {list(map(str, arguments))}\n{program}" for arguments in argument_lists]
    processes = [context.Process(target=exec, args=(source, {})) for source in sources]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=300)
        process.kill()
    return [process.exitcode for process in processes]


def read_losses(run):
    return [json.loads(line)["loss"] for line in (run / "log.jsonl").read_text().splitlines()]


def read_files(directory):
    """The lock file is excluded: it holds no data."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".mxnorm-lock"}


def copy_stored_run(version, target):
    """mxnorm 0.2.0 wrote version 1 and 0.5.1 version 2 (on PyTorch 2.11), at step 2 of 6. Never regenerate them."""
    return Path(shutil.copytree(Path(__file__).parents[1] / "data" / f"run_v{version}", target))
