"""Two launchers on one sweep. A point's training is only its files here."""

import concurrent.futures
import threading

from kauldron_lite import launch
from kauldron_lite.cli._config_flags import resolve_trainer
from kauldron_lite.launch._points import Grid, Queue
from kauldron_lite.launch._progress import Progress
from kauldron_lite.loop import Workdir


def launcher(runs, train):
    grid = Grid(runs)
    queue = Queue(grid, Progress(len(runs), are_points_quiet=True), signals=[])
    return lambda: queue.work(train) or {x.run.point["seed"]: x.status for x in grid.outcomes}


def finish(run):
    run.workdir.mkdir(exist_ok=True)
    Workdir(run.workdir).write_status("finished", step=4)
    (run.workdir / "config.json").write_text(run.config)
    (run.workdir / "train_complete.txt").touch()


def test_a_second_launcher_trains_no_point_twice():
    runs = launch.plan("line.py", {}, ["seed=[0, 1, 2, 3]"], resolve_trainer)
    trained, both_at_work = [], threading.Barrier(2, timeout=60)

    def train(run, _):
        trained.append(seed := run.point["seed"])
        if seed in ("0", "1"):
            both_at_work.wait()
        return "A bug." if seed == "1" else finish(run)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        ends = list(pool.map(lambda work: work(), [launcher(runs, train) for _ in range(2)]))
    assert sorted(trained) == ["0", "1", "2", "3"]
    assert ends == [{"0": "finished", "1": "failed", "2": "finished", "3": "finished"}] * 2


def test_a_trainer_that_has_outlived_its_launcher_is_waited_for():
    runs = launch.plan("line.py", {}, ["seed=[0, 1]"], resolve_trainer)
    (orphan := Workdir(runs[0].workdir)).lock()

    def train(run, _):
        assert run is runs[1]
        finish(run), finish(runs[0]), orphan.unlock()

    assert launcher(runs, train)() == {"1": "finished", "0": "finished"}
