"""Values that are looked up or filled in later: references and placeholders."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import ml_collections

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.konfig import _nodes

_BUSY = object()


@dataclasses.dataclass(frozen=True, repr=False)
class Placeholder(_nodes.Deferred):
    """A field that has a type but no value yet."""

    field_type: Any
    required: bool

    def __repr__(self) -> str:
        kind = getattr(self.field_type, "__name__", self.field_type)
        return f"konfig.{'required' if self.required else 'placeholder'}({kind})"

    def value_at(self, place: str) -> None:
        if self.required:
            raise UserError(f"{place} is required. Set it in the config, or with --{place}=VALUE.")


def placeholder(field_type: Any = object, *, required: bool = False, default: Any = None) -> Any:
    """An optional field with a type, by which an override on the command line is read.

    Args:
        field_type: The type, such as `int`.
        required: Whether it must be set before the config is resolved.
        default: Its value unless it is set.
    """
    return Placeholder(field_type, required) if default is None else default


def required(field_type: Any = object) -> Any:
    """A field that must be set before the config is resolved.

    Args:
        field_type: The type as which an override on the command line is read.
    """
    return placeholder(field_type, required=True)


class Ref(_nodes.Deferred):
    """`fn(*args)`, computed anew whenever it is read. `text` is how the config wrote it."""

    _text: str
    _fn: Callable[..., Any]
    _args: tuple[Any, ...]

    def __init__(self, text: str, fn: Callable[..., Any], *args: Any) -> None:
        vars(self).update(_text=text, _fn=fn, _args=args)

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> "Ref":
        if name.startswith("_"):
            raise AttributeError(name)
        return Ref(f"{self!r}.{name}", look_up, self, name)

    def __getitem__(self, key: Any) -> "Ref":
        return Ref(f"{self!r}[{key!r}]", look_up, self, key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Ref":
        return Ref(f"{self!r}(...)", _call, self, args, kwargs)

    def __neg__(self) -> "Ref":
        return Ref(f"-{self!r}", functools.partial(_compute, operator.neg), self)

    def __abs__(self) -> "Ref":
        return Ref(f"abs({self!r})", functools.partial(_compute, abs), self)

    def _refuse(self, *_: Any) -> NoReturn:
        raise UserError(
            f"{self!r} has no value until the config is resolved, so it cannot be tested, "
            "converted, formatted or assigned to. Compute with it in a konfig.ref_fn."
        )

    __bool__ = __float__ = __format__ = __index__ = __iter__ = __setattr__ = __str__ = _refuse
    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy then leaves `np.float32(2) * ref` to us.


def _compute(fn: Callable[..., Any], *operands: Any) -> Any:
    """Arithmetic on None gives None, so that an optional field can be scaled."""
    if fn not in (operator.eq, operator.ne) and any(operand is None for operand in operands):
        return None
    return fn(*operands)


def _operator(symbol: str, fn: Callable[..., Any], *, reflected: bool) -> Callable[..., Ref]:
    def method(self: Ref, other: Any) -> Ref:
        left, right = (other, self) if reflected else (self, other)
        return Ref(f"({left!r} {symbol} {right!r})", functools.partial(_compute, fn), left, right)

    return method


ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
ARITHMETIC |= {"pow": "**", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
for _name, _symbol in (ARITHMETIC | _COMPARISONS).items():
    _fn = getattr(operator, f"__{_name}__")
    setattr(Ref, f"__{_name}__", _operator(_symbol, _fn, reflected=False))
    if _name in ARITHMETIC:
        setattr(Ref, f"__r{_name}__", _operator(_symbol, _fn, reflected=True))


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs)


def ref_fn(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Delays `fn(*args, **kwargs)` until the references among them are final. Also a decorator.

    A reference needs it for `if`, `int()` and f-strings.

    Args:
        fn: Any function.
        *args: Its positional arguments, which may be references. With no arguments at all, the
            result is `fn` decorated.
        **kwargs: Its keyword arguments, likewise.

    Examples:
        >>> from kauldron_lite import konfig
        >>> cfg = konfig.ConfigDict(width=8)
        >>> cfg.name = ref_fn("mlp-{}".format, cfg.ref.width * 2)
        >>> cfg.width = 16
        >>> cfg.name
        'mlp-32'
    """

    @functools.wraps(fn)
    def delayed(*args: Any, **kwargs: Any) -> Ref:
        return Ref(f"{getattr(fn, '__name__', 'ref_fn')}(...)", _call, fn, args, kwargs)

    return delayed(*args, **kwargs) if args or kwargs else delayed


class WithRef:
    """A base class that tells editors and type checkers about `cfg.ref`."""

    @property
    def ref(self) -> Self:
        """In a config, references to the final values of its fields. On a real object it raises."""
        raise AttributeError(
            f"Only a config has `ref`, and this is a real {type(self).__name__}. "
            "Import its class inside `with konfig.imports():`."
        )


def look_up(node: Any, key: Any) -> Any:
    """One step of a reference: a field, an item or an attribute."""
    items = _nodes.children(node)
    if _nodes.is_dict(node):
        if (key := _nodes.key_in(node, key)) in items:
            return items[key]
    elif not isinstance(key, str) or (hasattr(node, "keys") and key in node):
        return node[key]
    elif hasattr(node, key):
        return getattr(node, key)
    raise UserError(f"{key!r} is not set. {suggest(key, set(items) - {_nodes.QUALNAME})}")


def evaluate(value: Any, memo: dict[int, Any]) -> Any:
    """Follows references. `memo` makes each give one object however often it is reached."""
    if isinstance(value, ml_collections.FieldReference):
        return evaluate(value.get(), memo)
    if not isinstance(value, Ref):
        return value
    if id(value) not in memo:
        memo[id(value)] = (value, _BUSY)  # Holding the reference keeps its id from being reused.
        memo[id(value)] = (value, _follow(value, memo))
    if (result := memo[id(value)][1]) is _BUSY:
        raise UserError(f"{value!r} depends on itself.")
    return result


def evaluate_within(value: Any, memo: dict[int, Any]) -> Any:
    """Also follows the references inside lists and the like. A config does so when it is read."""
    value = evaluate(value, memo)
    if isinstance(value, ml_collections.ConfigDict) or not _nodes.holds_config(value):
        return value
    if isinstance(value, Placeholder):
        return None
    return _nodes.map_children(value, lambda _, child: evaluate_within(child, memo))


def _follow(ref: Ref, memo: dict[int, Any]) -> Any:
    prepare = evaluate if ref._fn is look_up else evaluate_within
    args = [prepare(arg, memo) for arg in ref._args]
    try:
        result = ref._fn(*args)
    except (UserError, LookupError, TypeError, ArithmeticError) as error:
        if ref._fn is _call:
            raise
        raise UserError(f"{ref!r}: {error}") from None
    if isinstance(result, Placeholder):
        return result.value_at(repr(ref).replace("cfg.ref", "cfg"))
    return evaluate(result, memo)
