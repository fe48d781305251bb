"""The peak resident memory of a run, and of one ten times longer, each in a fresh process.

Run it with `python -m benchmarks.memory`. The runs log, evaluate and save as they go.
"""

import contextlib
import pathlib
import subprocess
import sys
import tempfile
import time

import psutil

CONFIG = pathlib.Path(__file__).parents[1] / "configs" / "digits.py"
STEPS = 3000
RUN = """
import sys
from kauldron_lite import kd, konfig

config, workdir, steps = sys.argv[1:]
changes = {"workdir": workdir, "num_train_steps": int(steps), "evals.eval.run.n": 250}
trainer = konfig.resolve(konfig.ConfigFile(config).build(changes))
checkpointer = kd.ckpts.Checkpointer(save_interval_steps=250)
trainer.replace(log_metrics_every=10, checkpointer=checkpointer).train()
"""


def peak_megabytes(*arguments):
    """Of a fresh Python. Sampled from outside, since the system's peak starts at the parent's."""
    command, peak = [sys.executable, *map(str, arguments)], 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.ZombieProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e6


def train_or_report(train, measure):
    """The command line of a module that starts itself with a path, to train on it."""
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        for name, megabytes in measure().items():
            print(f"{name:28} {megabytes:6.0f}")


def measure() -> dict[str, float]:
    """The peak in MB for each length."""
    peaks = {}
    for steps in STEPS, 10 * STEPS:
        with tempfile.TemporaryDirectory() as workdir:
            peaks[f"{steps:,} steps"] = peak_megabytes("-c", RUN, CONFIG, workdir, steps)
    return peaks


if __name__ == "__main__":
    for name, megabytes in measure().items():
        print(f"{name:>12} peak at {megabytes:.0f} MB")
