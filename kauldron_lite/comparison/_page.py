"""A comparison for a browser."""

import importlib.resources
import json
from typing import Any

from kauldron_lite.comparison._columns import Column, is_finite, printable
from kauldron_lite.comparison._comparison import Comparison
from kauldron_lite.comparison._run import MAX_POINTS, Row


def to_html(comparison: Comparison) -> str:
    """One page that needs no other file. Its script builds it from the data, as text nodes."""
    views = [comparison]
    if comparison.over:
        views.append(comparison.averaged_over(()))
    elif "seed" in comparison.differing:
        averaged = comparison.averaged_over(["seed"])
        views += [averaged] * any(row.runs[1:] for row in averaged.rows)
    data = {"views": list(map(_view, views)), "maxPoints": MAX_POINTS}
    text = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", r"\u003c")
    page = importlib.resources.files("kauldron_lite.comparison") / "_page.html"
    return page.read_text(encoding="utf-8").replace("$DATA", text)


def _view(comparison: Comparison) -> dict[str, Any]:
    rows, settings = comparison.rows, comparison.distinct_settings
    lead, metrics = comparison.lead, comparison.by_interest
    results = sorted(comparison.results, key=lambda x: metrics.index(x.title))

    def column(x: Column) -> dict[str, Any]:
        return {
            "header": x.header,
            "title": printable(f"{x.title} {x.kind}".strip()),
            "mode": x.mode,
            "role": "result" if x.kind else "setting" if x in settings else "",
            "isLead": x is lead,
            "cells": x.cells(rows),
            "values": list(map(_for_script, x.values)),
            "deviations": x.deviations,
        }

    return {
        "over": printable(", ".join(comparison.over)),
        "summary": printable(comparison.summary()),
        "runs": [printable(row.name) for row in rows],
        "marks": [row.mark for row in rows],
        "columns": list(map(column, comparison.progress + settings + results)),
        "notes": list(map(printable, comparison.notes())),
        "charts": [
            {
                "title": printable(metric),
                "curves": [_curve(row, metric, as_means=bool(comparison.over)) for row in rows],
            }
            for metric in metrics
        ],
    }


def _curve(row: Row, metric: str, *, as_means: bool) -> list[list[Any]]:
    """Each step with its value. For several runs their mean, lowest and highest at shared steps."""
    runs = [run for run in row.runs if metric in run.curves and (run.counts or not as_means)]
    curves = [dict(run.curves[metric].points) for run in runs]
    points = []
    for step in curves[0] if curves else ():
        if all(step in curve for curve in curves):
            values = [curve[step] for curve in curves]
            numbers = [sum(values) / len(values), *(min(values), max(values)) * (len(values) > 1)]
            points.append([step, *(_for_script(float(f"{x:.6g}")) for x in numbers)])
    return points


def _for_script(value: Any) -> Any:
    return value if is_finite(value) or value is None else printable(value)
