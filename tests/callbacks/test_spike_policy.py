"""What `SpikeGuard` decides on made-up losses. No device is needed."""

import dataclasses

import numpy as np
import pytest

from kauldron_lite import _tagged_json, kd
from kauldron_lite._errors import UserError
from kauldron_lite.callbacks import Rewind, guard_of
from kauldron_lite.data import Cursor


@dataclasses.dataclass
class Past:
    """The weights give `old_loss` on earlier batches."""

    old_loss: float
    next_batch: int = 0
    cursor = Cursor()
    rewinds = ()

    def earliest_step(self):
        return 0

    def measure(self, step, cursor, count):
        return np.full((count, 2), self.old_loss)


def play(losses, norms=None, *, old_loss=1.0, chunk=1000, **settings):
    """The refused steps and the first rewind. As in the loop, limits are asked for a chunk early.

    After every chunk, the guard is made anew from its saved state.
    """
    values = np.stack([losses, np.ones(len(losses)) if norms is None else norms], 1)
    callback, step, refused, ahead = kd.callbacks.SpikeGuard(**settings), 0, [], None
    while step < len(values):
        saved = _tagged_json.encode(callback.state_dict())
        (callback := kd.callbacks.SpikeGuard(**settings)).load_state_dict(
            _tagged_json.decode(saved)
        )
        (guard := guard_of({"guard": callback})).start(step)
        stop = min(guard.next_review(step), step + chunk, len(values))
        bounds, ahead = ahead or guard.bounds(step), guard.bounds(stop)
        is_over = (values[step:stop] >= (bounds.loss_above, bounds.grad_norm_above)).any(1)
        if made := int(np.argmax([*is_over, True])):
            guard.observe(values[step : step + made], Cursor(step := step + made))
        if step < stop:
            verdict = guard.judge(step + 1, values[step], None, Past(old_loss, step))
            if isinstance(verdict, Rewind):
                return refused, verdict
            refused += [step + 1] * bool(verdict)
            guard.observe(values[step : step + 1], Cursor(step := step + 1))
            ahead = None
    return refused, None


def noise(spread=0.1, steps=3000):
    return np.exp(np.random.default_rng(0).normal(0, spread, steps))


STEPS = np.arange(3000)
HEALTHY = {
    "falling": noise() * (0.05 + np.exp(-STEPS / 100)),
    "heavy tails": noise(1.0) * (0.01 + np.exp(-STEPS / 100)),
    "mostly zero": np.where(STEPS < 300, 1, 0.05 * (noise() > 1.3)),
    "a rare hard example": np.where(STEPS < 300, 1, np.where(STEPS % 400, 0.002 * noise(), 0.6)),
    "rising slowly": noise() * np.exp(STEPS / 2000),
    "through zero": noise() - STEPS / 500,
    "two kinds of batch": noise() * np.where(STEPS % 10, 1, 20),
    "zero": np.zeros(3000),
}


@pytest.mark.parametrize("name", sorted(HEALTHY))
def test_it_leaves_a_healthy_run_alone(name):
    assert play(HEALTHY[name], abs(HEALTHY[name]), old_loss=np.inf) == ([], None)


@pytest.mark.parametrize("chunk", [7, 1000])
def test_spikes_do_not_widen_the_limits(chunk):
    losses, norms = noise(steps=1000), noise(steps=1000)
    losses[[60, 600, 820]], losses[700:730], norms[900] = (50, 1e6, 4), 1e4, 20
    assert play(losses, norms, chunk=chunk) == ([61, 601, *range(701, 731), 821, 901], None)
    assert 821 not in play(losses, norms, tolerance=4)[0]


def test_a_bad_example_is_refused_in_every_epoch_and_a_new_kind_of_batch_is_not():
    is_odd = (STEPS >= 500) & (STEPS % 5 == 0)
    assert len(play(noise() * np.where(is_odd, 1e4, 1))[0]) == is_odd.sum()
    assert len(play(noise() * np.where(is_odd, 5, 1))[0]) == 100


def test_a_bad_example_that_came_before_the_limits_is_not_taken_for_normal():
    assert play(noise() * np.where(STEPS % 15 == 3, 100, 1))[0] == [*range(64, 3000, 15)]


def test_a_jump_is_rewound_only_if_the_weights_are_at_fault():
    losses = noise() * np.where(STEPS < 1030, 1, 10)
    assert play(losses, old_loss=1.0) == ([*range(1031, 1081)], None)
    _, rewind = play(losses, old_loss=10.0)
    assert (rewind.step, rewind.skip_batches) == (900, 181)


@pytest.mark.parametrize("chunk", [7, 1000])
def test_a_drift_is_rewound_only_if_the_weights_are_at_fault(chunk):
    losses = noise(0.02) * np.interp(STEPS, [0, 100, 1000, 1600], [5, 1, 1, 3])
    assert play(losses, old_loss=1.0, chunk=chunk) == ([], None)
    refused, rewind = play(losses, old_loss=3.0, chunk=chunk)
    assert not refused and rewind.step == 1000 and "drifted up" in rewind.reason


@pytest.mark.parametrize("bad", [{"tolerance": 0}, {"patience": 0}, {"max_rewinds": -1}], ids=str)
def test_bad_settings_are_refused(bad):
    with pytest.raises(UserError, match=f"SpikeGuard.{next(iter(bad))} must be"):
        kd.callbacks.SpikeGuard(**bad)
