"""The real clients, offline and on a local store."""

import json
import os
import sys
import threading

import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from tests import toys

# Before either client is imported, and for good: both also act when the process exits.
os.environ |= {
    "DO_NOT_TRACK": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


@pytest.fixture
def store(tmp_path):
    return (tmp_path / "mlruns").as_uri()


@pytest.fixture
def wandb_writer(tmp_path, monkeypatch):
    for kind in ("", "CACHE_", "CONFIG_", "DATA_"):
        monkeypatch.setenv(f"WANDB_{kind}DIR", str(tmp_path))
    # Its survey of the machine can ask a cloud's metadata service.
    off = ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "silent")
    settings = dict.fromkeys(off, True) | {"console": "off", "x_save_requirements": False}
    yield kd.train.WandbWriter(project="toys", options={"mode": "offline", "settings": settings})
    sys.modules["wandb"].teardown()


def trainer(tracker, workdir, **fields):
    return toys.trainer(
        workdir=workdir,
        num_train_steps=4,
        log_metrics_every=1,
        writer=kd.train.MultiWriter(writers=[kd.train.KDMetricWriter(), tracker]),
        evals={"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(2), ds=toys.pipeline())},
        **fields,
    )


def train_in_two_launches(tracker, workdir):
    """Returns the losses in the workdir, by name."""
    trainer(tracker, workdir, stop_after_steps=2).train()
    trainer(tracker, workdir).train()
    return {
        f"{name}/losses/total": [(r["step"], r["losses/total"]) for r in toys.rows(workdir, name)]
        for name in ("train", "eval")
    }


def mlflow_runs(store, experiment="Default"):
    client = sys.modules["mlflow"].MlflowClient(store)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def wandb_rows(path):
    """The rows in an offline run's log: blocks of 32 KiB, with 7 bytes before each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + size]
        position += 7 + size
        position += -position % 2**15 if -position % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or its last fragment.
            if items := Record.FromString(record).history.item:
                yield {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}
            record = b""


def test_mlflow_gets_training_and_evaluation_in_one_run_across_a_resume(tmp_path, store):
    tracker = kd.train.MlflowWriter(tracking_uri=store, experiment="toys")
    expected = train_in_two_launches(tracker, tmp_path / "first")
    client, (run,) = mlflow_runs(store, "toys")
    assert (run.info.run_name, run.info.status, run.data.params["seed"]) == (
        "first",
        "FINISHED",
        "0",
    )
    for name, curve in expected.items():
        assert [
            (x.step, x.value) for x in client.get_metric_history(run.info.run_id, name)
        ] == curve


def test_wandb_gets_training_and_evaluation_in_one_run_across_a_resume(tmp_path, wandb_writer):
    expected = train_in_two_launches(wandb_writer, tmp_path / "run")
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name  # The name holds the run's id.
    rows = [*wandb_rows(first), *wandb_rows(second)]
    for name, curve in expected.items():
        assert [(row["step"], row[name]) for row in rows if name in row] == curve


def launch(writer, step, row):
    writer.rewind(step)
    writer.write_scalars(step + 2, row)
    writer.close()


def test_a_watching_job_gets_a_wandb_run_beside_the_trainers(tmp_path, wandb_writer):
    writer = wandb_writer.replace(workdir=tmp_path)
    launch(writer, -1, {"a": 1})
    launch(writer.replace(collection="test"), -1, {"a": 2})
    ours, theirs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda p: len(p.name))
    assert theirs.stem == f"{ours.stem}-test"
    assert [row["test/a"] for row in wandb_rows(theirs)] == [2]


def test_a_watching_job_joins_the_mlflow_run_and_a_fresh_start_does_not(tmp_path, store):
    writer = kd.train.MlflowWriter(tracking_uri=store, workdir=tmp_path)
    (tmp_path / "status.json").write_text('{"state": "error"}')
    launch(writer, -1, {"top[5]": 1})
    (tmp_path / "status.json").unlink()
    launch(writer.replace(collection="test"), -1, {"a": 2})
    _, (run,) = mlflow_runs(store)
    assert (run.data.metrics, run.info.status) == ({"train/top_5_": 1, "test/a": 2}, "FAILED")
    launch(writer, -1, {"a": 3})
    assert len(mlflow_runs(store)[1]) == 2


def test_a_failing_tracker_warns_once_and_training_goes_on(tmp_path, store, capsys):
    (tmp_path / "mlruns").write_text("not a folder")
    state, _ = trainer(kd.train.MlflowWriter(tracking_uri=store), tmp_path / "run").train()
    assert (state.step, toys.steps(tmp_path / "run")) == (4, [1, 2, 3, 4])
    assert "".join(capsys.readouterr()).count("MlflowWriter is dropping metrics") == 1


def test_a_tracker_that_hangs_holds_nothing_up(store, monkeypatch, caplog):
    writer = kd.train.MlflowWriter(tracking_uri=store, workdir=None, timeout=0.01)
    answer = threading.Event()
    monkeypatch.setattr("mlflow.MlflowClient.get_experiment_by_name", lambda *_: answer.wait())
    launch(writer, -1, {"a": 1})
    answer.set()
    assert "still busy" in caplog.text


@pytest.mark.parametrize(
    ("writer", "package"), [("WandbWriter", "wandb"), ("MlflowWriter", "mlflow")]
)
def test_a_missing_package_is_an_error_at_once(writer, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"pip install 'kauldron-lite\[{package}\]'"):
        getattr(kd.train, writer)()
