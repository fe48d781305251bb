"""Walks the public names, so that a property also holds for whatever is added to them."""

import inspect

from kauldron_lite import kd

PACKAGES = [
    *(getattr(kd, name) for name in kd.__all__),
    *(kd.data.loaders, kd.data.py, kd.contrib.train, kd.contrib.nn),
]


def callables(packages=PACKAGES):
    """Our own classes and functions, each once."""
    found = (getattr(package, name) for package in packages for name in package.__all__)
    ours = (x for x in found if getattr(x, "__module__", "").startswith("kauldron_lite."))
    return list({id(x): x for x in ours if inspect.isclass(x) or inspect.isfunction(x)}.values())


def subclasses(*bases):
    """Those that can be made."""
    classes = filter(inspect.isclass, callables())
    return [x for x in classes if issubclass(x, bases) and not inspect.isabstract(x)]


def name_of(value):
    return getattr(value, "__name__", value if isinstance(value, str) else type(value).__name__)
