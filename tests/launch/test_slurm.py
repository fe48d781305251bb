"""Slurm's commands are small scripts here, and submitit's local executor runs the job."""

import contextlib
import os
import pathlib

import pytest

from kauldron_lite import cli, launch
from kauldron_lite.launch import _slurm

submitit = pytest.importorskip("submitit")

SAVES_ON_SIGTERM = """
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), note("saved"), sys.exit(143)))
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(50)
"""


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """The file that `squeue` prints."""
    for name, script in {"squeue": "cat queue", "scontrol": 'echo "$@" >> notes'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "queue").touch()
    return tmp_path / "queue"


def test_a_dry_run_shows_the_resources(capsys):
    fields = ["platform=h100=4", "nodes=2", "cpus=8", "memory=64G", "minutes=30", "partition=long"]
    flags = [f"--cfg.xm_job.{field}" for field in [*fields, "sbatch={'mail_type': 'END'}"]]
    assert cli.main(["launch", "--cfg=line.py", "--slurm", "--dry_run", *flags]) == 0
    assert capsys.readouterr().out.endswith(
        "--nodes=2 --ntasks-per-node=1 --requeue --time=30 --signal=TERM@120 --cpus-per-task=8 "
        "--mem=64G --partition=long --gpus-per-node=h100:4 --mail-type=END\n"
    )
    assert not pathlib.Path("runs").exists()


def test_a_run_is_submitted_unless_it_is_in_the_queue(scripted, notes, queue, monkeypatch, capsys):
    jobs = []

    class Executor(submitit.LocalExecutor):
        def submit(self, *args):
            jobs.append(super().submit(*args))
            return jobs[-1]

    monkeypatch.setattr(submitit, "SlurmExecutor", Executor)
    text = "a b 'c' \"d\" $HOME %j"
    queued, new = (scripted("note(sys.argv[2])", name=name, args=[text]) for name in ("a b", "%j"))
    queue.write_text(f"other\n{_slurm._sbatch_options(queued)['job-name']}\n")
    launch.submit([queued, new], 1, "the $logs", dry_run=False)
    (job,) = jobs
    assert job.result() is None
    job._process.wait()
    assert notes() == [text]
    assert "a b is already queued or running." in capsys.readouterr().out


def test_a_job_takes_several_points_and_goes_on_after_a_failure(
    scripted, notes, queue, monkeypatch, capsys
):
    flags = ["--cfg=line.py", "--slurm", "--dry_run", "--points_per_job=2"]
    assert cli.main(["launch", *flags, "--sweep=xm_job.cpus=[1, 2]", "--sweep=seed=[0, 1, 2]"]) == 0
    *jobs, _ = capsys.readouterr().out.split("sbatch:")
    assert [job.count("  train: ") for job in jobs] == [2, 1, 2, 1]

    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    broken, sound = scripted("sys.exit(1)", name="broken"), scripted("note('sound')")
    with pytest.raises(SystemExit, match=r"^The run in \S+broken has failed.$"):
        _slurm._be_job([broken, sound], 1)
    queue.write_text("RUNNING\n")
    _slurm._be_job([scripted(SAVES_ON_SIGTERM), sound], 1)
    assert notes() == ["sound", "saved", "requeue 7"]


STALLS = """
import json
status = dict(state="stalled", stalled="", step=1, host="", pid=1, updated=time.time())
marker.with_name("status.json").write_text(json.dumps(status))
sys.exit(75)
"""


@pytest.mark.parametrize(
    ("script", "state", "restarts", "expected", "complaint"),
    [
        (SAVES_ON_SIGTERM, "RUNNING", 1, ["saved", "requeue 7"], None),
        (SAVES_ON_SIGTERM, "COMPLETING", 0, ["saved"], None),
        (SAVES_ON_SIGTERM, "RUNNING", 2, ["saved"], "used up xm_job.max_requeues"),
        ("note('broken'); sys.exit(1)", "RUNNING", 0, ["broken"], "has failed"),
        (STALLS, "RUNNING", 0, ["requeue 7"], None),
    ],
    ids=["warned", "cancelled", "warned too often", "failed", "stalled"],
)
def test_a_job_requeues_only_when_warned_and_after_the_save(
    script, state, restarts, expected, complaint, scripted, notes, queue, monkeypatch
):
    queue.write_text(f"{state}\n")
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    with pytest.raises(SystemExit, match=complaint) if complaint else contextlib.nullcontext():
        _slurm._be_job([scripted(script, max_requeues=2)], 1)
    assert notes() == expected
