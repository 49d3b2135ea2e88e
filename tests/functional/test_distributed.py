"""FSDP2, and tensor and sequence parallelism, on two CPU processes. The scenarios are in distributed_scenarios.py."""

import distributed_scenarios
import pytest
from torchrun_support import run_scenarios_once


@pytest.fixture(scope="module")
def rank_reports(tmp_path_factory):
    """Each rank's report maps a scenario's name to its traceback, or to None if it passed."""
    return run_scenarios_once(distributed_scenarios.__file__, tmp_path_factory, timeout=600)


@pytest.mark.parametrize("scenario", distributed_scenarios.CHECKS)
def test_two_processes_match_one(rank_reports, scenario):
    for rank, report in enumerate(rank_reports):
        assert report[scenario] is None, f"rank {rank}: {report[scenario]}"
