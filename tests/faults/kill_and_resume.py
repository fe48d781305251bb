"""Kills a run with SIGKILL at seeded random moments, and compares it with an unbroken one.

    python -m tests.faults.kill_and_resume --kills=50

The run has spikes, which a guard refuses, and two rewinds in every 500 steps.
Each launch is the command line's `train` in a process of its own. To be quick, the processes are
forked from a server that has done the imports, and share JAX's compilation cache.
"""

import argparse
import collections
import json
import multiprocessing
import os
import pathlib
import random
import signal
import socket
import sys
import tempfile
import threading
import time

import jax
import tqdm
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from kauldron_lite import cli, kd, konfig

CONFIG = pathlib.Path(__file__).with_name("config.py")
STEPS_A_KILL = 100
KILLS_A_RUN = 50  # More take further runs, since each launch reads all the logs so far.
STEPS_TO_SPARE = 900  # So that the run cannot end before its last kill.

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["kauldron_lite.train", "orbax.checkpoint", EventFileLoader.__module__]
)


class Launch:
    """A running `kauldron-lite train`. Its output goes to `<workdir>.log`."""

    def __init__(self, workdir, *flags, cache, kind="calm", processes=1):
        self.workdir, self.log = workdir, workdir.with_suffix(".log")
        argv = ["train", f"--cfg={CONFIG}:{kind}", f"--cfg.workdir={workdir}", *flags]
        argv += ["--cfg.sharding.devices=None"] * (processes > 1)
        logs = [self.log, *(workdir.with_suffix(f".log{i}") for i in range(1, processes))]
        self.process, *self.others = everyone = [
            _context.Process(target=_run, args=(argv, log, cache, env), daemon=True)
            for log, env in zip(logs, _environments(processes), strict=True)
        ]
        for process in everyone:
            process.start()

    def wait_until(self, condition):
        while not condition():
            assert self.process.is_alive(), f"The run has ended:\n{self.log.read_text()}"
            time.sleep(0.003)

    def has_lock(self):
        return f"process {self.process.pid} " in self._read(".lock_holder")

    def has_started(self):
        return f'"pid": {self.process.pid},' in self._read("status.json")

    def wait_for_step(self, step):
        """Returns once this launch has logged `step` or a later one."""
        self.wait_until(self.has_started)
        target = max(step, self._last_row() + 1)
        self.wait_until(lambda: self._last_row() >= target)

    def send(self, number):
        for process in (self.process, *self.others):
            os.kill(process.pid, number)

    def status(self):
        """Waits for the exit status."""
        for process in (self.process, *self.others):
            process.join()
        return self.process.exitcode

    def _last_row(self):
        if not (path := self.workdir / "train/metrics.jsonl").exists():
            return 0
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2000, 0))
            lines = file.read().split(b"\n")[-2:-1]
        return json.loads(lines[0])["step"] if lines else 0

    def _read(self, name):
        return (self.workdir / name).read_text() if (self.workdir / name).exists() else ""


def _environments(processes):
    if processes == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "CPU_DEVICES": 1}
    places = ({"NUM_PROCESSES": processes, "PROCESS_ID": i} for i in range(processes))
    return [{f"KAULDRON_LITE_{k}": str(v) for k, v in (shared | x).items()} for x in places]


def _run(argv, log, cache, env):
    os.environ.update(env)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    tqdm.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a kill would leak.
    sys.exit(cli.main(argv))


def kill(launch, step, rng):
    """Kills a launch while it starts, soon after `step`, or in the next save or rewind."""
    aim = rng.choice(["start", "step", "step", "save", "save", "rewind"])
    if aim == "start":
        launch.wait_until(launch.has_lock)
        moment = time.monotonic() + rng.uniform(0, 1)
        launch.wait_until(lambda: launch.has_started() or time.monotonic() > moment)
    elif aim == "rewind":
        launch.wait_for_step(step)
        folder = (
            launch.workdir / f"checkpoints/abandoned_{len(record(launch.workdir)['rewinds']) + 1}"
        )
        launch.wait_until(folder.exists)
        time.sleep(rng.uniform(0, 0.03))
    else:
        launch.wait_for_step(step)
        launch.wait_until(lambda: aim == "step" or _unfinished(launch.workdir))
        time.sleep(rng.uniform(0, 0.03))
    launch.send(signal.SIGKILL)
    assert launch.status() == -signal.SIGKILL, launch.log.read_text()


def record(workdir):
    path = workdir / "recovery.json"
    return json.loads(path.read_text()) if path.exists() else {"rewinds": [], "is_rewinding": False}


def _unfinished(workdir):
    return set(workdir.glob("checkpoints/tmp_*"))


def where_it_fell(launch, unfinished_before):
    """Tells from what a killed launch has left."""
    left = record(launch.workdir)
    if left["is_rewinding"]:
        return "in a rewind, setting checkpoints aside"
    if (launch.workdir / f"checkpoints/abandoned_{len(left['rewinds']) + 1}").exists():
        return "in a rewind, before it was committed"
    if "Rewound" in "".join(launch.log.read_text().splitlines()[-1:]):
        return "in a rewind, restoring"
    if not (folders := _unfinished(launch.workdir) - unfinished_before):
        return "in training" if "train: step" in launch.log.read_text() else "in start-up"
    manifests = launch.workdir.glob("checkpoints/ckpt_*/manifest.json")
    committed = max((path.stat().st_mtime for path in manifests), default=0)
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    is_writing = any(path.stat().st_mtime > committed for path in files)
    return "in a save, with files written" if is_writing else "opening a save or deleting one"


def logs(workdir):
    """Every row of metrics.jsonl and every value for TensorBoard, in order, less the timings."""
    found = {}
    for folder in (workdir / "train", workdir / "eval"):
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        rows = [{k: v for k, v in json.loads(x).items() if "perf_stats" not in k} for x in lines]
        files = sorted(folder.glob("events.*"))
        events = (event for file in files for event in EventFileLoader(str(file)).Load())
        values = [
            (event.step, value.tag, "perf_stats" in value.tag or value.tensor.SerializeToString())
            for event in events
            for value in event.summary.value
        ]
        assert rows and len({value[:2] for value in values}) == len(values) > 0
        found[folder.name] = rows, values
    return found


def decisions(workdir):
    """The record, less the checkpoint by which a rewind went, and the order that follows from it.

    A kill between a save and the deletion of an old checkpoint leaves a nearer one to go by.
    """
    saved = record(workdir)
    refusals = sorted(saved.get("refusals", []), key=lambda x: tuple(x.values()))
    return [saved["is_rewinding"], *(x | {"checkpoint": None} for x in saved["rewinds"]), *refusals]


def assert_same_run(workdir, unbroken):
    """The whole state has the same bits, and the logs and the history are equal."""
    specs = konfig.resolve(konfig.ConfigFile(str(CONFIG)).build({})).state_specs
    ours, theirs = (kd.ckpts.Checkpointer(workdir=folder) for folder in (workdir, unbroken))
    states = jax.device_get((ours.restore(specs), theirs.restore(specs)))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), *states))
    assert ours.read_progress()["loop"]["callbacks"] == theirs.read_progress()["loop"]["callbacks"]
    assert logs(workdir) == logs(unbroken)
    for ours, theirs in zip(decisions(workdir), decisions(unbroken), strict=True):
        assert ours == theirs, f"{ours} != {theirs}"
    assert not _unfinished(workdir)


def kill_and_resume(folder, kills, seed, cache, processes=1):
    """Returns how many kills fell where. Raises if the run then differs from an unbroken one."""
    rng, places = random.Random(seed), collections.Counter()
    steps, unbroken = min(kills, KILLS_A_RUN) * STEPS_A_KILL, folder / "unbroken"
    length = f"--cfg.num_train_steps={steps + STEPS_TO_SPARE}"

    def start(workdir):
        return Launch(workdir, length, cache=cache, kind="troubled", processes=processes)

    def finish(workdir):
        launch = start(workdir)
        assert launch.status() == 0, launch.log.read_text()

    finish(unbroken)
    refusals, rewinds = (record(unbroken)[key] for key in ("refusals", "rewinds"))
    assert {x["by_guard"] for x in rewinds} == {False, True}
    assert not all(x["is_abandoned"] for x in refusals)
    print(f"The run has {len(refusals)} refused updates and {len(rewinds)} rewinds.", flush=True)
    for done in range(0, kills, KILLS_A_RUN):
        broken = folder / f"broken_{done}"
        for step in sorted(rng.sample(range(steps), min(kills - done, KILLS_A_RUN))):
            before, launch = _unfinished(broken), start(broken)
            kill(launch, step, rng)
            places[where_it_fell(launch, before)] += 1
        finish(broken)
        assert_same_run(broken, unbroken)
        print(f"{places.total()} kills so far: {dict(places)}", flush=True)
    return places


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        places = kill_and_resume(folder, args.kills, args.seed, folder / "cache", args.processes)
    for place, count in places.most_common():
        print(f"{count:3} {place}")
    print(f"After {args.kills} kills, the weights and the logs are those of an unbroken run.")


if __name__ == "__main__":
    main()
