"""Hands runs to Slurm in jobs, which queue again when they are told to make way."""

import itertools
import os
import pathlib
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kauldron_lite._errors import UserError, import_extra
from kauldron_lite._paths import is_remote
from kauldron_lite.launch._local import noting_signals, supervise
from kauldron_lite.launch._machine import work_through
from kauldron_lite.launch._plan import Run
from kauldron_lite.launch._points import Grid, is_finished
from kauldron_lite.launch._sweep import digest
from kauldron_lite.loop import Workdir


def submit(
    runs: Sequence[Run],
    num_processes: int,
    logs: str,
    *,
    dry_run: bool,
    points_per_job: int = 1,
    workers: int | None = None,
) -> None:
    """Submits the jobs that are not finished, queued or running. No shell sees their commands."""
    if is_remote(logs):
        raise UserError(f"Slurm cannot write to {logs}. Give --slurm_logs a shared folder.")
    folder = pathlib.Path(logs).expanduser().absolute()
    if re.search(r"[%\\\n]", folder.as_posix()):
        raise UserError(f"Slurm would misread the path {folder}. Choose other --slurm_logs.")
    requests = [(batch, _sbatch_options(*batch)) for batch in _batches(runs, points_per_job)]
    if dry_run:
        print(f"{len(runs)} run(s) on Slurm, each in {num_processes} process(es) a node:")
        for batch, options in requests:
            flags = (f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items())
            print(*batch, " ".join(["  sbatch:", *flags]), sep="\n")
        return
    submitit = import_extra("submitit", extra="slurm")
    queue = _call("squeue", "--me", "--all", "--noheader", "--format=%j").splitlines()
    for batch, options in requests:
        name = f"{batch[0].workdir}" + f" with {len(batch) - 1} more" * (len(batch) > 1)
        if all(map(is_finished, batch)):
            print(f"{name} is already finished.")
            continue
        if options["job-name"] in queue:
            print(f"{name} is already queued or running.")
            continue
        executor = submitit.SlurmExecutor(folder)
        # Spelt as submitit's own, so that they take the place of its defaults.
        spelt = {name.replace("-", "_"): value for name, value in options.items()}
        # Some versions of srun do not inherit this one.
        cpus = [f"--{name}={options[name]}" for name in options if name == "cpus-per-task"]
        executor.update_parameters(
            stderr_to_stdout=True, additional_parameters=spelt, srun_args=cpus
        )
        try:
            job = executor.submit(_be_job, batch, num_processes, workers)
        except submitit.core.utils.FailedJobError:
            raise UserError(f"Slurm refused {name}, for the reason above.") from None
        print(f"{name} is job {job.job_id}, with its output in {job.paths.stdout}", flush=True)


def _batches(runs: Sequence[Run], size: int) -> Iterator[Sequence[Run]]:
    """Neighbours that ask for the same. Finished ones stay in, so that jobs keep their names."""
    for job, group in itertools.groupby(runs, lambda run: run.job):
        if job.nodes > 1 and size > 1:
            raise UserError(f"--points_per_job is for jobs of one node, not of {job.nodes}.")
        alike = list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _sbatch_options(run: Run, *others: Run) -> dict[str, Any]:
    job, where = run.job, "\n".join(str(x.workdir.resolve()) for x in (run, *others))
    gpus = re.fullmatch(r"(?:gpu|([\w.-]+))(?:=([1-9]\d*))?", str(job.platform or "cpu"))
    if not gpus:
        raise UserError(
            f"xm_job.platform is like 'h100=4', 'gpu=4' or 'cpu', not {job.platform!r}."
        )
    kind, count = gpus[1], gpus[2] or "1"
    fixed = {
        # The name is how a later launch knows the job of these workdirs.
        "job-name": re.sub(r"[^\w.=,+-]", "_", run.workdir.name, flags=re.ASCII)[:40]
        + f"~{digest(where)}",
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "requeue": True,
    }
    given = {name.replace("_", "-"): value for name, value in job.sbatch.items()}
    if taken := given.keys() & {*fixed, "array", "output", "ntasks"}:
        raise UserError(f"xm_job.sbatch cannot set {min(taken)}, which the launch decides.")
    options = fixed | {
        "time": job.minutes,
        "signal": "TERM@120",
        "cpus-per-task": job.cpus,
        "mem": job.memory,
        "partition": job.partition,
        "gpus-per-node": None if kind == "cpu" else f"{kind}:{count}" if kind else count,
    }
    options = {k: v for k, v in (options | given).items() if v is not None and v is not False}
    if bad := [name for name, value in options.items() if not f"{name}{value}".isprintable()]:
        raise UserError(f"The sbatch option {bad[0]!r} must be one line of text.")
    return options


def _be_job(runs: Sequence[Run], num_processes: int, workers: int | None = None) -> None:
    """What each node does. Pre-emption, the time limit and `scancel` all arrive as SIGTERM."""
    me = import_extra("submitit", extra="slurm").JobEnvironment()
    coordinator = f"{me.hostnames[0]}:{20_000 + int(me.job_id) % 10_000}" * (me.num_nodes > 1)
    began = time.time()
    with noting_signals() as signals:
        if len(runs) == 1:
            is_done = supervise(
                runs[0], num_processes, signals, node=me.node, coordinator=coordinator
            )
            failed = [] if is_done else runs
        else:
            work_through(grid := Grid(runs), num_processes, workers, signals)
            failed = runs if signals else [x.run for x in grid.outcomes if x.status == "failed"]
        if not failed:
            return
        statuses = (Workdir(run.workdir).status() or {} for run in failed)  # Any node can read it.
        if not (signals or any("stalled" in x and x["updated"] >= began for x in statuses)):
            raise SystemExit("\n".join(f"The run in {run.workdir} has failed." for run in failed))
        # A job that no longer counts as running was cancelled, or Slurm itself is requeuing it.
        if me.node or _call("squeue", "--noheader", "--format=%T", "-j", me.job_id) != "RUNNING":
            return
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= runs[0].job.max_requeues:
            raise SystemExit("The job has used up xm_job.max_requeues. Launch again to resume.")
        _call("scontrol", "requeue", me.job_id)


def _call(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except FileNotFoundError:
        raise UserError(f"--slurm needs Slurm's {command[0]}, which is not on the PATH.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(f"{command[0]} has failed: {error.stderr.strip()}") from None
