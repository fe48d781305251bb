"""Seeds and hyperparameters are arguments of the compiled step."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite.step._numbers import NUMBERS, Lifter, Numbers
from tests import toys


def point(seed, rate, warmup, weight, **fields):
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, warmup, 12)
    defaults = {
        "seed": seed,
        "model": toys.Mlp(dropout=0.25),
        "schedules": {"lr": schedule},
        "optimizer": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)),
        "train_losses": {
            "xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**toys.KEYS, weight=weight)
        },
    }
    return toys.trainer(**defaults | fields)


def by_plain_steps(trainer):
    """`TrainStep.step` has the numbers as constants."""
    state = trainer.init_state()
    for _, batch in zip(range(trainer.num_train_steps), trainer.train_ds, strict=False):
        state, aux = trainer.trainstep.step(state, batch, return_losses=True)
    return state, aux


def test_two_points_of_a_sweep_compile_the_step_once_and_each_has_its_own_numbers(
    compiled, tmp_path
):
    points = [point(0, 0.01, 2, 1.0), point(2**32 - 1, 0.03, 5, 0.25)]
    results = [x.replace(workdir=tmp_path / str(i)).train() for i, x in enumerate(points)]
    assert compiled.count("jit(_run)") == 1
    for i, (trainer, (state, aux)) in enumerate(zip(points, results, strict=True)):
        expected, expected_aux = by_plain_steps(trainer)
        toys.assert_close(state.params, expected.params)
        assert aux.scalars()["losses/xent"] == pytest.approx(expected_aux.scalars()["losses/xent"])
        assert aux.loss_states["xent"].parent == trainer.train_losses["xent"]
        rate = toys.rows(tmp_path / str(i))[-1]["schedules/lr"]
        assert rate == pytest.approx(trainer.schedules["lr"](9))


def test_a_run_gives_the_same_bits_whichever_run_compiled_its_step():
    jax.clear_caches()
    alone, _ = point(1, 0.03, 5, 0.25).train()
    jax.clear_caches()
    point(0, 0.01, 2, 1.0).train()
    toys.assert_same_bits(point(1, 0.03, 5, 0.25).train()[0], alone)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OwnStep(kd.train.TrainStep):
    def _step(self, state, batch):
        grads, context = self.backward(
            kd.train.Context.from_state_and_batch(state=state, batch=batch)
        )
        updates, opt_state = self.optimizer.update(grads, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state), context


def two_optimizers(rate):
    return {
        "optimizer": kd.contrib.train.multi_optimizer(xent=optax.sgd(rate)),
        "trainstep": kd.contrib.train.MultiTrainStep(),
    }


@pytest.mark.parametrize(
    "fields",
    [
        lambda _: {"num_microbatches": 2},
        lambda _: {"trainstep": OwnStep()},
        two_optimizers,
        lambda _: {"precision": kd.train.Precision("float32", param_dtype="bfloat16")},
    ],
    ids=["microbatches", "subclass", "multi_optimizer", "bfloat16_weights"],
)
def test_other_kinds_of_step_are_shared_too(fields, compiled):
    for seed, rate in enumerate([0.01, 0.03]):
        weight = optax.linear_schedule(rate, 1.0, 3 + seed)
        trainer = point(seed, rate, 2, weight, **fields(rate))
        state, _ = trainer.train()
    assert compiled.count("jit(_run)") == 1
    params = state.params, by_plain_steps(trainer)[0].params
    toys.assert_close(*jax.tree.map(np.float32, params))


@dataclasses.dataclass(frozen=True, kw_only=True)
class JittedLoss(kd.losses.SoftmaxCrossEntropyWithIntLabels):
    @functools.partial(jax.jit, static_argnums=0)
    def get_state(self, *args, **kwargs):
        return super().get_state(*args, **kwargs)


@functools.partial(jax.jit, static_argnums=0)
def noise(streams, step):
    return jax.random.normal(streams.train_rngs(step)["dropout"])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Unusual(kd.train.TrainStep):
    """Has a pair for its optimizer, changes a field when it is built, and jits on its streams."""

    shift: float = 1.0

    def __post_init__(self):
        object.__setattr__(self, "shift", self.shift / 2)

    def _init_optimizer(self, state):
        return state.replace(opt_state=optax.chain(*self.optimizer).init(state.params))

    def _optimize(self, grads, state, loss):
        return optax.chain(*self.optimizer).update(grads, state.opt_state)

    def _step(self, state, batch):
        x = batch["x"] + self.shift * noise(self.rng_streams, state.step)
        return super()._step(state, batch | {"x": x})


def test_unusual_subclasses_train_as_their_plain_steps_do():
    for seed in 0, 1:
        trainer = toys.trainer(
            seed=seed,
            trainstep=Unusual(optimizer=(optax.clip(1.0), optax.sgd(0.1))),
            train_losses={"xent": JittedLoss(**toys.KEYS, weight=0.5)},
        )
        toys.assert_close(trainer.train()[0].params, by_plain_steps(trainer)[0].params)


def test_what_a_run_returns_holds_nothing_of_the_trace():
    with jax.checking_leaks():
        _, aux = point(0, 0.01, 2, 0.5).train()
    assert pickle.loads(pickle.dumps(aux)).loss_states["xent"].parent.get_weight() == 0.5


def lifted(function, *args):
    """The result of `function` with its numbers as an argument, and the program's text."""
    numbers = Numbers()
    program = jax.jit(lambda packed, *x: Lifter(numbers, packed).function(function)(*x))
    text = program.lower(NUMBERS, *args).as_text()
    return program(numbers.packed(), *args), text


OPTIMIZERS = {
    "adafactor": optax.adafactor,
    "lion": lambda x: optax.lion(x, mu_dtype=jnp.bfloat16),
    "lamb": lambda x: optax.lamb(x, weight_decay=3 * x),
    "accumulated": lambda x: optax.MultiSteps(optax.sgd(x), 2),
    "guarded": lambda x: optax.apply_if_finite(optax.adam(x), 3),
    "table": lambda x: optax.sgd(lambda count: jnp.array([x, 2 * x, 5 * x])[count]),
    "jitted": lambda x: optax.sgd(jax.jit(optax.exponential_decay(x, 2, 0.5))),
    "constant": lambda x: optax.sgd(optax.constant_schedule(x)),
    "noisy": lambda x: optax.noisy_sgd(x, key=0),
    "frozen": lambda x: optax.partition({"a": optax.adam(x), "b": optax.set_to_zero()}, LABELS),
}
LABELS = {"kernel": "a", "bias": "b"}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_has_one_program_for_all_rates_and_gives_what_optax_gives(name):
    params = {"kernel": jnp.arange(6.0).reshape(2, 3), "bias": jnp.ones(3)}
    texts = set()
    for rate in 0.013, 0.07:
        optimizer = OPTIMIZERS[name](rate)

        def two_updates(params, state, optimizer=optimizer):
            _, state = optimizer.update(params, state, params)
            return optimizer.update(jax.tree.map(jnp.cos, params), state, params)[0]

        found, text = lifted(two_updates, params, optimizer.init(params))
        toys.assert_close(found, jax.jit(two_updates)(params, optimizer.init(params)), 1e-6)
        texts.add(text)
    assert len(texts) == 1


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float64", "int8", "uint16", "uint32", "int64"]
)
def test_a_number_keeps_its_type_and_every_bit(dtype):
    dtype = jnp.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        table = np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    else:
        table = np.array([0.1, -0.0, np.inf, jnp.finfo(dtype).max], dtype)
    with jax.enable_x64():
        (found, first), text = lifted(lambda: (jnp.asarray(table), jnp.asarray(table[0])))
    assert (found.dtype, np.asarray(found).tobytes()) == (dtype, table.tobytes())
    assert np.asarray(first) == table[0]
    assert "stablehlo.constant" not in text


def test_numbers_that_find_no_room_stay_constants():
    count = NUMBERS.size + 8
    tables = np.arange(count, dtype=np.float32).reshape(-1, 8)
    found, _ = lifted(lambda x: jnp.stack([x + table for table in tables]), np.float32(1))
    toys.assert_same_bits(found, tables + 1)


def test_all_weights_share_the_numbers_of_their_optimizer():
    def words(count):
        params, numbers, adam = [jnp.ones(2)] * count, Numbers(), optax.adam(0.1)
        jax.eval_shape(
            lambda x: Lifter(numbers, x).function(adam.update)(params, adam.init(params)), NUMBERS
        )
        return numbers.packed()

    toys.assert_same_bits(words(20), words(1))
