"""The loss plot that a notebook shows during training.

It is plain SVG because the loop waits for each frame, and Matplotlib takes 50 ms over one.
"""

import html
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kauldron_lite.loop._console import notebook_display

_SECONDS_BETWEEN_FRAMES = 1.0
_MAX_POINTS = 400
_WIDTH, _HEIGHT = 640, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 610, 34, 220
_COLOURS = ("#0072b2", "#e66100", "#009e73", "#cc79a7", "#555555")


class Curve:
    """Losses by step. As a run grows, neighbouring steps merge into their mean."""

    def __init__(self) -> None:
        self._new: list[tuple[int, Any]] = []
        self._sums = np.zeros((3, 0))  # For each point: a count, and its steps and losses summed.
        self._width = 1

    def add(self, step: int, losses: Any) -> None:
        """Takes the losses of the consecutive steps that end at `step`."""
        self._new.append((step, np.array(losses, float)))  # A view would keep the whole report.

    def points(self) -> np.ndarray:
        """The steps and the losses, as two rows. What is not finite is left out."""
        if self._new:
            steps = np.concatenate([np.arange(s - len(x), s) + 1 for s, x in self._new])
            losses, self._new = np.concatenate([x for _, x in self._new]), []
            new = np.array([np.ones(len(steps)), steps, losses]).compress(np.isfinite(losses), 1)
            self._merge(np.hstack([self._sums, new]))
        return self._sums[1:] / self._sums[0]

    def _merge(self, sums: np.ndarray) -> None:
        steps = (sums[1] / sums[0]).astype(int)
        if steps.size:
            while steps[-1] // self._width - steps[0] // self._width >= _MAX_POINTS:
                self._width *= 2
            bins = steps // self._width - steps[0] // self._width
            sums = np.array([np.bincount(bins, row) for row in sums])
            self._sums = sums[:, sums[0] > 0]


class LivePlot:
    """The total loss of training and of each evaluator. Outside a notebook it does nothing."""

    def __init__(self) -> None:
        self._curves = {"train": Curve()}
        self._output: Any = None
        self._next_frame = 0.0

    def open(self) -> None:
        """Takes a place in the cell before anything is printed, so as not to split the bar."""
        self._output = notebook_display()

    def add(self, name: str, step: int, losses: Any) -> None:
        """Takes the losses up to `step`, and draws if a frame is due."""
        if self._output is not None:
            self._curves.setdefault(name, Curve()).add(step, losses)
            if time.monotonic() >= self._next_frame:
                self._draw()

    def close(self) -> None:
        """Draws the last frame."""
        if self._output is not None:
            self._draw()

    def _draw(self) -> None:
        lines = {name: xy for name, curve in self._curves.items() if (xy := curve.points()).size}
        if lines:
            self._output.update(
                {"image/svg+xml": _svg(lines), "text/plain": "<loss plot>"}, raw=True
            )
        self._next_frame = time.monotonic() + _SECONDS_BETWEEN_FRAMES


def _svg(lines: Mapping[str, np.ndarray]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#444">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(_marks(lines))}</svg>'
    )


def _marks(lines: Mapping[str, np.ndarray]) -> Iterator[str]:
    steps, losses = np.hstack([*lines.values()])
    is_log = 0 < 100 * losses.min() < losses.max()
    scale = np.log10 if is_log else np.asarray
    x_ticks, y_ticks = _ticks(steps, whole=True), _ticks(scale(losses), whole=is_log)
    x_axis, y_axis = (x_ticks[[0, -1]], (_LEFT, _RIGHT)), (y_ticks[[0, -1]], (_BOTTOM, _TOP))
    for tick, x in zip(x_ticks, np.interp(x_ticks, *x_axis), strict=True):
        yield f'<text x="{x}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,.0f}</text>'
    for tick, y in zip(y_ticks, np.interp(y_ticks, *y_axis), strict=True):
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>'
        label = 10.0**tick if is_log else tick
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label:g}</text>'
    legend = "Total loss by step" + ", log scale" * bool(is_log)
    for (name, (steps, losses)), colour in zip(lines.items(), itertools.cycle(_COLOURS)):
        xs, ys = np.interp(steps, *x_axis).round(1), np.interp(scale(losses), *y_axis).round(1)
        points = " ".join(map("{},{}".format, xs.tolist(), ys.tolist()))
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        for x, y in zip(xs, ys, strict=True) if len(xs) <= 50 else ():
            yield f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>'
        legend += f'<tspan dx="20" fill="{colour}">● {html.escape(name)}</tspan>'
    yield f'<text x="{_LEFT}" y="18">{legend}</text>'


def _ticks(values: np.ndarray, *, whole: bool) -> np.ndarray:
    """Round numbers that enclose `values`.

    >>> _ticks(np.array([1, 900]), whole=True).tolist()
    [0.0, 200.0, 400.0, 600.0, 800.0, 1000.0]
    """
    low, high = values.min(), values.max()
    least = max((high - low) / 6, abs(high) / 1e5, whole) or 1
    unit = 10.0 ** math.floor(math.log10(least))
    gap = next((n * unit for n in (1, 2, 5) if n * unit >= least), 10 * unit)
    first = math.floor(low / gap)
    return gap * np.arange(first, max(math.ceil(high / gap), first + 1) + 1)
