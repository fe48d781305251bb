import jax

from kauldron_lite import kd
from kauldron_lite.step import _compiler
from tests import toys


def test_an_option_that_xla_rejects_is_left_out(monkeypatch):
    known = _compiler.loop_options("gpu", 1, deterministic=False)
    monkeypatch.setitem(_compiler._FOR_SPEED["gpu"], "xla_renamed", 1)
    monkeypatch.setattr(_compiler, "_GRAPHED", (*_compiler._GRAPHED, "RENAMED"))
    assert _compiler.loop_options("gpu", 1, deterministic=False) == known
    assert len(known) == 3
    assert _compiler.loop_options("tpu", 1, deterministic=False) == {}


def test_cuda_graphs_hold_whole_loops_but_not_every_collective():
    options = _compiler.loop_options("gpu", 1, deterministic=False)
    kinds = set(options["xla_gpu_enable_command_buffer"].split(","))
    assert kinds >= {"WHILE", "CONDITIONAL", "CONVOLUTION", "DYNAMIC_SLICE_FUSION"}
    assert "COLLECTIVES" not in kinds


def test_only_a_small_step_stays_on_one_thread():
    small, large = (_compiler.loop_options("cpu", size, deterministic=False) for size in (9, 10**6))
    assert small.keys() - large.keys() == _compiler._FOR_SMALL_STEPS.keys()


def test_only_a_large_state_trades_speed_for_memory():
    small, large = (
        _compiler.loop_options("cpu", 10**6, x, deterministic=False) for x in (9, 10**9)
    )
    assert large.keys() - small.keys() == _compiler._FOR_LARGE_STATES.keys()


def test_a_deterministic_run_compiles():
    assert _compiler.loop_options("cpu", 1, deterministic=True)["xla_gpu_deterministic_ops"]
    state, _ = toys.scalar_trainer([1], setup=kd.train.Setup(deterministic=True)).train()
    assert state.params["w"] == -9


def test_light_compilation_changes_no_initial_weight():
    trainer = toys.trainer(model=toys.Transformer())
    plain = jax.jit(lambda: trainer.init_state())()  # Nested, so it takes no options.
    toys.assert_same_bits(trainer.init_state(), plain)
