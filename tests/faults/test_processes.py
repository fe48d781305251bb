"""The command line in processes of its own, with real signals."""

import functools
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.faults.kill_and_resume import CONFIG, Launch, assert_same_run, kill_and_resume

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

STUCK_SAVE = """
import sys, threading
from kauldron_lite import cli
from kauldron_lite.checkpoints import _orbax

_orbax.finalize = lambda folder: print("stuck", flush=True) or threading.Event().wait()
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(("processes", "kills"), [(1, 3), (2, 2)])
def test_kills_change_nothing(processes, kills, tmp_path, cache):
    assert kill_and_resume(tmp_path, kills, 0, cache, processes).total() == kills


def test_signals_and_a_second_writer_change_nothing(tmp_path, cache):
    workdir, unbroken, link = tmp_path / "run", tmp_path / "unbroken", tmp_path / "link"
    start = functools.partial(Launch, cache=cache)

    def interrupted(launch, *signals):
        for number in signals:
            launch.send(number)
        status, said = launch.status(), json.loads((workdir / "status.json").read_text())
        assert said["state"] == "interrupted" and not (workdir / "train_complete.txt").exists()
        assert f"Interrupted and saved at step {said['step']}." in launch.log.read_text()
        return status

    (first := start(workdir)).wait_for_step(1)
    assert interrupted(first, signal.SIGINT) == 130

    (holder := start(workdir)).wait_for_step(1)
    holder.send(signal.SIGSTOP)  # So that it cannot finish meanwhile.
    try:
        link.symlink_to(workdir)
        assert (intruder := start(link)).status() == 1
    finally:
        assert interrupted(holder, signal.SIGTERM, signal.SIGCONT) == 143
    assert f"is in use by process {holder.process.pid} on" in intruder.log.read_text()

    assert start(workdir).status() == start(unbroken).status() == 0
    assert (workdir / "checkpoints/ckpt_607").exists()  # The last step, between two saves.
    assert_same_run(workdir, unbroken)


def test_a_second_ctrl_c_does_not_wait_for_a_save(tmp_path):
    flags = [f"--cfg={CONFIG}", f"--cfg.workdir={tmp_path}", "--cfg.evals={}"]
    command = [sys.executable, "-c", STUCK_SAVE, "train", *flags, "--cfg.train_summaries={}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("stuck" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "Stopped at once" in process.stdout.read()
        finally:
            process.kill()
