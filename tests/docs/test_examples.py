"""Every Python block of the manual runs: top to bottom, in one module for each page.

A page that takes something for granted, such as a `cfg` or a file, gets it in `setups.py`.
The tutorials and the recipes mix Python with commands, so `test_tutorials.py` runs those.
"""

import contextlib
import sys
import types

import jax
import pytest

from kauldron_lite import kd, konfig
from tests.data.py.test_downloads import mnist, publish, server  # noqa: F401
from tests.docs import pages, setups

PAGES = [page for page in pages.ALL if page not in (*pages.TUTORIALS, pages.RECIPES)]


def build_what_it_configures(module, code):
    """A config is only a description, so its mistakes show when it is resolved and traced."""
    configs = [module.get_config()] if "def get_config(" in code else []
    if "cfg." in code and ".train(" not in code and "cfg" in vars(module):
        configs.append(module.cfg)
    for cfg in configs:
        if isinstance(trainer := konfig.resolve(cfg), kd.train.Trainer):
            trainer.check()
            if "init_transform" in code:
                trainer.init_state()


@pytest.mark.usefixtures("mnist")
@pages.each(page for page in PAGES if pages.blocks(page, "python"))
def test_the_examples_run(page, monkeypatch, capsys):
    if page.stem != "sharding":  # Programs for one device compile faster.
        one_device = jax.devices()[:1]
        monkeypatch.setattr(jax, "devices", lambda *_: one_device)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    setup = getattr(setups, page.stem.lower().replace("-", "_"), setups.nothing)
    with contextlib.contextmanager(setup)(module, monkeypatch):
        for lines_above, code in pages.blocks(page, "python"):
            pages.run(page, lines_above, code, vars(module), capsys)
            build_what_it_configures(module, code)
