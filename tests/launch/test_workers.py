import multiprocessing
import os
import pathlib
import subprocess
import sys

import jax
import pytest

from kauldron_lite import cli, launch
from kauldron_lite._errors import UserError
from kauldron_lite.cli._config_flags import resolve_trainer
from kauldron_lite.comparison import Comparison
from kauldron_lite.launch import _machine
from tests.launch.points import CFG, alone, results, saves

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no workers.")

POINTS = {
    "first": {"aux.lr": 0.5, "seed": 0},
    "second": {"aux.lr": 0.25, "seed": 1},
    "kills_all": {"aux.lr": 0.125, "seed": 2},
    "diverges": {"aux.lr": 1e30, "seed": 0},
    "kills_worker": {"aux.lr": 0.5, "seed": 3},
}


def test_points_equal_runs_alone_through_kills_and_failures(capfd, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")  # Only the first worker compiles.
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    points = [point | {"aux.tag": tag} for tag, point in POINTS.items()]
    with open("line.py", "a") as file:
        file.write(f"def sweep_up(): return {points}\ndef sweep_down(): return {points[::-1]}\n")
    for tag in "kills_all", "kills_worker":
        pathlib.Path(f"{tag}.armed").touch()

    def statuses():
        return {run.settings["aux.tag"]: run for run in Comparison(["runs/line"]).runs}

    code = "from kauldron_lite import cli; cli.main()"
    command = [sys.executable, "-c", code, "launch", f"--cfg={CFG}", "--sweep=up"]
    assert subprocess.run(command, stdout=subprocess.PIPE).returncode == -9
    assert len({pid for pid, _, _ in saves()}) == 1 and len(saves()) == 5

    assert cli.main(["launch", f"--cfg={CFG}", "--sweep=down"]) == 1
    assert "2 of 5 runs failed" in capfd.readouterr().err
    runs = statuses()
    assert [runs[tag].status for tag in POINTS] == ["finished"] * 3 + ["failed"] * 2
    assert runs["kills_worker"].remark == "Its worker was killed by SIGKILL."
    assert "is not finite" in runs["diverges"].remark
    assert len({save[1:] for save in saves()}) == len(saves())  # Nothing was trained twice.
    for tag in "first", "second", "kills_all":
        assert results(runs[tag].workdir) == alone(POINTS[tag], tag)

    monkeypatch.delattr(subprocess, "Popen")
    finished = ["--sweep=aux.lr=[0.5]", "--sweep=seed=[0]", "--sweep=aux.tag=[first]"]
    assert cli.main(["launch", f"--cfg={CFG}", *finished]) == 0
    assert "1 finished (1 not trained again)" in capfd.readouterr().out


def served(*runs):
    """What a worker in this process answers, and what it raises."""
    ours, theirs = multiprocessing.Pipe()
    requests = [(run.recipe, None) for run in runs]

    def receive():
        if not requests:
            raise EOFError
        return requests.pop(0)

    theirs.recv = receive
    with ours, theirs:
        try:
            launch.serve(theirs, resolve_trainer, quiet=True)
        except RuntimeError as error:
            return [ours.recv()[1:], error]
        return [ours.recv()[1:] for _ in runs]


def test_a_worker_retires_after_a_bug_or_a_changed_setting():
    with open("line.py", "a") as file:
        file.write("import jax\nplain = get_config\n")
        file.write("def get_config(args):\n")
        file.write("    if os.path.exists('meddle'): jax.config.update('jax_debug_infs', True)\n")
        file.write("    return plain(args)\n")
    runs = launch.plan(CFG, {}, ["aux.tag=[raises, meddles]"], resolve_trainer)
    pathlib.Path("raises.armed").touch()
    answer, error = served(*runs)
    assert (answer, str(error)) == (("RuntimeError: A bug.", True), "A bug.")
    pathlib.Path("meddle").touch()
    try:
        assert served(runs[1]) == [(None, True)]
    finally:
        jax.config.update("jax_debug_infs", False)


@pytest.mark.parametrize(
    ("flags", "workers", "expected"),
    [
        ({}, None, ["4", "5", "6", "7"]),
        ({}, 2, ["4,5", "6,7"]),
        ({}, 8, ["4", "5", "6", "7"] * 2),
        ({"__args__.noisy": "true"}, None, [None]),  # Its config sets `sharding`.
    ],
)
def test_workers_share_the_gpus(flags, workers, expected, monkeypatch):
    runs = launch.plan("line.py", flags, ["seed=[0]"], resolve_trainer)
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(_machine, "count_devices", lambda env: ("gpu", 4))
    monkeypatch.setattr(_machine.importlib.util, "find_spec", lambda name: True)
    shares = _machine.share_devices(runs, workers)
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in shares] == expected
    assert ("XLA_PYTHON_CLIENT_PREALLOCATE" in shares[0]) == (workers == 8)
    with pytest.raises(UserError, match="3 workers cannot share 4 GPUs"):
        _machine.share_devices(runs, 3)
