"""Transformers' tensor parallelism on two CPU processes. The scenarios are in tensor_parallel_scenarios.py."""

import pytest
import tensor_parallel_scenarios
from layer_model import BOUND
from torchrun_support import run_scenarios_once


@pytest.fixture(scope="module")
def rank_reports(tmp_path_factory):
    """Each rank's report maps a scenario's name to its relative errors, or to a traceback."""
    return run_scenarios_once(tensor_parallel_scenarios.__file__, tmp_path_factory, timeout=280)


@pytest.mark.parametrize("scenario", tensor_parallel_scenarios.SCENARIOS)
def test_two_processes_match_one(rank_reports, scenario):
    for errors in (report[scenario] for report in rank_reports):
        assert isinstance(errors, list), errors
        assert all(error < BOUND for error in errors), errors
