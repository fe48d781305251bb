import copy

import jax
from hypothesis import example, given
from hypothesis import strategies as st

from kauldron_lite import kontext
from kauldron_lite._errors import UserError

NAMES = st.sampled_from(["a", "b", "0", "-1", "a.b", "*", "**", "]", "'\"", ""]) | st.text(
    max_size=4
)
ENDS = st.none() | st.integers(-9, 9)
INDICES = ENDS | st.just(...) | st.builds(slice, ENDS, ENDS, ENDS)
PARTS = NAMES | INDICES | st.lists(INDICES, max_size=3).map(tuple)


def containers(children):
    items = st.lists(children, min_size=1, max_size=3)
    keyed = [st.dictionaries(x, children, min_size=1, max_size=3) for x in (NAMES, st.integers())]
    return st.one_of(items, items.map(tuple), *keyed)


def numbered(tree):
    leaves, structure = jax.tree.flatten({"root": tree})
    return structure.unflatten(range(len(leaves)))


TREES = st.recursive(st.just(0), containers, max_leaves=8).map(numbered)


@given(st.lists(PARTS, max_size=5))
@example(["batch", "मूल्य", "l·l"])
def test_a_path_reads_back_from_its_text(parts):
    path = kontext.Path(*parts)
    assert kontext.Path.from_str(str(path)) == path


@given(st.text("ab01.*[]:,'\"-/ \\", max_size=10))
def test_any_text_is_a_path_or_is_refused_by_name(text):
    try:
        path = kontext.Path.from_str(text)
    except UserError as error:
        assert repr(text) in str(error)
    else:
        assert kontext.Path.from_str(str(path)) == path


@given(TREES)
def test_each_leaf_has_a_key_of_its_own_that_finds_it_alone(tree):
    flat = kontext.flatten_with_path(tree)
    assert list(flat.values()) == jax.tree.leaves(tree)
    for key, leaf in flat.items():
        assert kontext.get_by_path(tree, key) == leaf
        assert jax.tree.leaves(kontext.filter_by_path(tree, key)) == [leaf]


@given(TREES, st.data())
def test_setting_a_key_changes_its_leaf_alone(tree, data):
    flat, changed = kontext.flatten_with_path(tree), copy.deepcopy(tree)
    key = data.draw(st.sampled_from(list(flat)))
    assert kontext.set_by_path(changed, key, "new") == [key]
    assert kontext.flatten_with_path(changed) == flat | {key: "new"}
    assert jax.tree.structure(changed) == jax.tree.structure(tree)


@given(TREES, st.sampled_from("ab"))
def test_two_stars_find_a_name_at_any_depth(tree, name):
    tree[name] = -1
    paths = {x: kontext.Path.from_jax_path(path) for path, x in jax.tree.leaves_with_path(tree)}
    expected = [leaf for leaf, path in paths.items() if name in path.parts]
    assert jax.tree.leaves(kontext.filter_by_path(tree, f"**.{name}")) == expected
