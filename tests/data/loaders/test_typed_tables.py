"""JSON and Parquet say what their values are, so nothing in them is tidied or guessed."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from kauldron_lite import kd
from kauldron_lite._errors import UserError


def as_lines(records, **options):
    return "\n".join(json.dumps(record, **options) for record in records)


# From the values of a column `a`, a file's content and its name.
FORMATS = {
    "JSON Lines": lambda a: (as_lines([{"a": x} for x in a], ensure_ascii=False), "t.jsonl"),
    "JSON objects in a row": lambda a: (as_lines([{"a": x} for x in a], indent=1), "t.json"),
    "a JSON list": lambda a: (json.dumps([{"a": x} for x in a], indent=1), "t.json"),
    "Parquet": lambda a: ({"a": a},),
}
each_format = pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)
TRAPS = ["", " ", "NA", "null", "007", "1", "true", "e\u0301", "a\xa0b", "a\r\nb", "\u2028", "a\0"]


@each_format
@settings(max_examples=15, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text() | st.sampled_from(TRAPS), min_size=2, max_size=4))
@example(["  pass\n", " b"])
@example(["a", ""])
@example(TRAPS)
def test_strings_are_exactly_as_stored(table, save, texts):
    loader = table(*save(texts))
    assert loader()["a"].tolist() == texts
    assert table(*save(texts), types={"a": "str"})()["a"].tolist() == texts
    assert table(*save([texts, texts]))()["a"].tolist() == [texts, texts]
    nested = table(*save([{"b": text} for text in texts]))
    assert nested()["a.b"].tolist() == texts


@pytest.mark.parametrize("save", list(FORMATS.values())[:3], ids=list(FORMATS)[:3])
def test_the_streaming_reader_of_json_keeps_them_too(table, save):
    ds = kd.data.py.Json(table(*save(TRAPS)).path, shuffle=False, batch_size=99, num_workers=0)
    assert [batch["a"].tolist() for batch in ds.one_pass()] == [TRAPS]


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_each_of_arrows_strings_is_text(table, kind):
    texts = pa.array([" 1", "2"]).cast(kind)
    assert table({"a": texts})()["a"].tolist() == [" 1", "2"]
    lists = pa.ListArray.from_arrays([0, 1, 2], texts)
    assert table({"a": lists})()["a"].tolist() == [[" 1"], ["2"]]


def test_strings_among_numbers_are_kept(table):
    text = as_lines({"a": x} for x in [" x ", "", "y\n", 4])
    assert table(text, "t.jsonl")()["a"].tolist() == [" x ", "", "y\n", "4"]


@each_format
def test_only_null_is_missing_among_strings(table, save, caplog):
    file = save(["a", None, ""])
    with pytest.raises(UserError, match="column 'a': The value is missing"):
        table(*file)()
    assert table(*file, fill={"a": "x"})()["a"].tolist() == ["a", "x", ""]
    assert "missing={'a': ['']} to fill it" in caplog.text
    assert table(*file, fill={"a": "x"}, missing={"a": [""]})()["a"].tolist() == ["a", "x", "x"]


def test_pythons_nan_among_strings_is_no_word(table):
    text = as_lines({"a": x} for x in ["a", "b", np.nan])
    assert table(text, "t.jsonl", fill={"a": "x"})()["a"].tolist() == ["a", "b", "x"]


@each_format
def test_a_decimal_comma_applies_only_to_strings(table, save):
    options = {"decimal": ",", "types": {"a": "float"}}
    assert table(*save([1.234, 2.345]), **options)()["a"].tolist() == [1.234, 2.345]
    assert table(*save([[1.234], [2.345]]), **options)()["a"].tolist() == [[1.234], [2.345]]
    assert table(*save(["1.234", "2,5"]), **options)()["a"].tolist() == [1234, 2.5]


@each_format
def test_lists_of_objects_are_named(table, save):
    with pytest.raises(UserError, match=r"column 'a': .* neither numbers nor text. Leave it out"):
        table(*save([[{"role": "user"}], [{"role": "bot"}]]))()


@pytest.mark.parametrize(
    "cells",
    [[b"\xff\xd8", b"\x89"], pa.array([[("k", 1)]] * 2, pa.map_(pa.string(), pa.int32()))],
    ids=["bytes", "map"],
)
def test_other_values_of_parquet_are_named(table, cells):
    with pytest.raises(UserError, match=r"column 'a': .* neither numbers nor text"):
        table({"a": cells, "n": [1, 2]})()
    assert table({"a": cells, "n": [1, 2]}, columns=["n"])()["n"].tolist() == [1, 2]


@pytest.mark.parametrize("odd", [3, ["x"]])
def test_a_column_of_json_that_is_left_out_is_not_checked(table, odd):
    text = as_lines([{"a": [1], "n": 1}, {"a": odd, "n": 2}])
    with pytest.raises(UserError, match=r"column 'a'.* leave it out with columns"):
        table(text, "t.jsonl")()
    assert table(text, "t.jsonl", columns=["n"])()["n"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_a_json_list_gives_its_rows(table, name):
    assert table('[{"n": 1}, {"n": 2}]', name)()["n"].tolist() == [1, 2]
    assert table('[\n{"n": 1},\n{"n": 2}\n]\n', name, skip_lines=[2])()["n"].tolist() == [2]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('[{"n": 1},\r\n\r\n {"n": null}]', "line 3, column 'n': The value is missing"),
        ('[{"n": 1},\n2]', "line 2: Each row must be a JSON object"),
        ('[{"n": 1},\n{"n": 2, "n": 3}]', "line 2: It has the key 'n' twice"),
        ('[{"n": 1},\n{"n": 2}', "line 2: This is not JSON"),
        ('[{"n": 1},\n', "line 1: This is not JSON"),
        ('[{"n": 1},\n]', "line 2: This is not JSON"),
        ('[{"n": 1}\n{"n": 2}]', "line 1: This is not JSON"),
        ('[{"n": 1}]\n[{"n": 2}]', "line 1: This is not JSON"),
        (" [ ]\n", "It holds no rows"),
    ],
)
def test_a_bad_json_list_is_named_with_its_line(table, text, error):
    with pytest.raises(UserError, match=rf"t\.json: {error}"):
        table(text, "t.json")()


@pytest.mark.parametrize("text", ['{"n": {"0": 1, "1": 2}}', '{"n": [1, 2]}'])
def test_one_object_of_columns_is_not_taken_for_a_row_in_silence(table, text, caplog):
    table(text, "t.json")()
    assert "t.json: It is one object" in caplog.text


@pytest.mark.parametrize(
    ("kind", "fill"),
    [("bool", -1), ("bool", 2), ("float32", 1e39), ("float16", 1e5), ("int8", 2**63)],
)
def test_a_fill_that_its_column_cannot_hold_is_refused(table, kind, fill):
    cells = pa.array(np.ones(2, kind), mask=np.array([False, True]))
    with pytest.raises(UserError, match=r"row 2, column 'a': .* does not fit its type"):
        table({"a": cells}, fill={"a": fill})()


@pytest.mark.parametrize("suffix", [".gzip", ".gz"])
def test_parquet_under_the_name_of_its_compression(table, suffix):
    content = table({"a": [1]}).path.read_bytes()
    assert table(content, f"t.parquet{suffix}")()["a"].tolist() == [1]
