import dataclasses
import functools
import json
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import _tagged_json, kd
from kauldron_lite._errors import (
    UserError,
    import_extra,
    require_choice,
    require_folder_name,
    require_kind,
    require_optional_counts,
    require_positive,
)
from kauldron_lite._inherit import Inheriting, fill, inherit
from kauldron_lite._triggers import AnyOf, EveryNEpochs, EveryNSteps, Once


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part(Inheriting):
    seed: int = inherit("seed")
    parts: tuple = ()


def root(seed):
    return types.SimpleNamespace(seed=seed)


def test_filling_reaches_nested_parts_and_keeps_what_was_set():
    filled = fill(Part(parts=(Part(), Part(seed=7))), root(1))
    refilled = fill(filled, root(2))
    assert [part.seed for part in (filled, *filled.parts)] == [1, 1, 7]
    assert [part.seed for part in (refilled, *refilled.parts)] == [2, 2, 7]
    assert fill(refilled, root(2)) is refilled
    assert fill(filled.replace(seed=1), root(2)).seed == 1


def test_an_unfilled_field_names_itself():
    with pytest.raises(UserError, match=r"Part\.seed is not set"):
        range(Part().seed)


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        (EveryNSteps(4), [0, 4, 8]),
        (EveryNSteps(4, skip_first=True), [4, 8]),
        (EveryNEpochs(2, steps_per_epoch=3), [6]),
        (AnyOf([Once(3), Once(5)]), [3, 5]),
        (AnyOf(), []),
    ],
)
def test_a_trigger_never_jumps_over_its_own_steps(trigger, steps):
    assert [step for step in range(10) if trigger.fires_at(step)] == steps
    for after in range(10):
        nearest = min((step for step in steps if step > after), default=10)
        assert min(trigger.next_step(after) or 10, 10) == nearest


def test_tagged_json_round_trips():
    value = {1: (2, [3.5, None]), "set": {4}, "big": 2**70, "inf": -float("inf"), "raw": b"\x00"}
    array = jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3)
    text = json.dumps(_tagged_json.encode([value, array]), allow_nan=False)
    decoded, decoded_array = _tagged_json.decode(json.loads(text))
    assert decoded == value
    np.testing.assert_array_equal(decoded_array, np.asarray(array), strict=True)


@pytest.mark.parametrize("name", ["..", "../x", "a/b", "a\\b", "", ".hidden", "a.", "a\n", 3])
def test_a_name_cannot_leave_its_folder(name):
    with pytest.raises(UserError, match="cannot name a thing"):
        require_folder_name("a thing", name)


@pytest.mark.parametrize("name", ["aux", "NUL", "com1", "con.json"])
def test_only_windows_refuses_the_name_of_a_device(name, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    require_folder_name("a thing", name)
    monkeypatch.setattr(sys, "platform", "win32")
    require_folder_name("a thing", f"my_{name}")
    with pytest.raises(UserError, match="Windows keeps that name"):
        require_folder_name("a thing", name)


@pytest.mark.parametrize("value", [0, -1, np.inf, np.nan, True, np.True_, "3", None, np.ones(1)])
def test_what_is_no_positive_number_is_refused_by_name(value):
    with pytest.raises(UserError, match=r"^seconds must be a positive number, not "):
        require_positive("seconds", value)


def test_any_type_of_scalar_can_be_positive():
    for value in 1, 1e-30, np.float32(2), np.int8(2), jnp.float32(2):
        require_positive("seconds", value)
        require_positive("seconds", value * 0, or_zero=True)
        with pytest.raises(UserError, match="a number of 0 or more"):
            require_positive("seconds", -value, or_zero=True)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (
            lambda: require_kind("a", object(), int, "whole"),
            "a must be whole, not <object object>.",
        ),
        (lambda: require_kind("a", "x" * 99, int, "whole"), f"a must be whole, not '{'x' * 79}…."),
        (lambda: require_choice("a", [], {"x": 1, "y": 2}), "a must be 'x' or 'y', not []."),
        (
            lambda: require_optional_counts(Part(seed=None, parts=0), "seed", "parts"),
            "Part.parts must be a whole number of 1 or more, not 0.",
        ),
    ],
)
def test_a_refusal_names_the_place_and_the_value(check, message):
    with pytest.raises(UserError) as caught:
        check()
    assert str(caught.value) == message


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(UserError, match=r"pip install 'kauldron-lite\[plots\]'"):
        import_extra("no_such_package", extra="plots")


def test_a_missing_name_points_to_the_migration_page():
    with pytest.raises(AttributeError, match=r"'Trainer'.*docs/from-kauldron\.md"):
        _ = kd.train.Traner


def test_importing_is_lazy_and_touches_nothing():
    script = """
import sys
from kauldron_lite import kd
assert "jax" not in sys.modules
import jax, flax.linen
before = dict(jax.config.values), dict(vars(flax.linen.Module))
jax.config.update("jax_platforms", "no_such_platform")  # Touching a device now raises.
for name in kd.__all__:
    getattr(kd, name)
jax.config.update("jax_platforms", before[0]["jax_platforms"])
assert all(jax.config.values[key] == value for key, value in before[0].items())
assert dict(vars(flax.linen.Module)) == before[1]
assert not {"tensorflow", "orbax.checkpoint", "grain", "pyarrow"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_copy_of_a_plain_subclass_does_not_keep_what_was_cached():
    class Doubling(kd.train.RngStreams):
        def __init__(self):
            super().__init__(seed=1)

        @functools.cached_property
        def doubled(self):
            return 2 * self.seed

    streams = Doubling()
    assert (streams.doubled, streams.replace(seed=4).doubled) == (2, 8)
