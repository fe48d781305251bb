"""Batch statistics, plots, and how it all shows in a terminal and in a notebook."""

import math
import sys

import IPython.display
import jax.numpy as jnp
import matplotlib.figure
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
from etils import epy

from kauldron_lite import kd, konfig
from kauldron_lite._errors import UserError
from tests import toys

STATS = ["Min", "Max", "Mean", "StdDev", "Non-finite"]


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def stats(field):
    return kd.inspect.get_batch_stats({"x": field}).loc[0, STATS].tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, jnp.bfloat16, np.float32])
def test_statistics_have_closed_forms_in_any_type(dtype):
    field = np.tile(np.arange(256), 1000).astype(dtype)  # Its sum overflows the small types.
    assert stats(field) == pytest.approx([0, 255, 127.5, math.sqrt((256**2 - 1) / 12), 0], 1e-12)


def test_odd_fields():
    assert stats(jnp.array([1, np.nan, 3, -np.inf])) == [1, 3, 2, 1, 2]
    assert stats([True, False]) == [0, 1, 0.5, 0.5, 0]
    assert stats(2.5) == [2.5, 2.5, 2.5, 0, 0]
    np.testing.assert_equal(stats(np.full(3, np.nan)), [np.nan] * 4 + [3])
    np.testing.assert_equal(stats(np.zeros((0, 2))), [np.nan] * 4 + [0])
    for text in ["a", "b"], np.array([b"a"], object), "a":
        assert np.isnan(stats(text)).all()


def test_a_table_is_a_dataframe_that_prints_in_full():
    batch = {"a": {"b": np.array([[1234567, 1234569]], np.int32)}, "text": np.array(["x"])}
    assert str(table := kd.inspect.get_batch_stats(batch)).splitlines() == [
        "Name       | Dtype | Shape  |       Min |       Max |      Mean | StdDev | Non-finite",
        "-----------|-------|--------|-----------|-----------|-----------|--------|-----------",
        "batch.a.b  | int32 | (1, 2) | 1,234,567 | 1,234,569 | 1,234,568 |      1 |          0",
        "batch.text | <U1   | (1,)   |         - |         - |         - |      - |          -",
    ]
    assert isinstance(table, pd.DataFrame)
    names = [f"{'long' * 30}{i}" for i in range(70)]
    table = kd.inspect.get_batch_stats(dict.fromkeys(names, 1))
    for shown in str(table), table._repr_html_():
        assert all(name in shown for name in names)


def test_names_stay_text():
    table = kd.inspect.get_batch_stats({"<b>[red]:smile:": 1})
    assert "<b>[red]:smile:" in str(table)
    assert "&lt;b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()
    kd.inspect.plot_schedules({r"$\bad{$": 1.0}, 10).canvas.draw()
    kd.inspect.plot_batch({r"$\bad{$": np.zeros((1, 2, 2, 1))}).canvas.draw()


def test_a_pipeline_is_no_batch():
    with pytest.raises(UserError, match="`batch` is a InMemoryPipeline, not an array"):
        kd.inspect.get_batch_stats(toys.pipeline())


def test_images():
    gray = np.arange(40, dtype=np.uint8).reshape(10, 2, 2, 1)
    color = np.linspace(-1, 1, 24).reshape(2, 2, 2, 3)
    figure = kd.inspect.plot_batch({"a": gray, "b": color, "label": np.arange(10)})
    drawn = [[axes.images[0].get_array() for axes in panel.axes] for panel in figure.subfigs]
    np.testing.assert_allclose(drawn[0], gray[:8, ..., 0] / 31)
    np.testing.assert_allclose(drawn[1], (color + 1) / 2)
    kd.inspect.plot_batch({"a": np.full((1, 2, 2, 3), np.nan)}).canvas.draw()
    with pytest.raises(UserError, match=r"The batch has batch.label int32\[48\], batch.x"):
        kd.inspect.plot_batch(toys.blobs())


def test_schedules_have_closed_forms():
    schedules = {"lr": optax.cosine_decay_schedule(0.5, 5000), "more": {"wd": 0.1}}
    panels = kd.inspect.plot_schedules(schedules, num_steps=5000).axes
    assert [axes.get_title("left") for axes in panels] == ["lr", "more.wd"]
    steps, values = panels[0].lines[0].get_data()
    assert (steps[0], steps[-1], len(steps)) == (0, 5000, 1000)
    np.testing.assert_allclose(values, (1 + np.cos(np.pi * steps / 5000)) / 4, atol=1e-6)
    assert panels[1].lines[0].get_ydata().tolist() == [0.1] * 1000
    (alone,) = kd.inspect.plot_schedules(lambda step: 2 * step, 3).axes
    assert alone.lines[0].get_xydata().tolist() == [[0, 0], [1, 2], [2, 4], [3, 6]]


@pytest.mark.parametrize(
    ("schedules", "num_steps", "message"),
    [
        ({}, 10, "no schedules"),
        ({"lr": 1.0}, None, "num_steps must be a whole number"),
        ({"lr": 1.0}, 2**31, "32 bits"),
        ({"lr": "fast"}, 10, "schedules.lr: A schedule is a number or a function"),
        ({"lr": lambda step: jnp.ones(2)}, 10, "schedules.lr: A schedule is"),
        ({"lr": konfig.ConfigDict({"__qualname__": "optax:constant_schedule"})}, 10, "resolved"),
    ],
)
def test_bad_schedules(schedules, num_steps, message):
    with pytest.raises(UserError, match=message):
        kd.inspect.plot_schedules(schedules, num_steps)
    assert not plt.get_fignums()


def test_trainer_info_as_text(capsys):
    trainer = toys.trainer(schedules={"lr": optax.linear_schedule(1.0, 0.0, 10)})
    kd.inspect.show_trainer_info(trainer)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Model: 67 parameters" in lines
    assert "5 | 0.5" in lines
    assert "losses/xent | logits | preds.logits" in lines
    assert "params.head.bias | float32[3] | replicated | (3,) | 12" in lines
    assert not plt.get_fignums()
    flags = ("print_cfg", "inspect_dataset", "inspect_params", "inspect_sharding")
    kd.inspect.show_trainer_info(trainer, inspect_connected=False, **dict.fromkeys(flags, False))
    assert not capsys.readouterr().out


def test_trainer_info_in_a_notebook(monkeypatch):
    shown = {}
    monkeypatch.setattr(epy, "is_notebook", lambda: True)
    monkeypatch.setattr(IPython.display, "display", lambda title, x: shown.update({title.data: x}))
    ds = toys.pipeline(toys.blobs() | {"image": np.zeros((48, 2, 2, 1), np.uint8)})
    kd.inspect.show_trainer_info(toys.trainer(train_ds=ds, schedules={"lr": 0.1}))
    figures = [title for title, x in shown.items() if isinstance(x, matplotlib.figure.Figure)]
    assert figures == ["<h4>Batch images</h4>", "<h4>Schedules</h4>"]
    assert shown["<h4>Model: 67 parameters</h4>"]["Own Params"].tolist() == [0, 40, 27]


def test_without_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "kauldron_lite._dataframe", raising=False)
    for name in "pandas", "matplotlib.pyplot":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=r"'pandas'.*\[notebook\]"):
        kd.inspect.get_batch_stats({"x": 1})
    with pytest.raises(UserError, match=r"'matplotlib.*\[notebook\]"):
        kd.inspect.plot_schedules({"lr": 1}, 1)
