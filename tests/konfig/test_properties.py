import copy
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kauldron_lite import konfig, kontext

with konfig.imports():
    import fractions
    import types

MARKS = ["__const__", "__float__", "__id__", "__items__", "__tuple__"]
NAMES = st.sampled_from(["a", "b", "items", "keys", "ref", "to_json", "lock"])
KEYS = NAMES | st.sampled_from([*MARKS, "0", "a.b"]) | st.text(max_size=3) | st.integers(-2, 2)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)


def literals(children):
    items = st.lists(children, max_size=3)
    return items | items.map(tuple) | st.dictionaries(KEYS, children, max_size=3)


def calls(children):
    fields = st.dictionaries(NAMES, children, max_size=3)
    return fields.map(lambda fields: types.SimpleNamespace(**fields))


LITERALS = st.recursive(SCALARS, literals, max_leaves=6)
LEAVES = (
    SCALARS
    | st.just(fractions.Fraction)
    | st.integers(1, 9).map(lambda denominator: fractions.Fraction(1, denominator))
    | st.builds(slice, st.none(), st.integers())
    | st.frozensets(st.integers(0, 7))
)
VALUES = st.recursive(LEAVES, lambda x: literals(x) | calls(x), max_leaves=8)
# As a field, a dict is taken as it is. The constructor would read the marks in it as JSON's.
CONFIGS = st.dictionaries(KEYS, VALUES, max_size=4).map(lambda x: konfig.ConfigDict(x=x).x)


def built(cfg):
    """As text, in which NaN equals itself, and True, 1 and 1.0 differ."""
    return repr(konfig.resolve(cfg, freeze=False))


@given(CONFIGS)
def test_a_config_builds_the_same_after_strict_json(cfg):
    text = konfig.ConfigDict.to_json(cfg)
    json.loads(text, parse_constant=pytest.fail)
    again = konfig.ConfigDict.from_json(text)
    assert built(again) == built(cfg) == built(konfig.ConfigDict(json.loads(text)))
    assert konfig.ConfigDict.to_json(again) == text
    assert konfig.differences(text, text) == []


@given(calls(SCALARS), st.lists(st.booleans(), max_size=4))
def test_json_keeps_which_calls_are_one_object(call, shares):
    cfg = konfig.ConfigDict(first=call, rest=[call if x else copy.deepcopy(call) for x in shares])
    again = konfig.resolve(konfig.ConfigDict.from_json(cfg.to_json()))
    assert [other is again["first"] for other in again["rest"]] == shares


@given(LITERALS, st.booleans())
def test_the_text_of_a_literal_sets_that_literal(value, has_a_default):
    is_text = isinstance(value, str)
    assume(not is_text or (value != "None" and not value.startswith("py::")))
    cfg = konfig.ConfigDict(x=type(value)() if has_a_default else None)
    text = value if is_text and has_a_default else repr(value)
    konfig.apply_overrides(cfg, {"x": konfig.FlagText(text)})
    assert built(cfg) == repr({"x": value})


def places(value, above=()):
    """The path of each value inside nested literals."""
    items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    for key, child in items.items() if isinstance(items, dict) else ():
        yield (*above, key)
        yield from places(child, (*above, key))


@given(LITERALS, st.data())
def test_an_override_changes_one_place_which_is_the_only_difference(value, data):
    plain, cfg = {"x": copy.deepcopy(value)}, konfig.ConfigDict(x=value)
    path, before = data.draw(st.sampled_from(list(places(plain)))), cfg.to_json()
    konfig.apply_overrides(cfg, {str(kontext.Path(*path)): "a new value"})
    kontext.set_by_path(plain, path, "a new value")
    assert built(cfg) == repr(plain)
    ((where, _, new),) = konfig.differences(before, cfg.to_json())
    assert new == "'a new value'"

    replayed = konfig.ConfigDict.from_json(before)
    konfig.apply_overrides(replayed, {where: "a new value"})
    assert built(replayed) == repr(plain)


def test_a_key_of_digits_is_not_spelt_as_a_position():
    def saved(value):
        return konfig.ConfigDict(names={"0": value}, call=fractions.Fraction(value)).to_json()

    assert [where for where, *_ in konfig.differences(saved(1), saved(2))] == [
        "names['0']",
        "call[0]",
    ]
