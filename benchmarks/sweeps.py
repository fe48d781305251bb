"""Sweeps of the digits, 300 steps a point, from the command line and with nothing cached."""

import collections
import functools
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

from benchmarks.start import DATA, ROOT

RATES = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
SEEDS = [0, 1, 2]
STEPS, TRIALS, ROUNDS = 300, 15, 3
LOSS = "eval/losses/total"
CONFIG = ROOT / "configs/digits.py"

# As fast as one would write it: the rate is an argument, so it compiles once. It evaluates before
# and after as we do, and neither logs nor saves.
BY_HAND = f"""
import flax.linen as nn, jax, optax, optuna
{DATA}
class Model(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.Dense(10)(nn.Dropout(0.2)(nn.relu(nn.Dense(128)(x)), not training))

model = Model()

def optimizer(lr):
    return optax.adamw(lambda step: lr * optax.cosine_decay_schedule(1.0, {STEPS})(step))

@jax.jit
def init(key):
    params = model.init(key, x[:64], False)
    return params, optimizer(1.0).init(params)

def loss(params, x, y, key=None):
    rngs = None if key is None else dict(dropout=key)
    logits = model.apply(params, x, key is not None, rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

@jax.jit
def update(params, opt_state, x, y, key, lr):
    key, own = jax.random.split(key)
    updates, opt_state = optimizer(lr).update(jax.grad(loss)(params, x, y, own), opt_state, params)
    return optax.apply_updates(params, updates), opt_state, key

evaluate = jax.jit(lambda params: loss(params, x[1442:], y[1442:]))

def objective(trial):
    lr, seed = trial.suggest_float("lr", 0, 1), trial.suggest_int("seed", 0, 9)
    params, opt_state = init(key := jax.random.key(seed))
    trial.report(float(evaluate(params)), 0)
    for rows in np.random.default_rng(seed).integers(1442, size=({STEPS}, 64)):
        params, opt_state, key = update(params, opt_state, x[rows], y[rows], key, lr)
    return float(evaluate(params))

optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(sampler=optuna.samplers.GridSampler(dict(lr={RATES}, seed={SEEDS})))
study.optimize(objective)
assert len(study.trials) == {len(RATES) * len(SEEDS)} and study.best_value < 0.5, study.best_value
"""


# Added to the config file, to note when each point begins and ends its training.
STOPWATCH = """
import time
from kauldron_lite.callbacks import Callback

class Stopwatch(Callback):
    def on_train_begin(self, ctx):
        with (ctx.workdir.parent / "laps").open("a") as file:
            print(time.perf_counter(), file=file)

    on_train_end = on_train_begin

def get_config(plain=get_config):
    cfg = plain()
    cfg.callbacks["stopwatch"] = Stopwatch()
    return cfg
"""


def command(verb, folder, *flags, config=CONFIG):
    return [
        *(sys.executable, "-c", "from kauldron_lite import cli; exit(cli.main())", verb),
        *(f"--cfg={config}", f"--cfg.num_train_steps={STEPS}", f"--cfg.workdir={folder}/runs"),
        *flags,
    ]


def grid(rates=RATES, seeds=SEEDS):
    return f"--sweep=aux.lr={rates}", f"--sweep=seed={seeds}"


def start(arguments, folder):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
    return psutil.Popen(arguments, env=env, cwd=ROOT, stdout=subprocess.DEVNULL)


def run(arguments, folder):
    if status := start(arguments, folder).wait():
        raise RuntimeError(f"Status {status} from {arguments}")


def seconds(make_command):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run(make_command(folder), folder)
        return time.perf_counter() - began


def seconds_of_a_point():
    """What a further point takes in its worker, and what its steps, evaluations and save take.

    Both come from the same points, since the speed of a disk or a shared core drifts.
    """
    with tempfile.TemporaryDirectory() as folder:
        (config := pathlib.Path(folder, "timed.py")).write_text(CONFIG.read_text() + STOPWATCH)
        run(command("launch", folder, *grid(), config=config), folder)
        begins, ends = np.loadtxt(f"{folder}/runs/laps").reshape(-1, 2)[1:].T
    return np.diff(ends).mean(), (ends - begins)[1:].mean()


def seconds_to_plan():
    """What the launcher spends on a point before any trains."""
    from kauldron_lite import launch
    from kauldron_lite.cli._config_flags import resolve_trainer

    flags = [flag.removeprefix("--sweep=") for flag in grid()]
    launch.plan(str(CONFIG), {}, [], resolve_trainer)  # It imports.
    began = time.perf_counter()
    count = len(launch.plan(str(CONFIG), {}, flags, resolve_trainer))
    return (time.perf_counter() - began) / count


def time_rows(_in_own_process):
    """Each row is a title, an arm, its figure, and any figure of ours to divide by it."""
    arms = {
        "cold": functools.partial(command, "train"),
        "all": lambda folder: command("launch", folder, *grid()),
        "by hand": lambda folder: [sys.executable, "-c", BY_HAND],
    }
    times = [{name: seconds(arm) for name, arm in arms.items()} for _ in range(ROUNDS)]
    median = {name: statistics.median(x[name] for x in times) for name in arms}
    title = f"A sweep of {len(RATES) * len(SEEDS)} points"
    yield title, "ours", median["all"], "s"
    yield title, "one cold run", median["cold"], "s", median["all"], "<= 4"
    yield title, "Optuna, by hand", median["by hand"], "s", median["all"], None


def point_rows(in_own_process):
    """Of the round with the median ratio."""
    rounds = []
    for _ in range(ROUNDS):
        whole, work = seconds_of_a_point()
        planning = in_own_process("__import__('benchmarks.sweeps').sweeps.seconds_to_plan()")
        rounds.append((whole + planning, work))
    further, work = sorted(rounds, key=lambda x: x[0] / x[1])[ROUNDS // 2]
    yield "Each further point", "ours", further, "s"
    yield "Each further point", "steps, evals, save", work, "s", further, "<= 2"


def memory_rows(_in_own_process):
    """The largest resident size of the worker, while it trains two stretches of 240 points."""
    sizes = collections.defaultdict(int)
    with tempfile.TemporaryDirectory() as folder:
        launcher = start(command("launch", folder, *grid(seeds=list(range(30)))), folder)
        while launcher.poll() is None:
            time.sleep(0.5)
            if (done := len(list(pathlib.Path(folder).glob("runs/*/train_complete.txt")))) < 239:
                for worker in launcher.children():
                    sizes[done // 24] = max(sizes[done // 24], worker.memory_info().rss / 1e6)
    assert launcher.returncode == 0
    yield "Memory of a sweep's worker", "points 25 to 48", sizes[1], "MB"
    yield "Memory of a sweep's worker", "points 217 to 240", sizes[9], "MB", sizes[1], ">= 0.9"


def search_rows(_in_own_process):
    """The grid's best rate by its mean over the seeds, and the mean of the rate that is found."""
    from kauldron_lite.comparison import Comparison

    def launch(*flags):
        with tempfile.TemporaryDirectory() as folder:
            run(command("launch", folder, "--cfg.evals.eval.run.n=50", *flags), folder)
            return Comparison([f"{folder}/runs"], sort=LOSS, over=["seed"])

    whole = launch(*grid())
    span = f"--search=aux.lr=log({RATES[0]}, {RATES[-1]})"
    search = launch(span, f"--min={LOSS}", f"--trials={TRIALS}")
    rate = search.rows[0].runs[0].settings["aux.lr"]
    found = launch(*grid([rate]))
    steps = [sum(x.step for x in comparison.runs) for comparison in (search, whole)]
    yield "Steps to find a rate", "the search", steps[0], "steps"
    yield "Steps to find a rate", "the grid", steps[1], "steps", steps[0], "<= 1"
    ours, best, noise = found.lead.values[0], whole.lead.values[0], whole.lead.deviations[0]
    yield "Its test loss over three seeds", f"search: {rate}", ours, ""
    yield "Its test loss over three seeds", f"grid: {whole.settings[0].values[0]}", best, ""
    yield "Its test loss over three seeds", "that + deviation", best + noise, "", ours, "<= 1"


PARTS = {
    "sweep": time_rows,
    "sweep_point": point_rows,
    "sweep_memory": memory_rows,
    "search": search_rows,
}
