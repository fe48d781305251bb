"""LoRA on SmolLM2-135M beside PEFT: tokens a second, peak memory and seconds to the first step.

Each arm is a script in a process of its own. It prints a line after its first step, and then one
for each round that it is asked for.
"""

import contextlib
import dataclasses
import json
import resource
import sys
import tempfile
import time

import numpy as np

from benchmarks import speed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, RANK, ALPHA, LEARNING_RATE = ("q_proj", "v_proj"), 8, 16, 1e-3
LAUNCHES, ROUNDS = 3, 5


@dataclasses.dataclass(frozen=True)
class Work:
    batch_size: int
    length: int
    precision: str
    steps: int  # In a round

    def tokens(self):
        return np.random.default_rng(0).integers(49152, size=(self.batch_size, self.length + 1))


WORK = {"cpu": Work(2, 256, "float32", 3), "gpu": Work(8, 1024, "bfloat16", 30)}


@dataclasses.dataclass
class Result:
    starts: list[float] = dataclasses.field(default_factory=list)  # The first, then the others
    rates: list[float] = dataclasses.field(default_factory=list)
    first_loss: float = 0.0
    peak_bytes: int = 0


def report(loss, seconds, device_peak):
    """In an arm: tells of a round, and waits. Returns whether another is wanted."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = device_peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    answer = {"loss": float(loss), "seconds": seconds, "peak": peak}
    print(json.dumps(answer), file=sys.__stdout__, flush=True)
    return bool(sys.stdin.readline())


def measure(device: str) -> dict[str, Result]:
    """The result of each arm that is installed. One whose loss does not fall is an error."""
    pythons = {"ours": sys.executable, "PEFT": speed.python_with("peft", "torch")}
    results, work = {arm: Result() for arm in pythons if pythons[arm]}, WORK[device]
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        env = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        asks = {}
        for _ in range(LAUNCHES):  # The first fills the cache, and the last stays for the rounds.
            stack.close()
            for arm, result in results.items():
                command = [pythons[arm], "-m", f"benchmarks.arms.lora_{arm.lower()}", device]
                start = time.perf_counter()
                asks[arm] = stack.enter_context(speed.worker(command, None, **env))
                answer = asks[arm](is_first=True)
                result.starts.append(time.perf_counter() - start)
                result.first_loss = answer["loss"]
                result.peak_bytes = max(result.peak_bytes, answer["peak"])
        for _ in range(ROUNDS):
            for arm, result in results.items():
                answer = asks[arm]()
                if not answer["loss"] < result.first_loss:
                    raise RuntimeError(f"The loss of {arm} has not fallen.")
                result.rates.append(work.steps * work.batch_size * work.length / answer["seconds"])
                result.peak_bytes = max(result.peak_bytes, answer["peak"])
    if np.ptp(losses := [result.first_loss for result in results.values()]) > 0.1:
        raise RuntimeError(f"The arms do other work: their first losses are {losses}.")
    return results
