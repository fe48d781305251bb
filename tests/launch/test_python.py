import gc
import pathlib

import jax
import numpy as np
import pytest

from kauldron_lite import kd, konfig
from kauldron_lite._errors import UserError
from tests.launch.points import CFG, alone, results, saves

pytest.importorskip("pandas")


class Counter(kd.callbacks.Callback):
    launches = 0

    def on_train_begin(self, ctx):
        self.launches += 1
        assert self.launches == 1


def test_a_sweep_returns_its_table_and_compiles_and_loads_once(compiled, capsys, monkeypatch):
    cfg = konfig.ConfigFile(CFG).build()
    cfg.callbacks["counter"] = Counter()
    before, loads, linspace = cfg.to_json(), [], np.linspace
    monkeypatch.setattr(np, "linspace", lambda *x, **y: loads.append(x) or linspace(*x, **y))
    values = {"aux.lr": np.array([0.5, 1e30]), "seed": range(2)}
    gc.collect()
    arrays = len(jax.live_arrays())
    table = kd.launch.sweep(cfg, values, workdir="sweep")
    gc.collect()
    assert len(jax.live_arrays()) <= arrays
    assert (compiled.count("jit(_run)"), compiled.count("jit(init)"), len(loads)) == (1, 2, 1)
    assert cfg.to_json() == before and "train: step" not in capsys.readouterr().out
    assert table[["aux.lr", "seed", "status"]].values.tolist() == [
        [0.5, 0, "finished"],
        [0.5, 1, "finished"],
        [1e30, 0, "failed"],
        [1e30, 1, "failed"],
    ]
    rows, weights = alone({"aux.lr": 0.5, "seed": 1}, "alone")
    assert results(table["workdir"][1]) == (rows, weights)
    assert table["eval/losses/total"][1] == rows[-1]["eval/losses/total"]
    assert table["eval/losses/total"][2:].isna().all()

    point, count = [{"aux.lr": 0.5, "seed": 0}], len(saves())
    kd.launch.sweep(cfg, point, workdir="sweep")
    assert len(saves()) == count
    cfg.aux.note = "new"
    kd.launch.sweep(cfg, point, workdir="sweep")
    assert "had finished with another config" in capsys.readouterr().out
    cfg.num_train_steps = 6
    assert kd.launch.sweep(cfg, point, workdir="sweep")["step"].tolist() == [6]


def test_standalone_evaluators_run_after_their_point():
    table = kd.launch.sweep("line.py:watched=true", {"seed": [1]})
    assert table["workdir"][0] == str(pathlib.Path("runs/line/seed=1"))
    assert table["late/losses/total"][0] > 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"aux.lrr": [1]}, "Did you mean 'cfg.aux.lr'"),
        ({"seed": [0, -1]}, "The point seed=-1"),
        ({"seed": []}, "no points"),
        ({"seed": 1}, "must be given a list"),
        ({"aux.tag": "ab"}, "must be given a list"),
        ({"aux.tag": [lambda: 1]}, "cannot be lambdas"),
        ({"workdir": ["a"]}, "cannot set workdir"),
    ],
)
def test_a_mistake_shows_before_any_point_trains(values, message):
    with pytest.raises(UserError, match=message):
        kd.launch.sweep("line.py", values)
    assert not pathlib.Path("runs").exists()
