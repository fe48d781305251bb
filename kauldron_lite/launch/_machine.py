"""Runs a sweep or a search on this machine: in workers, or else in processes for each point."""

import concurrent.futures
import contextlib
import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence

from kauldron_lite._errors import UserError
from kauldron_lite._tpus import takes_tpu
from kauldron_lite.launch._local import count_devices, noting_signals, supervise
from kauldron_lite.launch._plan import Planner, Run
from kauldron_lite.launch._points import Grid, Pruner, Queue, is_finished
from kauldron_lite.launch._progress import Progress
from kauldron_lite.launch._ranges import read_flags
from kauldron_lite.launch._search import Goal, Search
from kauldron_lite.launch._worker import Worker


def run_here(runs: Sequence[Run], num_processes: int, workers: int | None = None) -> int:
    """Carries out every run, also after a failure. Returns an exit status."""
    grid = Grid(runs)
    with noting_signals() as signals:
        work_through(grid, num_processes, workers, signals)
    if signals:
        return 128 + signals[0]
    if runs[0].point is not None:
        print(f"To compare them: kauldron-lite compare {shlex.quote(str(runs[0].workdir.parent))}")
    if failed := [f"  {x.run.workdir}" for x in grid.outcomes if x.status == "failed"]:
        print(f"{len(failed)} of {len(runs)} runs failed:", *failed, sep="\n", file=sys.stderr)
    return 1 if failed else 0


def search_here(
    planner: Planner,
    ranges: Sequence[str],
    goal: Goal,
    num_processes: int,
    workers: int | None,
    *,
    dry_run: bool,
) -> int:
    """Searches, and prints the best point with the command that trains it. Returns a status."""
    search = Search(planner, read_flags(ranges), goal)
    require_workers(search.samples, num_processes, workers)
    if dry_run:
        print(f"{goal.trials} trial(s) here, such as:", *search.samples, sep="\n")
        return 0
    with search.opened(), noting_signals() as signals:
        work_through(search, num_processes, workers, signals)
    if signals:
        return 128 + signals[0]
    best = search.report().run
    # Beside the search, so that a longer run of it is not taken for one of its trials.
    folder = search.folder.resolve() if search.folder.name in ("", "..") else search.folder
    workdir = folder.with_name(f"{folder.name}_best") / best.workdir.name
    recipe = planner.recipe(best.point or {})
    recipe.texts["workdir"] = str(workdir)
    print(f"To train it: {shlex.join(['kauldron-lite', 'train', *recipe.flags()])}")
    return 0


def work_through(grid: Grid, num_processes: int, workers: int | None, signals: list[int]) -> None:
    """Returns when each point has ended, or a signal has ended those in training.

    `workers` is by default one for each GPU. With 0, each point has a process of its own.
    """

    def fits_a_worker(run: Run) -> bool:
        return workers != 0 and _fits_a_worker(run, num_processes)

    def work(share: dict[str, str]) -> None:
        def train(run: Run, pruner: Pruner | None) -> str | None:
            if fits_a_worker(run):
                return worker.train(run, pruner)
            worker.close()
            return None if supervise(run, num_processes, signals) else "A process has failed."

        with contextlib.closing(Worker(share, signals, quiet=len(shares) > 1)) as worker:
            queue.work(train)

    has_work = isinstance(grid, Search) or not all(map(is_finished, grid.samples))
    can_share = has_work and all(map(fits_a_worker, grid.samples))
    shares = share_devices(grid.samples, workers) if can_share else [{}]
    progress = Progress(grid.size, are_points_quiet=len(shares) > 1)
    queue = Queue(grid, progress, signals)
    with progress.shown(), concurrent.futures.ThreadPoolExecutor(len(shares)) as pool:
        futures = [pool.submit(work, share) for share in shares]
        while concurrent.futures.wait(futures, timeout=0.1).not_done:
            pass  # Python runs a signal's handler only when this thread wakes.
        for future in futures:
            future.result()
    if grid.samples[0].point is not None and grid.outcomes:
        progress.say(progress.summary())


def require_workers(runs: Sequence[Run], num_processes: int, workers: int | None) -> None:
    """Refuses several workers for runs that cannot have them."""
    if (workers or 1) > 1 and not all(_fits_a_worker(run, num_processes) for run in runs):
        raise UserError(
            f"--workers={workers} is for the points of a sweep that take one process each, with no "
            "standalone evaluators, and not on Windows. These run one after another."
        )


def share_devices(runs: Sequence[Run], count: int | None) -> list[dict[str, str]]:
    """The variables that give each worker its GPUs."""
    env = runs[0].env
    if takes_tpu(env):
        if (count or 1) > 1:
            raise UserError(f"{count} workers cannot share a TPU. Leave out --workers.")
        return [{}]
    if count is None and any(
        x.has_sharding or x.job.env_vars != runs[0].job.env_vars for x in runs
    ):
        count = 1  # Their configs speak of the whole machine.
    if count == 1 or not (gpus := _visible_gpus(env)):
        return [{}] * (count or 1)
    count = count or len(gpus)
    if count % len(gpus) and len(gpus) % count:
        raise UserError(f"{count} workers cannot share {len(gpus)} GPUs evenly.")
    each = max(len(gpus) // count, 1)
    # By default JAX would claim most of a GPU's memory.
    sparing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if count > len(gpus) else {}
    starts = (index * each % len(gpus) for index in range(count))
    return [sparing | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[i : i + each])} for i in starts]


def _visible_gpus(env: dict[str, str]) -> list[str]:
    if env.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("jax_plugins"):
        return []
    platform, count = count_devices(env)
    named = (
        env["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in env else range(count)
    )
    return [str(gpu).strip() for gpu in named][:count] if platform == "gpu" else []


def _fits_a_worker(run: Run, num_processes: int) -> bool:
    is_alone = num_processes == 1 and not run.watch and "KAULDRON_LITE_COORDINATOR" not in run.env
    return is_alone and run.point is not None and os.name == "posix"
