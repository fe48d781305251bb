"""What import-linter's layers leave open: cycles between files, and private names."""

import ast
import collections
import graphlib
import importlib
import inspect
import pathlib
import re

import pytest

import kauldron_lite

ROOT = pathlib.Path(kauldron_lite.__file__).parent

# What a base class offers to its subclasses in any package, to override or to call on `self`.
PROTECTED = {"_assert_root_cfg_resolved", "_before_update", "_prepare", "_require_filled", "_step"}


def is_private(name):
    of_named_tuples = ("_asdict", "_fields", "_make", "_replace")
    return bool(re.fullmatch(r"_[a-zA-Z]\w*(?<!_)", name)) and name not in of_named_tuples


def package_of(module):
    return module.partition(".")[0]


def read_modules():
    """The syntax of each file, by its dotted name below `kauldron_lite`."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
            ast.parse(path.read_bytes())
        )
        for path in sorted(ROOT.rglob("*.py"))
        if path != ROOT / "__init__.py"
    }


def imported_names(tree):
    """Each of our own that is imported anywhere: in a function or under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                root, _, name = (prefix + alias.name).partition(".")
                if root == "kauldron_lite":
                    yield name


def find_cycle(modules):
    """Some files that import each other in a circle, if there are any."""
    imports = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported_names(x)}
        for module, x in modules.items()
    }
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def defined_members(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.Module(body) | ast.ClassDef(body=body):
                for statement in body:
                    match statement:
                        case ast.FunctionDef(name) | ast.ClassDef(name):
                            yield name
                        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                            yield name


def used_members(tree):
    """Each attribute that is named, and whether it is taken from the object itself."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
            ):
                yield name, ast.unparse(owner) in ("self", "cls", "super()")


def private_uses(modules):
    """Each (package, name) where a package imports or reads a private name of another's."""
    owners = collections.defaultdict(set)
    for module, tree in modules.items():
        for name in filter(is_private, defined_members(tree)):
            owners[name].add(package_of(module))
    for module, tree in modules.items():
        package = package_of(module)
        for owner, *names in (name.split(".") for name in imported_names(tree)):
            if owner != package:
                yield from ((package, name) for name in filter(is_private, names))
        for name, is_own in used_members(tree):
            if owners[name] and package not in owners[name] and not (is_own and name in PROTECTED):
                yield package, name


def private_overrides(modules):
    """Each (package, name) where a class replaces a private member of another package's class."""

    def package(cls):
        root, _, module = cls.__module__.partition(".")
        return package_of(module) if root == "kauldron_lite" else None

    for name in modules:
        module = importlib.import_module(f"kauldron_lite.{name}")
        for cls in filter(package, filter(inspect.isclass, vars(module).values())):
            written = set(filter(is_private, defined_members(modules[name]))) & set(vars(cls))
            for base in cls.__mro__:
                if package(base) not in (None, package(cls)):
                    yield from ((package(cls), x) for x in written & set(vars(base)) - PROTECTED)


def test_no_files_import_each_other():
    assert find_cycle(read_modules()) == []


def test_no_package_uses_a_private_name_of_another():
    modules = read_modules()
    found = {*private_uses(modules), *private_overrides(modules)}
    assert sorted(found) == []


@pytest.mark.parametrize(
    ("source", "is_cycle"),
    [
        ("from kauldron_lite.a._one import One", True),
        ("import kauldron_lite.a._one", True),
        ("def late():\n from kauldron_lite.a import _one", True),
        ("if TYPE_CHECKING:\n from kauldron_lite.a import One", True),
        ("from kauldron_lite.a import _leaf", False),
    ],
)
def test_what_counts_as_a_cycle(source, is_cycle):
    sources = {
        "a": "from kauldron_lite.a._one import One",
        "a._one": "from kauldron_lite.a import _two",
        "a._two": source,
        "a._leaf": "",
    }
    assert bool(find_cycle({name: ast.parse(x) for name, x in sources.items()})) == is_cycle


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("from kauldron_lite.a._one import One", ["_one"]),
        ("from kauldron_lite.a import _one", ["_one"]),
        ("one._field, self._field, getattr(one, '_field', None)", ["_field"] * 3),
        ("one._step()", ["_step"]),
        ("self._step(), super()._step(), row._replace()", []),
        ("from kauldron_lite._errors import UserError", []),
    ],
)
def test_what_counts_as_a_private_use(source, names):
    sources = {"a._one": "class One:\n def _step(self):\n  self._field = 1", "b._two": source}
    found = private_uses({name: ast.parse(x) for name, x in sources.items()})
    assert list(found) == [("b", name) for name in names]
