"""Where the time goes, by a clock that the test moves."""

import json
import types

from kauldron_lite.loop import _clock
from tests import toys


def test_training_time_stands_still_during_other_work(monkeypatch):
    time = types.SimpleNamespace(now=0.0, perf_counter=lambda: time.now)
    monkeypatch.setattr(_clock, "time", time)
    clock = _clock.Clock()
    time.now += 1
    with clock.on("start-up"), clock.on("compilation"):
        time.now += 2
        assert clock.training == 1
    with clock.on("data wait"):
        time.now += 4
    assert (clock.training, str(clock)) == (5, "7.0 s (steps 1.0, start-up 2.0, data wait 4.0)")


def test_every_logged_rate_is_positive(tmp_path):
    toys.trainer(workdir=tmp_path, log_metrics_every=5).train()
    rows = map(json.loads, (tmp_path / "train" / "metrics.jsonl").read_text().splitlines())
    assert [row["perf_stats/steps_per_sec"] > 0 for row in rows] == [True] * 3
