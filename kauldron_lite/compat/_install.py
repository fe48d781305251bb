"""The import hook. Its modules hold no code: they hand out what `_paths` lists for them."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from kauldron_lite._aliases import ALIASES
from kauldron_lite._errors import UserError
from kauldron_lite.compat import _paths


def install() -> None:
    """Makes `import kauldron` give this package, from now on and in this process.

    Call it before importing anything that imports Kauldron. The data workers and the jobs that
    this process starts do the same. Calling it again does nothing. Where XManager is not
    installed, `xmanager.xm.JobRequirements` becomes a stand-in with no effect.

    Raises:
        UserError: If the real Kauldron has been imported already.
    """
    if "kauldron" in ALIASES:
        return
    if (real := sys.modules.get("kauldron")) is not None:
        raise UserError(
            f"The real Kauldron has been imported already ({real!r}), and its classes do not work "
            "with ours. Call kauldron_lite.compat.install() before anything that imports it. In a "
            "notebook, restart the kernel first."
        )
    has_xmanager = "xmanager" in sys.modules or importlib.util.find_spec("xmanager")
    sys.meta_path.insert(0, _Importer(["kauldron"] if has_xmanager else ["kauldron", "xmanager"]))
    ALIASES["kauldron"] = install


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> Any:
        if (root := fullname.partition(".")[0]) not in self._roots:
            return None
        if fullname not in _paths.MODULES:
            # Under its full name, `from a import b` would swallow this for a message of its own.
            raise ModuleNotFoundError(_paths.explain_absence(fullname), name=root)
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Alias(spec.name, f"Kauldron's `{spec.name}`, as kauldron_lite has it.")

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "kauldron.data.py":
            pkgutil.resolve_name("kauldron_lite.compat._data:register_with_grain")()


class _Alias(ModuleType):
    """Imports each of its names when that is first used."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return sorted(_paths.names_in(self.__name__))
        if name.startswith("_"):  # Tools probe modules for such names.
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if (target := _paths.names_in(self.__name__).get(name)) is None:
            raise AttributeError(_paths.explain_absence(f"{self.__name__}.{name}"))
        if ":" not in target:
            return importlib.import_module(target)
        value = pkgutil.resolve_name(target.removesuffix("()"))
        return value() if target.endswith("()") else value

    def __dir__(self) -> list[str]:
        return self.__all__
