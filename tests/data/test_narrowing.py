"""No pipeline merges different values in silence on the way to JAX's types."""

import json

import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite.data import _arrays

GRAIN = {"shuffle": False, "batch_size": 3, "num_workers": 0}


def from_npz(values, folder):
    np.savez(folder / "t.npz", t=values)
    return kd.data.InMemoryPipeline(loader=kd.data.loaders.Npz(folder / "t.npz"), batch_size=3)


def from_json(values, folder):
    (folder / "t.json").write_text(json.dumps([{"t": x} for x in values]))
    return kd.data.py.Json(folder / "t.json", **GRAIN)


def from_table(values, folder, columns=None):
    (folder / "t.csv").write_text("\n".join(["t", *map(repr, values)]))
    loader = kd.data.loaders.Table(folder / "t.csv", columns=columns)
    return kd.data.InMemoryPipeline(loader=loader, batch_size=3)


PIPELINES = {
    "npz": from_npz,
    "json": from_json,
    "column": from_table,
    "features": lambda values, folder: from_table(values, folder, {"x": ["t"]}),
    "iterable": lambda values, _: kd.data.IterablePipeline([{"t": np.array(values)}]),
    "source": lambda values, _: kd.data.py.DataSource([{"t": x} for x in values], **GRAIN),
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
@pytest.mark.parametrize(
    ("values", "is_merged"),
    [
        ([1.7e9 + 0.5, 1.7e9 + 3.5, 0.5], True),
        ([1e-60, 2e-60, 3e-60], True),
        ([1 + 1e-9, 1 + 2e-9, 1 + 3e-9], True),
        ([1.7e9 + 0.5, 1.8e9, 0.5], False),
        ([0.3, 0.1 + 0.2, 0.3], False),
        ([0.5, 0.5 + 1e-9, 2.5], False),
    ],
)
def test_floats(make, values, is_merged, tmp_path, caplog):
    _arrays._warn_once.cache_clear()
    ds = make(values, tmp_path).replace(seed=0)
    for batch in ds.take(3):
        assert [x.ravel().tolist() for x in batch.values()] == [np.float32(values).tolist()]
    assert caplog.text.count("'t' has different values near") == is_merged
