"""Runs a script of scenarios under torchrun, once for each pytest run."""

import json
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

PROCESS_COUNT = 2


def run_scenarios_once(script, tmp_path_factory, timeout):
    """Run `script` on two CPU processes, and return the JSON report that each rank wrote.

    Every pytest-xdist worker has a separate instance of a fixture. The first to take the lock launches the processes,
    and the others read the same reports. A failed launch is not repeated.
    """
    root = tmp_path_factory.getbasetemp()
    output_directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / Path(script).stem
    success_marker = output_directory / "succeeded"
    with FileLock(output_directory.with_suffix(".lock")):
        if not output_directory.exists():
            output_directory.mkdir()
            options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={PROCESS_COUNT}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, script, output_directory]
            subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=timeout)
            success_marker.touch()
    assert success_marker.exists(), f"torchrun of {script} failed in an earlier test, whose report has its output"
    return [json.loads((output_directory / f"{rank}.json").read_text()) for rank in range(PROCESS_COUNT)]
