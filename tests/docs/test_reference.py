"""Every public name has an entry in docs/reference/ and a docstring that describes its arguments.

    python -m tests.docs.test_reference                    # Lists what is missing, by file.
    python -m tests.docs.test_reference kd.nn data/py/     # Only these namespaces or paths.

A method that overrides a documented one needs no docstring, and an inherited field is described by
the class that declares it. An object with several names has one entry, and the others are listed.
"""

import dataclasses
import functools
import inspect
import pathlib
import pydoc
import re
import sys

import flax.linen as nn
import griffe
import pytest

from kauldron_lite import compat, kd, konfig
from tests.docs import pages
from tests.release.public_api import OVERRIDABLE, is_ours


def namespaces(name, module):
    yield name, module
    for part in module.__all__:
        if inspect.ismodule(value := getattr(module, part)) and value is not konfig:
            yield from namespaces(f"{name}.{part}", value)


NAMESPACES = dict(namespaces("kd", kd)) | {"konfig": konfig, "kauldron_lite.compat": compat}
PUBLIC = {
    f"{namespace}.{name}": getattr(module, name)
    for namespace, module in NAMESPACES.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
REFERENCE = "".join(x.read_text("utf-8") for x in sorted(pages.ROOT.glob("docs/reference/*.md")))
ENTRIES = re.findall(r"^::: (\S+)$", REFERENCE, re.MULTILINE)


def docstring(value):
    """Its own, and not the signature that `dataclasses` puts in the place of a missing one."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def described(value):
    """The names under `Args:` and `Attributes:`, as mkdocstrings reads them."""
    sections = griffe.Docstring(docstring(value)).parse("google", warnings=False)
    lists = [x.value for x in sections if x.kind.value in ("parameters", "attributes")]
    return {item.name.lstrip("*") for items in lists for item in items if item.description}


def arguments(function):
    names, is_method = list(inspect.signature(function).parameters), "." in function.__qualname__
    return names[1:] if is_method and names[:1] in (["self"], ["cls"]) else names


def function_gaps(function):
    if not docstring(function):
        yield "no docstring"
    takes = arguments(function) if callable(function) else []
    if lacking := [x for x in takes if x not in described(function) and x[0] != "_"]:
        yield f"Args lacks {', '.join(lacking)}"
    if stale := described(function) - set(takes):
        yield f"takes no {', '.join(sorted(stale))}"


def fields(cls):
    """Those that this class declares, and no base of it."""
    if dataclasses.is_dataclass(cls):
        names = {x.name for x in dataclasses.fields(cls) if x.init and x.name[0] != "_"}
    else:
        names = set(getattr(cls, "_fields", ()))
    names -= {"parent", "name"} if issubclass(cls, nn.Module) else set()
    names -= {x for base in filter(is_ours, cls.__mro__[1:]) for x in fields(base)}
    return [name for name in inspect.get_annotations(cls) if name in names]


def methods(cls):
    """Its own public methods and properties, less bare overrides of documented ones."""
    for name, member in vars(cls).items():
        value = member.__func__ if isinstance(member, classmethod | staticmethod) else member
        is_method = inspect.isfunction(value) and name not in inspect.get_annotations(cls)
        is_method &= getattr(value, "__module__", None) == cls.__module__  # Not one that Flax adds.
        is_property = isinstance(value, property | functools.cached_property)
        is_public = name in OVERRIDABLE or not name.startswith(("_", "tree_"))
        overrides = any(name in vars(base) for base in cls.__mro__[1:])
        if (is_method or is_property) and is_public and (docstring(value) or not overrides):
            yield name, value


def class_gaps(cls, public):
    """`cls` is `public`, or a private base whose fields either of them may describe."""
    if lacking := [x for x in fields(cls) if x not in described(cls) | described(public)]:
        yield cls, "", f"Attributes lacks {', '.join(lacking)}"
    init = inspect.unwrap(vars(cls).get("__init__", object.__init__))
    is_written = inspect.isfunction(init) and init.__code__.co_filename == inspect.getfile(cls)
    if is_written and (lacking := [x for x in arguments(init) if x not in described(cls)]):
        yield cls, "", f"Args lacks {', '.join(lacking)}"
    for name, method in methods(cls):
        yield from ((cls, f".{name}", gap) for gap in function_gaps(method))


def private_bases(cls):
    """Those that the reference shows as a part of `cls`."""
    for base in filter(is_ours, cls.__bases__):
        if not any(base is value for value in PUBLIC.values()):
            yield from (base, *private_bases(base))


@functools.cache
def source():
    return griffe.load("kauldron_lite", search_paths=[pages.ROOT], allow_inspection=False)


def gaps(name):
    """Each thing that a public name lacks, after the file that should have it."""
    value, (namespace, _, last) = PUBLIC[name], name.rpartition(".")
    if name not in ENTRIES:
        is_alias = any(PUBLIC.get(entry) is value for entry in ENTRIES)
        if not (is_alias and f"`{name}`" in REFERENCE):
            yield f"docs/reference/: add the line '::: {name}'"
        return
    if not (is_ours(value) and (inspect.isclass(value) or inspect.isfunction(value))):
        written = source().modules_collection[f"{NAMESPACES[namespace].__name__}.{last}"]
        if not written.docstring:
            yield f"{written.relative_package_filepath}: {last}: no docstring below the assignment"
        return
    if inspect.isclass(value):
        found = [] if docstring(value) else [(value, "", "no docstring")]
        found += [gap for cls in [value, *private_bases(value)] for gap in class_gaps(cls, value)]
    else:
        found = [(value, "", gap) for gap in function_gaps(value)]
    for owner, member, gap in found:
        file = pathlib.Path(sys.modules[owner.__module__].__file__).relative_to(pages.ROOT)
        yield f"{file.as_posix()}: {owner.__name__}{member}: {gap}"


def gaps_in(namespace):
    names = [name for name in PUBLIC if name.rpartition(".")[0] == namespace]
    return sorted({gap for name in names for gap in gaps(name)})


@pytest.mark.parametrize("namespace", sorted(NAMESPACES))
def test_every_public_name_is_described(namespace):
    assert docstring(NAMESPACES[namespace])
    assert not (missing := gaps_in(namespace)), "\n".join(missing)


def test_every_entry_is_a_public_name_and_stands_once():
    assert [name for name in ENTRIES if name not in PUBLIC or ENTRIES.count(name) > 1] == []


def test_help_lists_the_lazy_names():
    assert set(kd.__all__) <= set(re.findall(r"\w+", kd.__doc__))
    assert pydoc.locate("kauldron_lite.kd.nn.Gpt2") is kd.nn.Gpt2
    assert set(kd.nn.__all__) <= {name for name, _ in inspect.getmembers(kd.nn)}


def test_what_counts_as_a_gap():
    @dataclasses.dataclass
    class Half:
        """Half described.

        Attributes:
            told: Described.
        """

        told: int
        untold: int

        def bare(self): ...

        def renamed(self, new):
            """Its argument had another name.

            Args:
                old: Described.
            """

    assert [(member, gap) for _, member, gap in class_gaps(Half, Half)] == [
        ("", "Attributes lacks untold"),
        (".bare", "no docstring"),
        (".renamed", "Args lacks new"),
        (".renamed", "takes no old"),
    ]


if __name__ == "__main__":
    wanted = sys.argv[1:] or NAMESPACES
    paths = [x for x in wanted if x not in NAMESPACES]
    lines = {
        f"{gap}  [{namespace}]"
        for namespace in NAMESPACES
        for gap in gaps_in(namespace)
        if namespace in wanted or any(path in gap.partition(":")[0] for path in paths)
    }
    print(*sorted(lines), f"{len(lines)} missing", sep="\n")
