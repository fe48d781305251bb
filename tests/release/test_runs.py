"""The loop makes the runs that it made in the first release."""

import json
import pathlib

import pytest

from tests.release import runs

RECORDED = json.loads(pathlib.Path(runs.__file__).with_suffix(".json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_recorded_run(name, tmp_path):
    assert json.dumps(runs.observe(runs.RUNS[name], tmp_path)) == json.dumps(RECORDED[name])


def test_the_recorded_run_of_two_processes(tmp_path):
    assert json.dumps(runs.observe_two_processes(tmp_path)) == json.dumps(RECORDED["two_processes"])
