"""The points of a sweep share loaded data only if loading again would give the same."""

import sys
import types

import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite.data import KeptData


def examples(kept, loader, **fields):
    with kept.next_run():
        return kd.data.InMemoryPipeline(loader=loader, batch_size=1, **fields).examples


def defined(source, **names):
    """`load`, as a config file that is read afresh would define it."""
    exec(source, names := {"__name__": "a_config", "np": np, **names})
    return names["load"]


def test_equal_loaders_load_once_and_other_transforms_again(tmp_path):
    pytest.importorskip("pyarrow")
    kept, path = KeptData(), tmp_path / "a.csv"
    path.write_text("x,y\n1,a\n3,b\n")

    def table(high):
        scale = kd.data.ValueRange(key="x", in_vrange=(0, 4), vrange=(0, high))
        return examples(kept, kd.data.loaders.Table(path, classes=["y"]), transforms=[scale])

    assert (first := table(1)) is table(1)
    assert table(2)["x"].tolist() == [0.5, 1.5]
    assert table(1) is not first  # Only one run's data is held.


@pytest.mark.parametrize(
    "source",
    [
        "def load(): return {'x': np.array([N for _ in 'x'])}",
        "def inner(n=N): return n\nload = lambda: {'x': np.array([inner()])}",
        "load = (lambda n: lambda: {'x': np.array([n])})(N)",
        "class Load:\n n = N\n def __call__(self): return {'x': np.array([self.n])}\nload = Load()",
        "import helper\nhelper.n = N\ndef load(): return {'x': np.array([helper.n])}",
    ],
)
def test_a_users_code_is_known_by_all_that_it_reads(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", types.ModuleType("helper"))
    kept = KeptData()
    first, same, other = (examples(kept, defined(source, N=n)) for n in (1, 1, 2))
    assert first is same and (first["x"], other["x"]) == (1, 2)


@pytest.mark.parametrize(
    "line", ["np.random.rand()", "global seen; seen = True", "log.append(1)", "out.flush()"]
)
def test_a_loader_with_effects_runs_each_time(line):
    kept, source = KeptData(), f"def load():\n {line}\n return {{'x': np.ones(1)}}"
    first, second = (examples(kept, defined(source, log=[], out=sys.stdout)) for _ in range(2))
    assert first is not second
