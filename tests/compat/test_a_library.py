"""A library and a config that import Kauldron in the ways that Gemma's do."""

import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from kauldron_lite import cli, kd, konfig
from kauldron_lite._errors import UserError

LIBRARY = """
import dataclasses

import flax.linen as nn
import jax
import numpy as np
from kauldron import kd, kontext
from kauldron.ktyping import Float, typechecked
from kauldron.utils import config_util, utils


def rows():
    return [{"x": np.full(2, i, np.float32)} for i in range(4)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Halve(kd.data.ElementWiseTransform):
    def map_element(self, element):
        return element / 2


class Model(nn.Module):
    x: kontext.Key = kontext.REQUIRED

    @typechecked
    @nn.compact
    def __call__(self, x: Float["B? {2}"]) -> Float["B? 2"]:
        return nn.Dense(2, name="head")(x)


class StartAtZero(kd.ckpts.InitTransform):
    def transform(self, state):
        zeros = jax.tree.map(np.zeros_like, state.params)
        return state.replace(params=jax.device_put(zeros, kd.sharding.REPLICATED))


class OwnEvaluator(kd.evals.EvaluatorBase):
    ds: kd.data.Pipeline = config_util.ROOT_CFG_REF.eval_ds

    def evaluate(self, state, step):
        aux = kd.train.Auxiliaries(
            losses={}, metrics={"mean": kd.metrics.Norm(tensor="batch.x", ord=1)}, summaries={}
        )
        total = kd.train.AuxiliariesState()
        for _, batch in utils.enum_iter(self.ds, desc=self.name):
            context = aux.update_context(kd.train.Context(step=step, batch=batch))
            total |= context.get_aux_state(return_metrics=True)
        self.writer.write_step_metrics(step=step, aux=total, schedules={}, log_summaries=True)

    @property
    def __dashboards__(self) -> kd.kdash.DashboardsBase:
        return kd.kdash.NoopDashboard()
"""

CONFIG = """
from kauldron import konfig

with konfig.imports():
    import built_on_kauldron as library
    import optax
    from kauldron import kd, kxm
    from xmanager import xm


def data(**fields):
    steps = [library.Halve(key="x")]
    return kd.data.py.DataSource(library.rows(), shuffle=False, transforms=steps, **fields)


def get_config(mode="train"):
    evaluating = mode != "train"
    cfg = kd.train.Trainer.eval_only() if evaluating else kd.train.Trainer(num_train_steps=2)
    cfg.eval_ds = data(batch_size=2, num_epochs=1, num_workers=0)
    cfg.evals["own"] = library.OwnEvaluator(run=kd.evals.EveryNSteps(2))
    cfg.evals["later"] = library.OwnEvaluator(run=kd.evals.StandaloneLastCheckpoint())
    if not evaluating:
        cfg.train_ds, cfg.model = data(batch_size=4, num_workers=1), library.Model(x="batch.x")
        cfg.train_losses = {"l2": kd.losses.L2(preds="preds", targets="batch.x")}
        cfg.optimizer, cfg.init_transform = optax.sgd(0.1), library.StartAtZero()
        cfg.xm_job = kxm.Job(requirements=xm.JobRequirements(ram=1))
    return cfg
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where a launch has run: a trainer with a data worker, and a watcher, each a new process."""
    folder = tmp_path_factory.mktemp("compat")
    (folder / "built_on_kauldron.py").write_text(LIBRARY)
    (folder / "config.py").write_text(CONFIG)
    command = [sys.executable, "-c", "from kauldron_lite.cli import main; exit(main())"]
    command += ["launch", "--compat", "--cfg=config.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "xm.JobRequirements(ram) has no effect" in result.stderr
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("built_on_kauldron", None)


def last(path, tag):
    return kd.train.read_rows(path)[-1][tag]


def test_the_launch_and_what_takes_up_its_run(folder, installed):
    run = folder / "runs/config"
    assert kd.train.read_rows(run / "train")[0]["losses/l2"] == pytest.approx(0.875)
    assert last(run / "own", "metrics/mean") == last(run / "later", "metrics/mean") == 1.5

    overrides = {"aux.workdir": str(run), "workdir": str(folder / "again")}
    konfig.resolve(konfig.ConfigFile("config.py:eval").build(overrides)).train()
    assert last(folder / "again/own", "metrics/mean") == 1.5

    export = ["export", str(run), "--compat", "--layout=orbax", "--out=out"]
    assert cli.main(export) == 0
    files = sorted(path.name for path in (folder / "out").rglob("*"))
    assert cli.main(export) == 1 and cli.main([*export, "--overwrite"]) == 0
    assert len(list((folder / "out").rglob("*"))) == len(files)
    with ocp.StandardCheckpointer() as reader:
        params = kd.export.load(run).state.params
        assert reader.metadata(folder / "out").item_metadata.tree["head"]["bias"].shape == (2,)
        jax.tree.map(np.testing.assert_array_equal, reader.restore(folder / "out", params), params)
    assert params["head"]["bias"].all()

    with pytest.raises(UserError, match=r"config\.py:\d+: .*no kauldron\.xm\. Use the command"):
        (folder / "other").mkdir()
        (folder / "other/config.py").write_text("from kauldron import xm")
        konfig.ConfigFile("other/config.py")


def test_without_it_the_error_says_how(folder):
    with pytest.raises(UserError, match=r"config\.py:2: No module named 'kauldron'.*--compat"):
        konfig.ConfigFile("config.py")
    with pytest.raises(UserError, match=r"No module named 'kauldron'.*--compat"):
        kd.export.load(folder / "runs/config")
