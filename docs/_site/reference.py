"""A Griffe extension that shows a class as it is called: with every field as a parameter.

Fields and methods that come from a private base appear on the public class.
"""

import re

import griffe

# These make a dataclass of each subclass, with no decorator for Griffe to see.
IMPLICIT_DATACLASSES = {"flax.linen.Module", "kauldron_lite.evals._base.EvaluatorBase"}
DATACLASS = griffe.Decorator(griffe.ExprName("dataclasses.dataclass"), lineno=0, endlineno=0)
BARE_DOCTEST = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)
# Defaults whose names a reader cannot look up.
SPELT_OUT = {"AUTO", "MAX_BYTES", "PLATFORMS", "_BYTES", "_IMAGE", "_TOKENS"}
LISTS = (griffe.DocstringSectionAttributes, griffe.DocstringSectionParameters)


def walk(parent):
    for member in parent.members.values():
        if not member.is_alias:
            yield member
            yield from walk(member)


def bases_of(cls):
    """The path of each base, direct or not, in this package or outside it."""
    return {base.canonical_path for x in [cls, *cls.mro()] for base in x.bases}


def listed(cls):
    """What the docstring of `cls` says of each field or argument."""
    sections = cls.docstring.parse("google", warnings=False) if cls.docstring else []
    return {x.name.lstrip("*"): x for s in sections if isinstance(s, LISTS) for x in s.value}


def shown_default(default):
    """`inherit("seed")` reads as `trainer.seed`, and a constant or a factory as what it gives."""
    if found := re.fullmatch(r"inherit\('(.*)'\)", str(default)):
        return f"trainer.{found[1]}".rstrip(".")
    if found := re.fullmatch(r"\(lambda: (.*)\)\(\)", str(default)):
        return found[1]
    if found := re.fullmatch(r"functools\.partial\(([\w.]+), (.*)\)\(\)", str(default)):
        return f"{found[1]}({found[2]})"
    if isinstance(default, griffe.ExprName) and str(default) in SPELT_OUT:
        return default.parent.modules_collection[default.canonical_path].value
    return default


def describe_constructor(cls):
    own, init = listed(cls), cls.all_members["__init__"]
    known = {name: x for base in reversed(cls.mro()) for name, x in listed(base).items()} | own
    parameters = [x for x in init.parameters if x.name[0] != "_"]
    for parameter in parameters:
        parameter.default = shown_default(parameter.default)
    cls.set_member(
        "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
    )

    rows = [
        griffe.DocstringParameter(
            x.name, description=known[x.name].description, annotation=x.annotation, value=x.default
        )
        for x in sorted(parameters, key=lambda x: x.name not in own)
        if x.name in known
    ]
    attributes = [x for name, x in own.items() if name not in init.parameters]
    cls.docstring.parser = "google"
    sections = cls.docstring.parsed
    sections[:] = [x for x in sections if not isinstance(x, LISTS)]
    sections += [griffe.DocstringSectionParameters(rows)] if rows else []
    sections += [griffe.DocstringSectionAttributes(attributes)] if attributes else []


def public_bases(cls, public):
    private = {x.name: x for x in cls.resolved_bases if x.path not in public}
    for base in cls.bases:
        found = private.get(base.canonical_name)
        yield from public_bases(found, public) if found else [base]


class Reference(griffe.Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name != "kauldron_lite":
            return
        objects = list(walk(pkg))
        for docstring in filter(None, (x.docstring for x in objects)):
            docstring.value = BARE_DOCTEST.sub(r"```pycon\n\g<0>\n```", docstring.value)

        for function in (x for x in objects if x.is_function):
            for parameter in function.parameters:
                parameter.default = shown_default(parameter.default)

        classes = [x for x in objects if x.is_class]
        for cls in classes:
            if bases_of(cls) & IMPLICIT_DATACLASSES and not cls.decorators:
                cls.decorators = [DATACLASS]
        griffe.DataclassesExtension().on_package(pkg=pkg)

        modules = [x for x in objects if x.is_module]
        exported = {str(name) for module in modules for name in module.exports or ()}
        public = {cls.path: cls for cls in classes if cls.name in exported and cls.docstring}
        for cls in public.values():
            if "__init__" in cls.all_members:
                describe_constructor(cls)
        inherited = {path: self.from_private_bases(cls, public) for path, cls in public.items()}
        bases = {path: list(public_bases(cls, public)) for path, cls in public.items()}
        for path, cls in public.items():
            cls.members, cls.bases = cls.members | inherited[path], bases[path]

    @staticmethod
    def from_private_bases(cls, public):
        """The documented members that no public base shows."""
        elsewhere = {x.path for base in cls.mro() if base.path in public for x in base.mro()}
        private = [x for x in cls.mro() if x.path not in {*public, *elsewhere}]
        members = {
            name: x for base in reversed([cls, *private]) for name, x in base.members.items()
        }
        return {name: x for name, x in members.items() if x.docstring}
