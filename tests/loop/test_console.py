import sys
import time
import types

import numpy as np
import pytest

from kauldron_lite import kd
from tests import toys


def test_a_log_file_gets_plain_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))  # Only imported.
    toys.scalar_trainer([1.0], workdir=tmp_path / "my run").train()
    out = capsys.readouterr().out
    assert "\r" not in out
    assert "train: step 10/10, loss -8, " in out
    assert "steps/s, 00:00 left" in out
    assert f"tensorboard --logdir '{tmp_path / 'my run'}'" in out


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_a_terminal_and_a_notebook_get_a_bar(capsys, monkeypatch, place):
    if place == "terminal":
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    else:
        monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(kernel=None))
        output = types.SimpleNamespace(update=lambda *_, **__: None)
        monkeypatch.setattr("IPython.display.display", lambda *_, **__: output)
    setup = kd.train.Setup(tqdm_info=kd.train.TqdmInfo(desc="fit"))
    toys.scalar_trainer([1.0], setup=setup).train()
    last = capsys.readouterr().out.split("\r")[-1]
    assert last.startswith("fit 100%|")
    assert "step 10/10, loss -8" in last


def test_check_prints_the_parameter_table():
    rows = [[x.strip() for x in line.split("|")] for line in toys.trainer().check().splitlines()]
    assert ["hidden.kernel", "float32[4, 8]", "32", "replicated"] in rows
    assert rows[6][::2] == ["Total", "67"]


def test_a_starved_device_is_reported_once(capsys, monkeypatch):
    class Slow(kd.data.Pipeline):
        def __iter__(self):
            while True:
                time.sleep(0.06)
                yield {"x": np.ones(1, np.float32)}

    monkeypatch.setattr("kauldron_lite.loop._console._STARVED_SECONDS", 0.05)
    toys.scalar_trainer([], train_ds=Slow(), num_train_steps=20).train()
    out = capsys.readouterr().out
    assert out.count("Warning: Training has waited for train_ds") == 1
    assert "data wait" in out.splitlines()[-1]


def test_a_workdir_in_the_home_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    trainer = toys.scalar_trainer([1.0], workdir="~/run")
    trainer.train()
    assert toys.steps(tmp_path / "run") == [1, 10]
    assert kd.export.load("~/run", model=trainer.model).state.step == 10
    assert len(kd.inspect.read_metrics("~/run")) == 2
