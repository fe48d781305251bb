"""Disks that fill or turn read-only."""

import errno
import json
import os
import shutil
import subprocess

import pytest

from kauldron_lite import cli, kd
from kauldron_lite._errors import UserError
from kauldron_lite.checkpoints import _orbax
from tests.faults import kill_and_resume, runs


def fill(disk):
    with pytest.raises(OSError, match="No space left"):
        (disk / "ballast").write_bytes(bytes(2**20))


def remount(disk, options):
    subprocess.run(["mount", "-o", f"remount,{options}", disk], check=True)


@pytest.mark.parametrize("step", [9, 13], ids=["on the way", "the last save"])
def test_a_disk_that_fills(disk, halfway, unbroken, step):
    workdir = shutil.copytree(halfway, disk / "run")
    shutil.rmtree(workdir / "checkpoints/ckpt_4")

    def fill_up(ctx):
        ctx.config.checkpointer.wait_until_finished()
        fill(disk)

    trainer = runs.trainer(workdir, {"fill": runs.once_at(step, fill_up)})
    with pytest.raises((kd.ckpts.CheckpointError, OSError), match="No space left"):
        trainer.train()
    assert trainer.checkpointer.restore(trainer.state_specs).step == step - 1
    assert not (workdir / "train_complete.txt").exists()
    with pytest.raises(UserError, match=r"Cannot write to the workdir .*No space left"):
        trainer.train()
    (disk / "ballast").unlink()
    assert unbroken.is_reached_by(trainer)
    assert not list(workdir.glob("*/tmp_*"))


def test_a_read_only_disk(disk, halfway, unbroken):
    workdir = shutil.copytree(halfway, disk / "run")
    remount(disk, "ro")
    for folder in (workdir, disk / "new"):
        with pytest.raises(UserError, match=r"Cannot write to the workdir .*Read-only"):
            runs.trainer(folder).train()
    remount(disk, "rw")
    assert unbroken.is_reached_by(runs.trainer(workdir))


@pytest.mark.parametrize(
    ("flag", "file"),
    [("log_metrics_every=1000000", "checkpoints/ckpt_"), ("checkpointer=None", "train/")],
    ids=["a save", "a row"],
)
def test_a_full_disk_is_a_few_lines_and_status_1(disk, flag, file, capsys):
    remount(disk, "size=64k")
    flags = [f"--cfg={kill_and_resume.CONFIG}", f"--cfg.workdir={disk}", f"--cfg.{flag}"]
    flags += ["--cfg.num_train_steps=1000000", "--cfg.evals={}", "--cfg.train_summaries={}"]
    assert cli.main(["train", *flags]) == 1
    error = capsys.readouterr().err
    assert "No space left" in error and f"{disk}/{file}" in error


def test_a_failed_save_ends_the_run_before_the_next_is_due(tmp_path, monkeypatch):
    monkeypatch.setattr(_orbax, "write", runs.raising(OSError(errno.EIO, os.strerror(errno.EIO))))
    checkpointer = kd.ckpts.Checkpointer(save_on_steps=[2], save_interval_steps=10**9)
    trainer = runs.trainer(tmp_path, num_train_steps=10**9, checkpointer=checkpointer)
    with pytest.raises(kd.ckpts.CheckpointError, match=r"Could not save .*ckpt_2"):
        trainer.train()
    status = json.loads((tmp_path / "status.json").read_text())
    assert status["state"] == "error" and "Could not save" in status["error"]
