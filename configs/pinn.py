"""A physics-informed network in Equinox, trained with Adam and then L-BFGS.

It solves the damped oscillator u'' + 2 u' + 37 u = 0 with u(0) = 1 and u'(0) = -1 for t from 0
to 2. Training sees only the equation. Evaluation compares with the solution, exp(-t) cos(6 t).
"""

import functools

import jax
import numpy as np
from equinox import Module

from kauldron_lite import konfig

with konfig.imports():
    import equinox as eqx
    import optax
    from jax import numpy as jnp
    from jax import random

    from kauldron_lite import kd


def get_config():
    cfg = kd.train.Trainer(seed=0, num_train_steps=3000)
    # Every step takes all the points, since L-BFGS needs the same loss each time.
    cfg.train_ds = kd.data.InMemoryPipeline(loader=functools.partial(grid, 128), batch_size=128)
    cfg.eval_ds = kd.data.InMemoryPipeline(loader=functools.partial(grid, 1000), batch_size=1000)
    network = eqx.nn.MLP(
        "scalar",
        "scalar",
        width_size=32,
        depth=2,
        activation=jnp.tanh,
        key=random.key(cfg.ref.seed),
    )
    cfg.model = kd.nn.ExternalModule(model=Oscillator(network), keys="batch.t", per_example=True)
    cfg.train_losses = {
        "equation": kd.losses.Value(values="preds.equation", weight=0.01),
        "start": kd.losses.Value(values="preds.start"),
    }
    cfg.optimizer = kd.optim.switch_at(1000, before=optax.adam(3e-3), after=optax.lbfgs())
    error = kd.losses.L2(preds="preds.u", targets="batch.solution")
    cfg.evals = {"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(500), losses={"error": error})}
    return cfg


def grid(count):
    t = np.linspace(0, 2, count, dtype=np.float32)
    return {"t": t, "solution": np.exp(-t) * np.cos(6 * t)}


class Oscillator(Module):
    u: Module

    def __call__(self, t):
        u, du = self.u, jax.grad(self.u)
        return {
            "u": u(t),
            "equation": (jax.grad(du)(t) + 2 * du(t) + 37 * u(t)) ** 2,
            "start": (u(0.0) - 1) ** 2 + (du(0.0) + 1) ** 2,
        }
