"""What the tests of sweeps and searches share."""

import pathlib

from kauldron_lite import kd, konfig
from tests import toys

CFG = "line.py:noisy=true"


def results(workdir):
    """The rows, less their timings, and the bytes of the last weights."""
    rows = [
        {name: value for name, value in row.items() if "perf_stats" not in name}
        for row in kd.inspect.read_metrics(workdir)
    ]
    trainer = konfig.resolve(konfig.ConfigFile(CFG).build({"workdir": str(workdir)}))
    params = trainer.checkpointer.restore(trainer.state_specs).params
    return rows, [x.tobytes() for x in kd.kontext.flatten_with_path(params).values()]


def alone(point, name):
    """The results of a plain run, which does not see the files that arm a mishap."""
    cfg = konfig.ConfigFile(CFG).build(point | {"workdir": f"alone/{name}", "aux.tag": ""})
    konfig.resolve(cfg).train()
    assert toys.steps(pathlib.Path(cfg.workdir), "eval")
    return results(cfg.workdir)


def saves():
    """The process, the point and the step of each save in a sweep."""
    lines = pathlib.Path("saves").read_text().splitlines()
    return [(int(pid), name, int(step)) for pid, name, step in map(str.split, lines)]
