"""Config files: Python modules with a `get_config` function."""

import contextlib
import inspect
import pathlib
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from kauldron_lite._aliases import HOW_TO_ALIAS
from kauldron_lite._errors import UserError, suggest
from kauldron_lite.konfig._config import ConfigDict
from kauldron_lite.konfig._imports import explaining_kauldron
from kauldron_lite.konfig._json import CONFIG_MODULE_PREFIX
from kauldron_lite.konfig._literals import FlagText, literal
from kauldron_lite.konfig._overrides import apply_overrides, read_value
from kauldron_lite.konfig._resolve import keywords_of

_ARGS = "__args__."


class ConfigFile:
    """The file that `FILE.py[:ARGS]` names, imported.

    Attributes:
        path: Where it is.
        args: The text after the colon.
        module: The file as a module. It can import what is beside it or in the current folder.
    """

    def __init__(self, spec: str) -> None:
        if not (match := re.fullmatch(r"(.*?\.py)(?::(.*))?", spec, re.DOTALL)):
            raise UserError(f"A config is given as FILE.py or FILE.py:ARGS, not {spec!r}.")
        self.path = pathlib.Path(match[1]).expanduser()
        self.args = match[2] or ""
        with self._naming_the_line(), explaining_kauldron():
            self.module = _import_file(self.path)

    def build(self, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
        """A new config, with `overrides` by path. Those below `__args__` go to `ConfigArgs`."""
        fields = dict(overrides or {})
        args = {
            key.removeprefix(_ARGS): fields.pop(key)
            for key in list(fields)
            if key.startswith(_ARGS)
        }
        if not callable(get_config := getattr(self.module, "get_config", None)):
            raise UserError(f"{self.path} does not define get_config().")
        arguments = self._arguments(args)
        self._require_fit(get_config, *arguments)
        with self._naming_the_line():
            cfg = get_config(*arguments)
        if type(cfg).__module__.startswith("kauldron."):
            raise UserError(f"{self.path} has imported the real Kauldron. {HOW_TO_ALIAS}")
        if not isinstance(cfg, ConfigDict):
            raise UserError(
                f"get_config() in {self.path} returned a {type(cfg).__name__}, not a config. "
                "Import kd inside `with konfig.imports():`, and end with `return cfg`."
            )
        apply_overrides(cfg, fields)
        return cfg

    def _arguments(self, overrides: dict[str, Any]) -> list[Any]:
        """What `get_config` is given: a `ConfigArgs` if the file has one, or else the text."""
        if (cls := getattr(self.module, "ConfigArgs", None)) is None:
            if overrides:
                raise UserError(
                    f"--cfg.__args__ needs a ConfigArgs class, and {self.path} has none."
                )
            return [self.args] if self.args else []
        values = {}
        for name, value in (_split_args(self.args, [*keywords_of(cls)]) | overrides).items():
            if name not in keywords_of(cls):
                hint = suggest(name, keywords_of(cls))
                raise UserError(f"ConfigArgs in {self.path} has no {name!r}. {hint}")
            values[name] = read_value(value, inspect.Parameter.empty, cls, name, ("__args__", name))
        self._require_fit(cls, **values)
        return [cls(**values)]

    @contextlib.contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        """A `UserError` is shown with no traceback, so it says itself where the file went wrong."""
        try:
            yield
        except UserError as error:
            frames = traceback.extract_tb(error.__traceback__)
            if lines := [f.lineno for f in frames if f.filename == str(self.path.resolve())]:
                error.args = (f"{self.path}:{lines[-1]}: {error}",)
            raise

    def _require_fit(self, fn: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            inspect.signature(fn).bind(*args, **kwargs)
        except TypeError as error:
            raise UserError(
                f"Cannot call {fn.__name__} in {self.path}: {error}. "
                "Arguments follow the file's name, as in --cfg=FILE.py:ARGS."
            ) from None


def _import_file(path: pathlib.Path) -> ModuleType:
    if not path.is_file():
        hint = suggest(path, path.parent.glob("*.py")) if path.parent.is_dir() else ""
        raise UserError(f"There is no config file {str(path)!r}. {hint}".strip())
    for folder in map(str, (pathlib.Path.cwd(), path.resolve().parent)):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    name = CONFIG_MODULE_PREFIX + re.sub(r"\W", "_", path.stem)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path.resolve())
    # Compiled afresh: cached bytecode would miss an edit made within the same second.
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _split_args(text: str, names: list[str]) -> dict[str, Any]:
    """Splits `depth=2,sizes=(8,4),name='a,b'` at the commas that start another `name=`.

    A value with no name at all is the first of `names`.
    """
    if not text:
        return {}
    if names and "=" not in text:
        return {names[0]: _unquoted(text)}
    masked = re.sub(r"'[^']*'|\"[^\"]*\"", lambda quoted: "?" * len(quoted[0]), text)
    starts = list(re.finditer(r"(?:^|,)\s*(\w+)\s*=", masked))
    if not starts or starts[0].start() > 0:
        raise UserError(
            f"Cannot read the config's arguments {text!r}. Write name=value,name=value."
        )
    ends = [start.start() for start in starts[1:]] + [len(text.removesuffix(","))]
    return {
        start[1]: _unquoted(text[start.end() : end].strip())
        for start, end in zip(starts, ends, strict=True)
    }


def _unquoted(text: str) -> Any:
    return literal(text) if re.fullmatch(r"'[^'\\]*'|\"[^\"\\]*\"", text) else FlagText(text)
