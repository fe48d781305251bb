import itertools
import logging
import types
from xml.etree import ElementTree

import IPython
import IPython.display
import numpy as np
import pytest

from kauldron_lite import kd
from kauldron_lite.loop import _live_plot
from tests import toys


@pytest.fixture
def frames(monkeypatch, caplog):
    """Stands in for a notebook, and collects the pictures that it is sent."""
    frames = []
    caplog.set_level(logging.INFO, "kauldron_lite")
    output = types.SimpleNamespace(update=lambda x, raw: frames.append(x["image/svg+xml"]))
    monkeypatch.setattr(IPython, "get_ipython", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setattr(IPython.display, "display", lambda *_, **__: output)
    return frames


def read_off(frame):
    """Each line's steps and losses, as a person reads them off the axes."""
    svg = ElementTree.fromstring(frame)
    *labels, legend = svg.findall("{*}text")

    def axis(anchor, name, shift):
        ticks = [x for x in labels if x.get("text-anchor") == anchor]
        return sorted((float(x.get(name)) - shift, float(x.text.replace(",", ""))) for x in ticks)

    (x_at, steps), (y_at, losses) = (
        np.transpose(axis("middle", "x", 0)),
        np.transpose(axis("end", "y", 4)),
    )
    scale, unscale = (np.log, np.exp) if "log scale" in legend.text else (np.asarray, np.asarray)
    lines = {}
    for name, line in zip(legend, svg.findall("{*}polyline"), strict=True):
        xs, ys = np.array([xy.split(",") for xy in line.get("points").split()], float).T
        lines[name.text[2:]] = (
            np.interp(xs, x_at, steps),
            unscale(np.interp(ys, y_at, scale(losses))),
        )
    return lines


def test_it_shows_every_step_and_each_evaluation(frames):
    evals = {"test": kd.evals.Evaluator(run=kd.evals.EveryNSteps(5)), "other": lambda _: {"a": 1}}
    trainer = toys.scalar_trainer([1.0] * 10, eval_ds=toys.pipeline({"x": np.ones(1)}, 1))
    trainer.replace(evals=evals).train()
    lines = read_off(frames[-1])
    assert list(lines) == ["train", "test"]
    steps = np.arange(1, 11)
    np.testing.assert_allclose(lines["train"], [steps, 2 - steps], atol=0.01)
    np.testing.assert_allclose(lines["test"], [[0, 5, 10], [1, -4, -9]], atol=0.01)


def test_it_changes_no_number_and_obeys_the_log_level(frames, caplog):
    trainer = toys.trainer(model=toys.Mlp(dropout=0.5))
    with caplog.at_level(logging.WARNING, "kauldron_lite"):
        unwatched = trainer.train()
    assert not frames
    toys.assert_same_bits(trainer.train(), unwatched)
    assert frames


def test_a_run_that_fails_keeps_its_plot(frames):
    with pytest.raises(kd.train.NonFiniteError):
        toys.scalar_trainer([1.0, 1.0, 1.0, np.nan]).train()
    np.testing.assert_allclose(read_off(frames[-1])["train"], [[1, 2, 3], [1, 0, -1]], atol=0.01)


def test_a_terminal_gets_no_plot(frames, monkeypatch):
    monkeypatch.setattr(IPython, "get_ipython", object)
    toys.scalar_trainer([1.0]).train()
    assert not frames


def test_it_draws_once_a_second_and_at_the_end(frames, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: step / 8)
    monkeypatch.setattr(_live_plot, "time", clock)
    plot = _live_plot.LivePlot()
    plot.open()
    for step in range(1, 21):
        plot.add("train", step, [1 / step])
    plot.close()
    assert [len(read_off(frame)["train"][0]) for frame in frames] == [1, 9, 17, 20]


@pytest.mark.parametrize(
    "losses",
    [[0, 0], [5], [-2, -2], [1, 1 + 1e-15], [3, 0.5, 1e-3], [3e38, -3e38], [1e-45, 3e38], [1e-30]],
)
def test_any_finite_losses_can_be_read_off(frames, losses):
    plot = _live_plot.LivePlot()
    plot.open()
    plot.add("<b>&", 2**31 - 1, [np.nan, np.inf])
    assert not frames
    plot.add("<b>&", len(losses), losses)
    plot.close()
    np.testing.assert_allclose(read_off(frames[-1])["<b>&"][1], losses, rtol=0.06)


def test_a_long_run_is_drawn_as_means_wherever_its_chunks_end():
    losses = np.random.default_rng(0).random(6400)
    curve = _live_plot.Curve()
    for start, stop in itertools.pairwise([0, 1, 9, 500, 501, 3000, 6400]):
        curve.add(stop - 1, losses[start:stop])
        points = curve.points()
    means = [x.reshape(400, 16).mean(1) for x in (np.arange(6400), losses)]
    np.testing.assert_allclose(points, means)
