"""The notebooks of colab/, and what the package does in a notebook, in a real kernel."""

import asyncio
import gc
import importlib.util
import os
import pathlib
import subprocess
import sys
import types
from xml.etree import ElementTree

import jupyter_client
import nbclient
import nbformat
import pytest

from tests.data.loaders import chats

ROOT = pathlib.Path(__file__).parents[1]
NOTEBOOKS = {path.stem: path for path in sorted(ROOT.glob("colab/*.ipynb"))}
PATIENCE = 900  # Seconds. Only a kernel that hangs needs them.
LOSS, FIGURE, TABLE = "image/svg+xml", "image/png", "text/html"

# For each notebook: what its cells show, and its prose as assertions to run after them.
EXPECTED = {
    "01_first_training": (
        {"trainer": [TABLE], "batch": [TABLE], "overview": [TABLE]}
        | {"train": [LOSS, TABLE], "mistakes": [FIGURE]},
        """
        assert 6 <= len(wrong) < 0.05 * len(guesses)
        assert not any(pathlib.Path().glob("runs"))
        """,
    ),
    "02_configs_and_steps": (
        {"config": [TABLE], "change": [FIGURE], "context": [TABLE], "step": [TABLE]}
        | {"train": [LOSS], "own-class": [LOSS]},
        """
        schedule = trainer.schedules["learning_rate"]
        assert abs(schedule(0) - 0.01) < 1e-8 and schedule(299) > schedule(300) == 0
        assert state.step == 300 and state.params["hidden_0"]["bias"].shape == (128,)
        assert own_state.params["Dense_0"]["bias"].shape == (64,)
        """,
    ),
    "03_hunting_a_nan": (
        {"fail": [LOSS], "hook": [LOSS], "callback": [LOSS], "replay": [LOSS], "fix": [LOSS]},
        """
        before, _, hidden, activation = (x.value for x in hooks.reports["look"].results)
        assert 1 < before["max"] < 10 and 100 < hidden["max"] < 1000
        assert hidden["non_finite_fraction"] == 0 < activation["non_finite_fraction"]
        assert min(guard.skipped) == bad_step and "'activation'" in guard.skipped[bad_step]
        assert {brightest.seen.pop(step) for step in guard.skipped} == {(1234, 255)}
        assert {peak for _, peak in brightest.seen.values()} == {1}
        assert found == [1234] and state.step == 100
        """,
    ),
    "04_fine_tuning": (
        {"pretrain": [LOSS, TABLE], "fine-tune": [LOSS], "curves": [FIGURE]},
        """
        assert all((before[name] == after[name]).all() for name in ("bias", "kernel"))
        accuracy = metrics["test/metrics/accuracy"].dropna()
        assert list(accuracy.index) == [20, 40, 60, 80, 100, 120] and accuracy[120] > 0.9
        assert fine_tuning.continuous_eval("test") == {}
        """,
    ),
    "05_energy_based_model": (
        {"train": [LOSS, TABLE], "sample": [FIGURE]},
        """
        assert state.collections["replay"]["buffer"].shape == (2048, 2)
        assert scores["samples"] < scores["noise"] / 5 and abs(scores["more data"]) < 0.002
        """,
    ),
    "06_chat_model": (
        {"train": [LOSS]},
        """
        assert before != after and "Spain" not in CAPITALS
        assert {file.name for file in files} == {"adapter_config.json", "adapter_model.safetensors"}
        """,
    ),
}


def read(name):
    return nbformat.reads(NOTEBOOKS[name].read_text(encoding="utf-8"), nbformat.NO_CONVERT)


def code(source, id):
    return nbformat.v4.new_code_cell(source, id=id)  # IPython removes the indentation.


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs cells in a new kernel and folder. Gives each one's outputs, by its id."""
    monkeypatch.chdir(tmp_path)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)

    async def run(notebook):
        # A free TCP port may be taken by another test before the kernel binds it.
        sockets = {} if sys.platform == "win32" else {"transport": "ipc", "ip": "kernel"}
        client = nbclient.NotebookClient(
            notebook,
            km=jupyter_client.AsyncKernelManager(**sockets),
            timeout=PATIENCE,
            startup_timeout=PATIENCE,
            iopub_timeout=PATIENCE,
        )
        await client.async_execute(cleanup_kc=True)

    def execute(cells):
        notebook = nbformat.v4.new_notebook(cells=cells)
        asyncio.run(run(notebook))
        return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}

    yield execute
    gc.collect()  # So that anything left open fails this test, and not a later one.


def shown(outputs):
    bundles = [output.get("data", {}) for output in outputs]
    return [kind for bundle in bundles for kind in bundle if kind != "text/plain"]


def printed(outputs, stream="stdout"):
    return "".join(output.text for output in outputs if output.get("name") == stream)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_stored_clean(name):
    notebook = read(name)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [x.id for x in cells if x.outputs or x.execution_count or x.metadata] == []
    assert cells[0].source == install_cell(pretrained=name == "06_chat_model")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_tells_the_truth(name, execute):
    displays, claims = EXPECTED[name]
    if name == "06_chat_model":  # A folder with the model's name stands in for the Hub.
        chats.save_model(pathlib.Path(chats.SMOLLM2))
    outputs = execute([*read(name).cells, code(claims, "claims")])
    assert outputs["install"] == []
    assert {id: shown(x) for id, x in outputs.items() if shown(x)} == displays
    assert [id for id, x in outputs.items() if "Warning:" in printed(x, "stderr")] == []


MODEL = """
class Net(nn.Module):
    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return {slope} * self.param("w", lambda _: 0.0) * x
"""
SETUP = """
import sys
sys.modules["matplotlib"] = None  # As if it were not installed.

import __main__ as notebook
import flax.linen as nn, numpy as np, optax
from kauldron_lite import kd, konfig

with konfig.mock_modules():
    cfg = kd.train.Trainer(model=notebook.Net(), optimizer=optax.sgd(1.0), num_train_steps=4)
    cfg.train_ds = kd.data.InMemoryPipeline(loader=lambda: {"x": ones}, batch_size=1)
    cfg.train_losses = {"value": kd.losses.Value(values="preds")}
ones = np.ones(1, np.float32)

def slope_of(trainer):
    return -float(trainer.train()[0].params["w"]) / 4
"""


def test_a_class_can_be_defined_again(execute):
    cells = {
        "setup": SETUP,
        "first": MODEL.format(slope=1),
        "old": "old = konfig.resolve(cfg); assert slope_of(old) == 1",
        "second": MODEL.format(slope=2),
        "resolved": "assert slope_of(konfig.resolve(cfg)) == 2",
        "direct": "assert slope_of(old.replace(model=Net())) == 2",
        "stale": "assert slope_of(old) == 1",
        "hidden": """
            with konfig.imports():
                from __main__ import Net
            try:
                konfig.resolve(cfg)
            except ValueError as error:
                print(error)
            """,
    }
    outputs = execute([code(source, id) for id, source in cells.items()])
    warning = "Warning: Net has been defined again"
    assert [id for id, x in outputs.items() if warning in printed(x)] == ["stale"]
    assert "cfg.model: `from __main__ import Net` has put a config proxy" in printed(
        outputs["hidden"]
    )

    plot, *rest = outputs["old"]  # One picture, updated in place, above an unbroken bar.
    assert shown(rest) == []
    line = ElementTree.fromstring(plot.data[LOSS]).find("{*}polyline")
    assert len(line.get("points").split()) == 4


def install_cell(pretrained=False):
    source = next(cell.source for cell in read("01_first_training").cells if cell.id == "install")
    more = source.replace('"notebook"', '"notebook,pretrained"')
    return more.replace('"jaxtyping"', '"jaxtyping", "transformers"') if pretrained else source


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the install cell where the package is missing. Gives what it asks pip for."""
    (tmp_path / "kauldron_lite/kauldron_lite").mkdir(parents=True)
    (tmp_path / "kauldron_lite/kauldron_lite/kd.py").touch()
    (site := tmp_path / "site").mkdir()

    def put(versions):
        for name, version in versions.items():
            (info := site / f"{name.replace('-', '_')}.dist-info").mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (info / "top_level.txt").write_text(name)

    def install(folder, url="", status=0, before=None, after=None):
        """`before` and `after` are the versions of the packages that are installed."""
        commands = []
        put(before or {})

        def run(command, **_):
            commands.append(command)
            put(after or {})
            return types.SimpleNamespace(returncode=status, stderr="No such repository")

        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / folder)
            patch.setattr(importlib.util, "find_spec", lambda _: None)
            patch.setattr(subprocess, "run", run)
            patch.setattr(sys, "path", [str(site)])
            exec(install_cell().replace('GIT_URL = ""', f"GIT_URL = {url!r}"), {})
        [command] = commands
        assert command[:4] == [sys.executable, "-m", "pip", "install"]
        return " ".join(command[4:])

    return install


@pytest.mark.parametrize("folder", [".", "kauldron_lite", "kauldron_lite/colab"])
def test_the_install_cell_finds_a_clone(install, tmp_path, folder):
    assert install(folder) == f"kauldron-lite[notebook] @ {(tmp_path / 'kauldron_lite').as_uri()}"


@pytest.mark.parametrize("url", ["file:///a/b.git", "git+file:///a/b.git"])
def test_the_install_cell_prefers_a_url(install, url):
    requirement = install("kauldron_lite", url)
    assert requirement == "kauldron-lite[notebook] @ git+file://localhost/a/b.git"


def test_the_install_cell_says_what_is_wrong(install):
    with pytest.raises(RuntimeError, match="Set GIT_URL, or run this in a clone"):
        install("far/away")
    with pytest.raises(RuntimeError, match="No such repository"):
        install("far/away", "file:///a/b.git", status=1)


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [("jax-cuda12-plugin", "cuda12"), ("jax-cuda13-plugin", "cuda13"), ("libtpu", "tpu")],
)
def test_the_install_cell_upgrades_a_plugin_together_with_jax(install, plugin, extra):
    assert install(".", before={plugin: "0.7.2"}).endswith(f"/kauldron_lite jax[{extra}]")


def test_the_install_cell_asks_for_a_restart_only_if_it_has_replaced_what_is_imported(install):
    before = {"pytest": "1", "nbformat": "1", "not-imported": "1"}
    assert install(".", before=before, after={"not-imported": "2"})
    with pytest.raises(RuntimeError, match="still holds the old pytest, so restart the kernel"):
        install(".", before=before, after={"pytest": "2", "not-imported": "2"})
