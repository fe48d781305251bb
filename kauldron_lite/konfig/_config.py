"""The config: a mutable tree of fields, imported names, and the calls of those names."""

import copy
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn, TypeAlias, TypeVar

import ml_collections

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.konfig import _display, _json, _nodes
from kauldron_lite.konfig._nodes import QUALNAME, identity, short_name
from kauldron_lite.konfig._refs import (
    ARITHMETIC,
    Placeholder,
    Ref,
    evaluate,
    evaluate_within,
    look_up,
)

_T = TypeVar("_T")

ConfigDictLike: TypeAlias = Annotated[_T, "a config that resolves to this type"]
"""`ConfigDictLike[T]` annotates a config that resolves to a `T`, so that editors complete it."""


class ConfigDict(ml_collections.ConfigDict):
    """A mutable config, whose fields are read and set by attribute or by item.

    Fields keep their order, and may change their type. A field hides a method of the same name, so
    `cfg.loss.values` is the field.

    Args:
        initial: A dict or config to take fields from, or the result of `json.loads(cfg.to_json())`.
        **fields: More fields.

    Examples:
        >>> cfg = ConfigDict(steps=100)
        >>> cfg.schedule = {"warmup": cfg.ref.steps // 10}
        >>> cfg.steps = 500
        >>> cfg.schedule.warmup
        50
    """

    def __init__(self, initial: Mapping[Any, Any] | None = None, /, **fields: Any) -> None:
        super().__init__(
            type_safe=False, convert_dict=False, allow_dotted_keys=True, sort_keys=False
        )
        if _json.has_marks(initial):
            initial = _json.from_loaded(initial, new_config=_verbatim, new_name=Name)
        given = _nodes.children(initial) if _nodes.is_dict(initial) else dict(initial or {})
        for key, value in (given | fields).items():
            self[key] = value

    @property
    def ref(self) -> Any:
        """References to the final values of this config's fields, as in `cfg.ref.aux.lr * 2`.

        They take arithmetic, comparisons, items and method calls. Arithmetic on None gives None.
        For anything else, use `konfig.ref_fn`.
        """
        return Ref("cfg.ref", _itself, self)

    def to_json(self, **dumps_kwargs: Any) -> str:  # type: ignore[override]
        """Strict JSON, with references replaced by their values.

        Args:
            **dumps_kwargs: Arguments of `json.dumps`, such as `indent`.
        """
        return _json.to_json(self, **dumps_kwargs)

    @staticmethod
    def from_json(text: str) -> "ConfigDict":
        """Reads what `to_json` wrote. Nothing is imported until the config is resolved.

        Args:
            text: The JSON.
        """
        return _json.from_json(text, new_config=_verbatim, new_name=Name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> "ConfigDict":
        """Calls the result of this call, as in `optax.inject_hyperparams(optax.sgd)(0.1)`.

        Args:
            *args: The positional arguments of the second call.
            **kwargs: Its keyword arguments.
        """
        if not _nodes.is_call(self):
            raise UserError(f"A dict in a config cannot be called: {self!r:.80}")
        return Name(_nodes.CALL)(self, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and name in self:
            return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(self._no_field(name))

    def __getitem__(self, key: Any) -> Any:
        if (key := _nodes.key_in(self, key)) not in self:
            raise KeyError(self._no_field(key))
        value = evaluate(super().__getitem__(key), {})
        return None if isinstance(value, Placeholder) else value

    def __setitem__(self, key: Any, value: Any) -> None:
        if _nodes.is_dict(value) and not isinstance(value, ConfigDict):
            value = _verbatim(value)
        key = _nodes.key_in(self, key)
        if key in self:  # Or the base class would cast to the old value's type.
            super().__setitem__(key, None)
        super().__setitem__(key, value)

    def __eq__(self, other: object) -> bool:
        return _nodes.is_dict(other) and _values(self) == _values(other)

    def __copy__(self) -> "ConfigDict":
        return ConfigDict(self)  # type: ignore[arg-type]

    def __deepcopy__(self, memo: dict[int, Any]) -> "ConfigDict":
        return snapshot(self, memo)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return _display.as_code(self)

    __str__ = __repr__

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return _display.for_notebook(self)

    def _no_field(self, key: Any) -> str:
        return f"The config has no field {key!r}. {suggest(key, set(self) - {QUALNAME})}"


Mapping.register(ConfigDict)

_DEFAULTS: dict[str, ConfigDict] = {}


class Name(_nodes.Importable):
    """Something importable, as `module:attribute`. `modules` are submodules that lie below it."""

    def __init__(self, qualname: str, modules: tuple[str, ...] = ()) -> None:
        self.__qualname__, self.__modules = qualname, modules

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name.endswith("_"):
            raise AttributeError(name)
        dotted = f"{self.__qualname__}.{name}"
        if identity(dotted) == "konfig":
            return sys.modules["kauldron_lite.konfig"]
        if ":" in dotted or any(f"{module}.".startswith(f"{dotted}.") for module in self.__modules):
            return Name(dotted, self.__modules)
        return Name(f"{self.__qualname__}:{name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> ConfigDict:
        cfg = copy.deepcopy(_DEFAULTS.get(identity(self.__qualname__), ConfigDict()))
        positional = {str(position): arg for position, arg in enumerate(args)}
        for key, value in {QUALNAME: self.__qualname__, **positional, **kwargs}.items():
            cfg[key] = value
        return cfg

    def __getitem__(self, key: Any) -> ConfigDict:
        return Name("operator:getitem")(self, key)

    def __neg__(self) -> ConfigDict:
        return Name("operator:neg")(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Name) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return short_name(self.__qualname__)

    def __mro_entries__(self, *_: Any) -> NoReturn:
        raise UserError(
            f"{self!r} was imported inside `with konfig.imports():`, so it can only be called or "
            "passed on. To subclass it or to run it, import it outside that block."
        )

    __iter__ = __mro_entries__


def _operator(name: str, *, reflected: bool) -> Callable[[Name, Any], ConfigDict]:
    fn = Name(f"operator:__{name}__")
    return lambda self, other: fn(other, self) if reflected else fn(self, other)


for _name in ARITHMETIC:
    setattr(Name, f"__{_name}__", _operator(_name, reflected=False))
    setattr(Name, f"__r{_name}__", _operator(_name, reflected=True))


def register_default_values(default_values: Any) -> None:
    """Makes every later call of the same constructor in a config start from these fields.

    Args:
        default_values: A call of something imported inside `konfig.imports()`, such as
            `lib.Job(env={})`.
    """
    if not _nodes.is_call(default_values):
        raise UserError(
            "register_default_values takes a call of something imported inside "
            f"`with konfig.imports():`, not {default_values!r}."
        )
    _DEFAULTS[identity(default_values[QUALNAME])] = copy.deepcopy(default_values)


def snapshot(value: Any, memo: dict[int, Any]) -> Any:
    """Copies the structure, with references that lead into the copy. Real objects are shared."""
    clone: Any
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, ConfigDict):
        memo[id(value)] = clone = ConfigDict()
        for key, child in _nodes.children(value).items():
            clone[key] = snapshot(child, memo)
        return clone
    if isinstance(value, Ref):
        clone = Ref(value._text, value._fn, *(snapshot(arg, memo) for arg in value._args))
    else:
        clone = _nodes.map_children(value, lambda _, child: snapshot(child, memo))
    memo.setdefault(id(memo), []).append(value)  # As `copy` does, lest its id be reused.
    return memo.setdefault(id(value), clone)


def ref_copy(cfg: _T) -> _T:
    """A copy whose fields follow those of `cfg` until they are set themselves.

    Fields that are added to `cfg` later, and nested calls that are replaced there, are not
    followed.

    Args:
        cfg: A config, or a part of one such as `cfg.train_ds`.

    Examples:
        >>> train = ConfigDict(split="train", batch_size=32)
        >>> test = ref_copy(train)
        >>> test.split, train.batch_size = "test", 64
        >>> test.batch_size, train.split
        (64, 'train')
    """

    def follow(key: Any, child: Any) -> Any:
        if key == QUALNAME:
            return child
        if _nodes.is_dict(child) or any(map(_nodes.is_dict, _nodes.children(child).values())):
            return ref_copy(child)
        return Ref(f"original[{key!r}]", look_up, cfg, key)

    if not (_nodes.is_dict(cfg) or _nodes.is_sequence(cfg)):
        return ref_copy(evaluate(cfg, {})) if isinstance(cfg, Ref) else cfg
    copied = _nodes.map_children(cfg, follow)
    return _verbatim(copied) if _nodes.is_dict(copied) else copied  # type: ignore[return-value]


def _verbatim(fields: Any) -> ConfigDict:
    """A config of these fields, even if they look like the marks of `to_json`."""
    cfg = ConfigDict()
    for key, value in _nodes.children(fields).items():
        cfg[key] = value
    return cfg


def _itself(value: _T) -> _T:
    return value


def _values(node: Any) -> dict[Any, Any]:
    return {key: evaluate_within(child, {}) for key, child in _nodes.children(node).items()}
