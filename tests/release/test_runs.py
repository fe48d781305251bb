"""The loop makes the runs that it made in the first release."""

import json
import pathlib

import pytest

from tests.release import runs


def corrected(row):
    """The release gave an accuracy for NaN logits. It is now NaN, as their loss is."""
    for prefix in "", "train/":
        if str(loss := row.get(f"{prefix}losses/xent")).lower() == "nan":
            row[f"{prefix}metrics/accuracy"] = loss
    return row


TEXT = pathlib.Path(runs.__file__).with_suffix(".json").read_text(encoding="utf-8")
RECORDED = json.loads(TEXT, object_hook=corrected)


def assert_within_rounding(found, recorded, place="run"):
    """The recording's processor rounds in its own way, and so did its constant hyperparameters."""
    assert type(found) is type(recorded), place
    if isinstance(found, dict):
        assert list(found) == list(recorded), place
        for key in found:
            assert_within_rounding(found[key], recorded[key], f"{place}.{key}")
    elif isinstance(found, list):
        for i, pair in enumerate(zip(found, recorded, strict=True)):
            assert_within_rounding(*pair, f"{place}[{i}]")
    elif isinstance(found, float):
        assert found == pytest.approx(recorded, rel=2e-6, abs=2e-7, nan_ok=True), place
    else:
        assert found == recorded, place


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_recorded_run(name, tmp_path):
    found = json.loads(json.dumps(runs.observe(runs.RUNS[name], tmp_path)))
    assert_within_rounding(found, RECORDED[name])


def test_the_recorded_run_of_two_processes(tmp_path):
    assert_within_rounding(runs.observe_two_processes(tmp_path), RECORDED["two_processes"])
