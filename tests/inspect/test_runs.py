import math

import pytest

from kauldron_lite._errors import UserError
from kauldron_lite.comparison import _reading
from kauldron_lite.inspect import read_metrics
from kauldron_lite.writers import JsonlWriter


def log(workdir, collection, rows):
    writer = JsonlWriter(workdir=workdir, collection=collection)
    for step, scalars in rows.items():
        writer.write_scalars(step, scalars)
    writer.close()
    return workdir / collection / "metrics.jsonl"


@pytest.fixture
def run(tmp_path):
    log(tmp_path / "run", "train", {1: {"losses/total": 2.0}, 10: {"losses/total": math.inf}})
    log(tmp_path / "run", "eval", {0: {"metrics/hits": 2**60 + 1}, 10: {"metrics/hits": 3}})
    return tmp_path / "run"


def test_collections_are_joined_by_step(run):
    assert read_metrics(str(run)) == [
        {"step": 0, "eval/metrics/hits": 2**60 + 1},
        {"step": 1, "train/losses/total": 2.0},
        {"step": 10, "train/losses/total": math.inf, "eval/metrics/hits": 3},
    ]


def test_pandas_takes_it(run):
    table = pytest.importorskip("pandas").DataFrame(read_metrics(run)).set_index("step")
    assert table["train/losses/total"].dropna().to_dict() == {1: 2.0, 10: math.inf}


def test_a_run_in_progress(run, tmp_path):
    whole = read_metrics(run)
    with (run / "train/metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 20, "losses/to')
    assert read_metrics(run) == whole
    (tmp_path / "new").mkdir()
    (tmp_path / "new/status.json").touch()
    assert read_metrics(tmp_path / "new") == []


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"step": 20, "a"\n', "is damaged"),
        (b'{"step": 10, "a": 1}\n', "repeats step 10"),
        (b'{"step": 20, "a": "1,5"}\n', "has '1,5' for 'a'"),
        (b'{"step": 20, "a": null}\n', "has None for 'a'"),
    ],
)
def test_a_damaged_line_is_named(run, line, complaint):
    with (run / "train/metrics.jsonl").open("ab") as file:
        file.write(line)
    with pytest.raises(UserError, match=rf"Line 3 of .*train.metrics.jsonl {complaint}"):
        read_metrics(run)


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("rum", "no folder .*rum. Did you mean '.*run'"),
        ("a/b", "no folder"),
        (".", "such as .*run"),
        ("run/train", r"not a run.*Did you mean .*run\?"),
        ("run/train/metrics.jsonl", "is a file"),
    ],
)
def test_a_wrong_path(run, path, complaint):
    with pytest.raises(UserError, match=complaint):
        read_metrics(run.parent / path)


@pytest.mark.parametrize("blank", [b"\n", b"\r\n \r\n"])
def test_blank_lines_at_the_end_are_no_damage(run, blank):
    whole = read_metrics(run)
    with (run / "train/metrics.jsonl").open("ab") as file:
        file.write(blank)
    assert read_metrics(run) == whole


def test_a_live_run_may_delete_a_checkpoint_during_the_search(run, monkeypatch):
    listings = [True, False]  # The second is the one whose folders are then opened.

    def delete_once_listed(folder):
        if folder.name == "ckpt_1" and listings.pop():
            folder.rmdir()
        return folder.name

    (run / "checkpoints/ckpt_1").mkdir(parents=True)
    monkeypatch.setattr(_reading, "_by_number", delete_once_listed)
    assert list(_reading.find_runs([str(run)])) == ["run"]
