"""The points of a sweep, and their names."""

import ast
import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kauldron_lite._errors import WINDOWS_DEVICE, UserError, suggest
from kauldron_lite.konfig import ConfigDict, ConfigFile, FlagText

Point = dict[str, Any]
"""Values by their paths in the config."""

MAX_POINTS = 10_000
_MAX_NAME = 100


def points_of(file: ConfigFile, sweeps: Sequence[str]) -> list[Point]:
    """Every combination of the sweeps. Each is `PATH=[A, B]`, or names of functions."""
    axes: list[Iterable[Any]] = []
    for sweep in sweeps:
        axes += [listed(sweep)] if "=" in sweep else _from_functions(file, sweep)
    return combinations(axes)


def combinations(axes: Sequence[Iterable[Any]]) -> list[Point]:
    """Each point that takes one dict of values from every axis."""
    points: dict[str, Point] = {}
    for parts in itertools.product(*(itertools.islice(axis, MAX_POINTS + 1) for axis in axes)):
        point: Point = {}
        for part in parts:
            if not (isinstance(part, Mapping) and all(isinstance(path, str) for path in part)):
                raise UserError(f"A sweep yields dicts such as {{'aux.lr': 0.1}}, not {part!r}.")
            if shared := point.keys() & set(part):
                raise UserError(f"Two of the sweeps set {min(shared)}.")
            point |= {path: part[path] for path in part}
        if (name := name_of(point)) in points:
            raise UserError(f"The sweep has the point {name} twice.")
        points[name] = point
        if len(points) > MAX_POINTS:
            raise UserError(f"The sweep has more than {MAX_POINTS} points.")
    if not points:
        raise UserError("The sweep has no points: one of its lists or functions is empty.")
    return list(points.values())


def config_args(point: Point) -> Point:
    """Its values for `ConfigArgs`. What they do, such as choose a lambda, the config may hide."""
    return {path: value for path, value in point.items() if path.startswith("__args__.")}


def name_of(point: Point) -> str:
    """A folder's name, which depends on this point alone. If it loses anything, it gains a hash.

    >>> name_of({"seed": 1, "aux.lr": 0.01})
    'aux-lr=0.01,seed=1'
    >>> name_of({"aux.data": "../MNIST"})
    'aux-data=_.._MNIST_~9b32af1d46'
    """
    point = dict(sorted(point.items()))
    label = ",".join(f"{path}={_spell(value)}" for path, value in point.items()) or "default"
    # To Windows, a name like "aux.anything" is a device.
    label = re.sub(rf"^({WINDOWS_DEVICE})\.", r"\1-", label)
    name = re.sub(r"[^A-Za-z0-9_.=,+-]+|\.$", "_", label)[:_MAX_NAME]
    return name if name == label.lower() else f"{name}~{digest(ConfigDict(point).to_json())}"


def to_json(values: Point) -> str:
    """Refuses values that JSON could only describe."""
    text = ConfigDict(values).to_json(indent=None)
    if '{"__description__":' in text:
        raise UserError(
            "A sweep's values name folders and go to other processes, so they cannot be lambdas, "
            "arrays or classes of the config file. Let ConfigArgs choose those, and sweep "
            "'__args__.NAME'."
        )
    return text


def digest(text: str) -> str:
    """A hash that is the same in every process."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:10]


def _spell(value: Any) -> str:
    """Text is quoted where it could be taken for something else."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    is_word = re.fullmatch(r"(?!(none|true|false|inf|nan)$)[A-Za-z][\w.-]*", str(value))
    return repr(value) if type(value) is str and not is_word else str(value)


def _from_functions(file: ConfigFile, names: str) -> list[Iterable[Any]]:
    functions = {
        name: function
        for name, function in vars(file.module).items()
        if re.fullmatch(r"sweep(_\w+)?", name) and callable(function)
    }
    wanted = [f"sweep_{name.strip()}".removesuffix("_") for name in names.split(",")]
    axes = []
    for name in functions if names == "*" and functions else wanted:
        if name not in functions:
            raise UserError(f"{file.path} does not define {name}(). {suggest(name, functions)}")
        axes.append(functions[name]() or ())
    return axes


def listed(sweep: str) -> list[Point]:
    """An item that is not in quotes is read as the value of a `--cfg` flag is."""
    path, _, text = (part.strip() for part in sweep.partition("="))
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        node = None
    if not isinstance(node, ast.List):
        raise UserError(f"Cannot read {sweep}. Write a list, as in 'seed=[0, 1]'.")
    return [
        {path: item.value}
        if isinstance(item, ast.Constant) and isinstance(item.value, str)
        else {path: FlagText(ast.get_source_segment(text, item))}
        for item in node.elts
    ]
