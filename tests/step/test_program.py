"""Functions share a compiled program only if they do the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kauldron_lite import kd
from kauldron_lite.step import Program
from tests import toys

ONE = kd.sharding.ShardingStrategy(devices=1)


def call(function, *args, sharding=ONE):
    return Program(function, sharding)(*args)


def test_equal_functions_compile_once_and_keep_their_own_containers(compiled):
    x = np.float32(2)
    assert call(lambda x: {"a": x * 3}, x) == {"a": 6}
    assert call(lambda x: [x * 3], x) == [6]
    assert compiled.count("jit(<lambda>)") == 1


@pytest.mark.parametrize("size", [1, 100, 2**17])
def test_functions_that_differ_in_one_element_of_a_constant(size):
    for last in 1, 2:
        table = np.append(np.arange(size - 1, dtype=np.float32), np.float32(last))
        assert call(lambda i, table=table: jnp.asarray(table)[i], np.int32(size - 1)) == last


def test_an_equal_trace_is_not_even_lowered(monkeypatch):
    def function():
        return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jax.nn.relu(x) * 5, x)

    assert call(function(), np.float32(1)) == 25
    monkeypatch.delattr("kauldron_lite.step._program._digest")
    assert call(function(), np.float32(2)) == 50


def test_functions_that_differ_in_a_sign_or_deep_inside():
    def nested(number):
        return lambda x: jax.lax.cond(x > 0, jax.jit(lambda x: x / number), jax.nn.relu, x)

    found = [call(nested(number), np.float32(1)) for number in (0.0, -0.0, 2.0)]
    assert found == [np.inf, -np.inf, 0.5]
    assert [call(lambda x, n=n: x**n, np.float32(2)) for n in (2, 3)] == [4, 8]


def test_functions_with_their_own_remat_policy_still_compile_once(compiled):
    for _ in range(2):
        policy = jax.checkpoint_policies.save_only_these_names("none")
        assert call(lambda x, p=policy: jax.checkpoint(jnp.square, policy=p)(x), np.float32(3)) == 9
    assert compiled.count("jit(<lambda>)") == 1


def test_seeds_share_the_initialisation_and_keep_their_own_weights(compiled):
    class Unlifted(kd.train.RngStreams):
        """Its seed stays a constant."""

    seeds = 0, 1, 2**32 - 1
    states = [toys.trainer(seed=seed).init_state() for seed in seeds]
    assert compiled.count("jit(init)") == 2  # The weights, and the optimizer's state.
    for seed, state in list(zip(seeds, states, strict=True))[1:]:
        expected = toys.trainer(seed=seed, rng_streams=Unlifted()).init_state()
        jax.tree.map(np.testing.assert_array_equal, state.params, expected.params)


def test_functions_that_read_different_arguments():
    x, y = np.float32(1), np.float32(2)
    assert (call(lambda x, y: -x, x, y), call(lambda x, y: -y, x, y)) == (-1, -2)


def test_functions_that_call_back_into_different_python():
    heard = [[], []]
    for own in heard:
        call(lambda x, own=own: jax.debug.callback(own.append, x), np.float32(1))
        call(
            lambda x, own=own: jax.pure_callback(lambda x: own.append(x) or x, x, x), np.float32(2)
        )
        jax.effects_barrier()
    assert heard == [[1, 2], [1, 2]]


def test_functions_on_different_devices():
    for device in jax.devices()[:2]:
        sharding = kd.sharding.ShardingStrategy(devices=[device])
        ones = call(
            lambda on=sharding.replicated: jax.lax.with_sharding_constraint(jnp.ones(2), on),
            sharding=sharding,
        )
        assert ones.devices() == {device}


def test_a_function_is_lowered_once_a_shape_and_follows_jax_settings():
    program, x = Program(lambda x: x @ x, ONE), np.ones((2, 2), np.float32)
    first = program.specialise(x)
    assert program.specialise(2 * x) is first
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in program.specialise(x).lower(x).as_text()


def test_a_run_without_jit_shows_the_model_real_values():
    seen = []

    class Watched(toys.Scalar):
        def __call__(self, x):
            if not isinstance(x, jax.core.Tracer):
                seen.append(x.item())
            return super().__call__(x)

    with jax.disable_jit():
        state, _ = toys.scalar_trainer([3, 5], model=Watched(), num_train_steps=2).train()
    assert (state.params["w"], seen[-1]) == (-7, 5)


def test_deterministic_reaches_the_initialisation_the_step_and_the_evaluators(monkeypatch):
    options, specialise = {}, Program.specialise

    def spy(self, *args):
        options[self.plain.trace(*args).fun_name] = self._options["compiler_options"]
        return specialise(self, *args)

    monkeypatch.setattr(Program, "specialise", spy)
    toys.trainer(
        setup=kd.train.Setup(deterministic=True),
        eval_ds=toys.pipeline(toys.blobs(20)),
        evals={"eval": kd.evals.Evaluator(run=kd.evals.EveryNSteps(10))},
    ).train()
    reached = {name for name in options if options[name].get("xla_gpu_deterministic_ops")}
    assert reached == set(options) == {"init", "_run", "_loop", "_checked_step"}


def test_an_update_traces_its_optimizer_once():
    calls = []
    optimizer = optax.stateless(lambda updates, _: calls.append(None) or updates)
    toys.scalar_trainer([1, 2], optimizer=optimizer, num_train_steps=2).check()
    assert len(calls) == 1


def test_the_checks_and_the_loop_share_one_trace_of_the_model():
    traces = []

    class Counted(toys.Scalar):
        def __call__(self, x):
            traces.extend([x.shape] * (not self.is_initializing()))
            return super().__call__(x)

    toys.scalar_trainer([1, 2], model=Counted(), num_train_steps=2).train()
    assert traces == [(1,)]
