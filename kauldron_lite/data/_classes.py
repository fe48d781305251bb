"""Whether a number stands for the same class in two sets of data."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, brief
from kauldron_lite.data import _transforms as transforms
from kauldron_lite.data._transforms._apply import as_list, is_augmentation

# The classes in the order of their numbers, by field. A one-hot part of one is "field/column".
Classes = dict[str, list[Any]]

_KEEP_NUMBERS = (transforms.Cast, transforms.Rearrange)
_KEYED = (transforms.ElementWiseTransform, transforms.ElementWiseRandomTransform)


def classes_of(holder: Any) -> Classes:
    """What a loader or a pipeline says of its classes, as plain JSON values."""
    classes = holder.classes_by_field() if hasattr(holder, "classes_by_field") else {}
    return json.loads(json.dumps(classes, default=_plain))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def in_order(classes: Iterable[Any]) -> list[Any]:
    """Classes that a user has listed. A set of strings has another order in each process."""
    return sorted(classes) if isinstance(classes, set | frozenset) else list(classes)


def keys_of(readers: Iterable[Any]) -> set[str]:
    """The keys of some models, losses and metrics."""
    return set(map(str, jax.tree.leaves([kontext.get_keypaths(reader) for reader in readers])))


def is_read(field: str, keys: Collection[str]) -> bool:
    """Whether one of the keys leads into that field of the batch."""
    paths = (kontext.Path.from_str(key).parts for key in keys)
    return any(
        path[0] == "batch" and f"{field}/".startswith(f"{path[1]}/") for path in paths if path[1:]
    )


def check_classes(
    known: Mapping[str, list[Any]],
    ds: Any,
    name: str,
    source: str,
    keys: Collection[str],
    remedy: str,
) -> None:
    """Says so if `ds`, which is called `name`, numbers its classes otherwise than `source` does.

    It is an error only where it cannot be meant: a class has another number, no transform can
    have mended that, and one of `keys` reads it.
    """
    for field, now in (classes_of(ds) if known else {}).items():
        then_names, names = (list(map(_name, x)) for x in (known.get(field, now), now))
        is_one_hot = "/" in field  # Then even a class too few shifts the features after it.
        if names == then_names[: None if is_one_hot else len(names)]:
            continue
        numbers = {x: number for number, x in enumerate(then_names)}
        odd = [n for n, x in enumerate(names) if then_names[n : n + 1] != [x]]
        moved = [n for n in odd if names[n] in numbers]
        problem = (
            f"{name} has the classes {brief(now)} in {field!r}, but {source} has "
            f"{brief(known[field])}."
        )
        if moved:
            n = moved[0]
            problem += f" So {now[n]!r} is number {n} here, and {numbers[names[n]]} there."
        elif odd:
            problem += f" So {now[odd[0]]!r} is new."
        if moved and is_read(field, keys) and not _may_renumber(ds, field.partition("/")[0]):
            raise UserError(f"{problem} {remedy}")
        logging.getLogger(__name__).warning("%s Is that intended? %s", problem, remedy)


def _name(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _may_renumber(ds: Any, field: str) -> bool:
    def may(transform: Any) -> bool:
        if isinstance(transform, transforms.Elements):
            return field in {*transform.copy.values(), *transform.rename.values()}
        if isinstance(transform, _KEYED):
            sources = {old for old, new in transform.key.items() if new == field}
            return bool(sources - ({field} if type(transform) in _KEEP_NUMBERS else set()))
        return not isinstance(transform, transforms.AddConstants)

    is_mixed = any(_may_renumber(part, field) for part in getattr(ds, "datasets", ()))
    on_device = filter(None, as_list(getattr(ds, "batch_transforms", ())))
    if not all(map(is_augmentation, on_device)):
        return True
    return is_mixed or any(map(may, as_list(getattr(ds, "transforms", ()))))
