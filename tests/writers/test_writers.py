import dataclasses
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from kauldron_lite._errors import UserError
from kauldron_lite._inherit import fill
from kauldron_lite.summaries import Histogram
from kauldron_lite.writers import (
    JsonlWriter,
    KDMetricWriter,
    MultiWriter,
    NoopWriter,
    TensorBoardWriter,
    WriterBase,
    _files,
    check_value,
    read_rows,
)

EVERY_KIND = {
    "number": np.float32(0.5),
    "images": np.zeros((1, 2, 2, 3)),
    "histogram": Histogram(tensor=np.arange(3), num_buckets=2),
    "text": "words",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recorder(WriterBase):
    rows: list = dataclasses.field(default_factory=list)

    def write_scalars(self, step, scalars):
        self.rows.append((self.collection, step, scalars))


def use(writer):
    writer.rewind(-1)
    writer.write_values(1, EVERY_KIND)
    writer.write_scalars(2, {"number": 1})
    writer.flush()
    writer.close()


def test_the_default_writer_writes_both_formats_but_only_when_asked(tmp_path):
    writer = fill(KDMetricWriter(), SimpleNamespace(workdir=tmp_path)).replace(collection="eval")
    writer.rewind(-1)
    writer.close()
    assert writer.last_step() is None
    assert list(tmp_path.iterdir()) == []
    use(writer)
    assert read_rows(tmp_path / "eval") == [{"step": 1, "number": 0.5}, {"step": 2, "number": 1}]
    assert TensorBoardWriter(workdir=tmp_path, collection="eval").last_step() == 2
    writer.rewind(1)
    assert TensorBoardWriter(workdir=tmp_path, collection="eval").last_step() == 1
    assert writer.last_step() == 1


def test_nothing_is_written_with_no_workdir_or_by_the_noop_writer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for writer in (KDMetricWriter(workdir=None), NoopWriter(workdir=tmp_path)):
        use(writer)
        assert writer.last_step() is None
    assert list(tmp_path.iterdir()) == []


def test_other_processes_read_but_never_write(tmp_path, monkeypatch):
    KDMetricWriter(workdir=tmp_path).write_scalars(9, {"a": 1})
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    writer = KDMetricWriter(workdir=tmp_path)
    use(writer)
    assert writer.last_step() == 9
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_flush_syncs_both_files(tmp_path, monkeypatch):
    writer = KDMetricWriter(workdir=tmp_path)
    writer.write_scalars(1, {"a": 1})
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    writer.flush()
    assert synced == {path.stat().st_ino for path in tmp_path.glob("train/*")}
    assert len(synced) == 2


def test_an_object_store_gets_whole_files_at_each_flush(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "is_remote", lambda path: True)
    writer = KDMetricWriter(workdir=tmp_path)
    use(writer)
    writer.rewind(1)
    writer.write_scalars(3, {"a": 1})
    assert writer.last_step() == 1
    writer.flush()
    assert [row["step"] for row in read_rows(tmp_path / "train")] == [1, 3]
    assert TensorBoardWriter(workdir=tmp_path).last_step() == 3


def test_a_multi_writer_passes_on_its_collection_and_workdir(tmp_path):
    recorder = Recorder()
    writers = [JsonlWriter(), JsonlWriter(workdir=tmp_path / "own"), recorder]
    writer = fill(MultiWriter(writers=writers), SimpleNamespace(workdir=tmp_path / "old"))
    use(writer := writer.replace(workdir=tmp_path / "new", collection="eval"))
    assert {path.parent.name for path in tmp_path.glob("*/eval")} == {"own", "new"}
    assert recorder.rows == [("eval", 1, {"number": 0.5}), ("eval", 2, {"number": 1})]
    assert writer.last_step() == 2


@pytest.mark.parametrize("log_summaries", [False, True])
def test_write_step_metrics_makes_one_row(log_summaries):
    results = SimpleNamespace(
        loss_values={"losses/total": 1.0},
        metric_values={"metrics/accuracy": 0.5},
        summary_values={"summaries/peak": 3},
    )
    writer = Recorder()
    writer.write_step_metrics(
        step=4,
        aux=SimpleNamespace(compute=lambda flatten: results),
        schedules={"lr": {"head": lambda step: step / 2}},
        log_summaries=log_summaries,
    )
    row = {"losses/total": 1.0, "metrics/accuracy": 0.5, "schedules/lr/head": 2.0}
    assert writer.rows == [("train", 4, row | results.summary_values if log_summaries else row)]


@pytest.mark.parametrize(
    "value",
    [
        None,
        1j,
        [1.0],
        {"a": 1},
        np.ones(3),
        np.ones((0, 2, 2, 3)),
        np.ones((1, 2, 2, 5)),
        np.ones((1, 2, 2, 3), np.int32),
    ],
)
def test_a_value_of_no_known_kind_is_refused_before_anything_is_written(value, tmp_path):
    with pytest.raises(UserError, match="Cannot log 'summaries/odd'"):
        KDMetricWriter(workdir=tmp_path).write_values(1, EVERY_KIND | {"summaries/odd": value})
    assert list(tmp_path.iterdir()) == []


def test_values_can_be_checked_by_shape():
    assert check_value("a", jax.ShapeDtypeStruct((), "bfloat16")) == "scalar"
    assert check_value("a", jax.ShapeDtypeStruct((1, 2, 2, 1), "uint8")) == "images"


def test_bad_fields():
    with pytest.raises(UserError, match="cannot name a writer's collection"):
        KDMetricWriter().replace(collection="../elsewhere")
    with pytest.raises(UserError, match="list of writers"):
        MultiWriter(writers=[JsonlWriter])
    with pytest.raises(UserError, match="workdir is not set"):
        KDMetricWriter().write_scalars(1, {"a": 1})
