import sys

import pytest

from kauldron_lite import _aliases, compat


@pytest.fixture
def installed(monkeypatch):
    """`compat.install()`, undone afterwards."""
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    compat.install()
    yield
    _aliases.ALIASES.clear()
    for name in [x for x in sys.modules if x.partition(".")[0] in ("kauldron", "xmanager")]:
        del sys.modules[name]
