import csv
import datetime
import decimal
import gzip
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from kauldron_lite._errors import UserError
from kauldron_lite.data.loaders import Table

CSV = """name,id,weight kg,engine.size,electric
Citroën C3,007,1090,1.25,false
Ford,012,1350,-0.5,true
"""
CLEAN = {
    "name": np.array(["Citroën C3", "Ford"], object),
    "id": np.array(["007", "012"], object),
    "weight kg": np.array([1090, 1350]),
    "engine.size": np.array([1.25, -0.5]),
    "electric": np.array([False, True]),
}
RECORDS = [{name: CLEAN[name].tolist()[row] for name in CLEAN} for row in range(2)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
GERMAN = CSV.replace(",", ";").replace("1.25", "1,25").replace("0.5", "0,5")


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


SAVED = {
    "plain": str,
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "lines of spaces": lambda text: text.replace("\n", "\n  \n"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("name", "text"),
    [("t.csv", CSV), ("t.TSV", CSV.replace(",", "\t")), ("de.csv", GERMAN), ("t.jsonl", JSONL)],
    ids=["csv", "tsv", "german", "jsonl"],
)
def test_every_way_to_save_gives_the_same_arrays(table, name, text, save):
    assert_same(table(save(text), name)(), CLEAN)


QUOTED = "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines())
LAYOUTS = {
    "spaces": CSV.replace(",", " , "),
    "separate accents": unicodedata.normalize("NFD", CSV),
    "no-break spaces": CSV.replace(" C3", "\xa0C3").replace(" kg", "\xa0kg"),
    "quoted": QUOTED,
    "spaces around quotes": QUOTED.replace(",", " , "),
    "title": "Cars\n" + CSV,
    "padded title": "Cars,,,,\n,,,,\n" + CSV,
    "title with a comma": "Cars, 2024\n\n" + CSV,
    "comments": "# Exported\n# by us, today\n# Source: x\n" + CSV,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": CSV.replace("\n", "\n,,,,\n"),
    "trailing separators": CSV.replace("\n", ",\n"),
    "trailing separators in the data": CSV.replace("e\n", "e,\n"),
    "bars": CSV.replace(",", "|"),
    "upper-case booleans": CSV.replace("true", "TRUE"),
    "exponent and minus sign": CSV.replace("1.25", "125E-2").replace("-0.5", "−.5"),
    "thousands commas": CSV.replace("1090", '"1,090"'),
    "thousands points": GERMAN.replace("1090", "1.090").replace("1350", "1.350"),
    "thousands spaces": GERMAN.replace("1090", "1\xa0090"),
}


@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_arrays(table, text):
    assert_same(table(text)(), CLEAN)


# The text, the error, an option that settles it, and then the column `a`.
DOUBTS = [
    ("a,b\n1,x\n,y", "line 3, column 'a': The value is missing", {"fill": {"a": 0}}, [1, 0]),
    ("a\n1.5\nNaN\n", "line 3, column 'a': 'NaN' is missing", {"fill": {"a": 2}}, [1.5, 2]),
    ("a\n1\n\n3\n\n", "line 3, column 'a': The value is missing", {"fill": {"a": 2}}, [1, 2, 3]),
    ("a\nNA\n\nEU", "line 3, column 'a': The value is m", {"fill": {"a": ""}}, ["NA", "", "EU"]),
    ("a\n1\ntwo", "line 3, column 'a': 'two' is not a n", {"types": {"a": "str"}}, ["1", "two"]),
    ("a\n1\n0x1", "line 3, column 'a': '0x1' is not a n", {"types": {"a": "str"}}, ["1", "0x1"]),
    ("a\n1.5\ninf", "line 3, column 'a': 'inf' is not a n", {"skip_lines": [3]}, [1.5]),
    ("a\n1.5\n1e999", "line 3, column 'a': '1e999' is too large", {"skip_lines": [3]}, [1.5]),
    ("a\n5 kg", "line 2, column 'a': '5 kg' is not a n", {"types": {"a": "str"}}, ["5 kg"]),
    ("a\ntrue\nmaybe", "line 3, column 'a': 'maybe' is not true", {"skip_lines": [3]}, [True]),
    ("a;b\n1.234;x", "line 2, column 'a': '1.234' can be read in two", {"decimal": ","}, [1234]),
    ("a\tb\n1,234\tx", "line 2, column 'a': '1,234' can be read in", {"decimal": ","}, [1.234]),
    ("a\n1,5\n2,5\n", "Can '1' be the name", {"delimiter": ";"}, [1.5, 2.5]),
    (f"a\n{2**64}", "line 2, column 'a': .* too many", {"types": {"a": "str"}}, [str(2**64)]),
    (f"a\n0.5\n{2**53 + 1}", "line 3, .* too many", {"types": {"a": "float"}}, [0.5, 2**53]),
    ("a\n16777217.0", "line 2, .* rounded in float32", {"types": {"a": "int"}}, [2**24 + 1]),
    ("1,x\n2,y", "line 1: Can '1' be the name", {"header": ["a", "b"]}, [1, 2]),
    ("a,2024\n1,2", "line 1: Can '2024' be the name", {"header": 1}, [1]),
    ("Size,,Rest,\na,b,c,d\n1,2,3,4", "line 2: .* this row has 4", {"header": 2}, [1]),
    ("a,b\nkg,m\n1,2", "line 2, column 'a': 'kg' is not a n", {"skip_lines": [2]}, [1]),
    ("b,a\nx,1\nTotal,1", r"line 3: 'Total' .* skip_lines=\[3\]", {"skip_lines": [3]}, [1]),
    ("b,a\nx,1\nTotal,2", r"skip_lines=\[\]", {"skip_lines": []}, [1, 2]),
    ("a\nЖЮЛЯ".encode("cp1251"), "line 2: This is not UTF-8", {"encoding": "cp1251"}, ["ЖЮЛЯ"]),
]


@pytest.mark.parametrize(("text", "error", "options", "values"), DOUBTS)
def test_a_doubt_is_an_error_until_an_option_settles_it(table, text, error, options, values):
    with pytest.raises(UserError, match=rf"t\.csv: .*{error}"):
        table(text)()
    assert table(text, **options)()["a"].tolist() == values


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("a,b\n1,2\n3\n4,5", "line 3: The header names 2 columns, but this row has 1"),
        ("a,b\n1,2\n3,4,5", "line 3: .* this row has 3"),
        ("a,b\nx,y,z\nu,v,w", "line 2: .* this row has 3"),
        ("a,b\nx\ny\nz", "line 2: .* this row has 1"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2: A quote opens"),
        ('a,b\n1,"x\n2,"y"\n3,5"\n', "line 2: A quote opens"),
        ('a,b\n1,"No" she said\n', "line 2: A quote opens"),
        ('Title\n\na,b\n1,"x\ny"\n\n,\n2,z\noops,z', "line 9, column 'a': 'oops'"),
        ("a,a\n1,2", "2 columns are named 'a'"),
        ("a,,c\n1,2,3", "line 1: Column 2 has no name"),
        ("a,b\n", "It holds a header but no rows"),
        ("", "It holds no rows"),
        ("a\nnaïve\n".encode() + b"caf\xe9", "line 3: This is not UTF-8"),
        (gzip.compress(CSV.encode())[:-9], "Cannot read it"),
    ],
)
def test_a_broken_file_is_named_with_its_physical_line(table, text, error):
    with pytest.raises(UserError, match=rf"t\.csv: {error}"):
        table(text)()


def test_a_plus_sign_leaves_a_column_whole(table):
    assert_same(table("a\n1\n+3\n")(), {"a": np.array([1, 3])})


def test_values_stay_as_written(table):
    text = f',big,title,note\n0,{2**53 + 1},1917,"a,\n""b"""\n1,-1,Up,5" nail\n2,+3,Jaws,None\n'
    assert {name: column.tolist() for name, column in table(text)().items()} == {
        "unnamed": [0, 1, 2],
        "big": [2**53 + 1, -1, 3],
        "title": ["1917", "Up", "Jaws"],
        "note": ['a,\n"b"', '5" nail', "None"],
    }


@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize("pad", ["", " "])
def test_other_line_ends_change_no_value_and_no_line_number(table, end, pad):
    text = f'Title\n\n"a\nA",b\n"x\ny"{pad},1\n"z"{pad},2\n'.replace("\n", end)
    assert_same(table(text)(), {"a A": np.array(["x\ny", "z"], object), "b": np.array([1, 2])})
    with pytest.raises(UserError, match="line 8, column 'b': 'oops'"):
        table(f"{text}z,oops{end}")()
    assert table("a\n1\n\n3\n".replace("\n", end), fill={"a": 2})()["a"].tolist() == [1, 2, 3]


def test_a_cell_longer_than_the_limit_of_csv_is_read_and_the_limit_stays(table):
    limit = csv.field_size_limit()
    text = f'a,b\n"{"x" * (limit + 1)}",1\ny,2\n'
    for options in {}, {"skip_lines": [3]}:
        assert len(table(text, **options)()["a"][0]) == limit + 1
    with pytest.raises(UserError, match="line 4, column 'b': 'oops'"):
        table(text + "z,oops")()
    with pytest.raises(UserError, match="line 4: A quote opens"):
        table(text + '"z,3')()
    assert csv.field_size_limit() == limit


def test_a_file_of_many_blocks_is_checked_to_its_end(table):
    text = "a,b,c\n" + '1,"x\ny",7\n' * 200_000
    found = table(text + "2.5,z,007")()
    assert found["a"].sum() == 200_002.5
    assert found["c"][-2:].tolist() == ["7", "007"]
    with pytest.raises(UserError, match="line 400002, column 'a': 'oops'"):
        table(text + "oops,z,7")()
    assert len(table("a,b\n1," + "x" * 3_000_000)()["b"][0]) == 3_000_000


LATE = ["007", " 007", '"007"', "00.5", "0x1", "0", "-0", "+3", " 3 ", "1.5", "1e5", "1e999", "nan"]
LATE += [
    "-inf",
    "",
    "NA",
    "1_0",
    "1.5f",
    "tRUE",
    "1",
    str(2**53 + 1),
    str(2**63),
    '"1,090"',
    '"1"2',
]


@pytest.mark.parametrize("usual", ["7", "0.25", "true"])
@pytest.mark.parametrize("row", ["{},x\n", "x;{}\n", "{}\n"])
def test_a_late_oddity_is_read_as_python_reads_it(table, usual, row):
    """Arrow converts a column that starts plainly, unless skip_lines sends the file to Python."""

    def outcome(text, **options):
        try:
            values = table(text, **options)()["a"]
        except UserError as error:
            return str(error)
        assert values.flags.writeable
        return values.dtype, values.tolist()

    for cell in LATE:
        text = row.format("a") + row.format(usual) * 120 + row.format(cell) + row.format(usual)
        assert outcome(text) == outcome(text, skip_lines=[999]), cell


def test_a_cut_between_blocks_splits_no_value_and_hides_no_zero(table):
    note = "x\n1,y\n" * 400_000
    found = table(f'a,b\n1,"{note}z"\n' + "2,z\n" * 200)()
    assert found["b"].tolist() == [note + "z"] + ["z"] * 200
    found = table("a,b\n" + "1,x\n" * 500_001 + "2,y\n3,x\n")()
    assert found["b"][-3:].tolist() == ["x", "y", "x"]
    found = table("a,b\n" + "1,x\n" * 500_001 + "007,x\n")()
    assert found["a"][-2:].tolist() == ["1", "007"]


@pytest.mark.parametrize("options", [{}, {"types": {"a": "int"}}, {"skip_lines": [2]}])
def test_an_encoding_that_shows_only_late_is_noticed(table, options):
    start = b"a,b\n" + (b"1," + b"x" * 10_000 + b"\n") * 450
    assert table(start + b"2,caf\xe9", **options)()["b"][-1] == "café"
    with pytest.raises(UserError, match="line 452: This is not UTF-8"):
        table(start + "2,ЖЮЛЯ".encode("cp1251"), **options)()


def test_a_sample_may_end_inside_a_letter(table):
    assert len(table("a,bb\n" + ("1," + "é" * 50_000 + "x\n") * 45)()["bb"]) == 45


def test_features_and_classes(table):
    columns = {"x": ["Weight KG", "engine.size", "electric", "name"], "label": "name"}
    loader = table(CSV.replace("007", ""), columns=columns, classes=["name"])
    expected = {
        "x": np.float32([[1090, 1.25, 0, 1, 0], [1350, -0.5, 1, 0, 1]]),
        "label": np.int32([0, 1]),
    }
    assert_same(loader(), expected)
    assert loader.vocabulary() == {"name": ["Citroën C3", "Ford"]}


def test_splits_share_their_classes(table):
    train = table("a\n10\n2\n1", "train.csv", classes=["a"])
    assert table("a\n10", classes=train)()["a"].tolist() == [2]
    assert table("a\nx\nX", classes={"a": ["y", "x", "X"]})()["a"].tolist() == [1, 2]
    with pytest.raises(UserError, match="line 3, column 'a': 3 is not among the classes"):
        table("a\n1\n3", classes=train)()


@pytest.mark.parametrize(
    ("text", "options", "error"),
    [
        ("a\nEU.\neu\neu", {"classes": ["a"]}, "line 2, .*'EU.' looks like the class 'eu'"),
        ("a\n1\n16777217", {"columns": {"x": ["a"]}}, "line 3, .* rounded in float32"),
        ("a\n0.5\n1e39", {"columns": {"x": ["a"]}}, "line 3, .* too large for float32"),
        ("a\nx", {"columns": {"x": ["a"]}}, "line 2, column 'a': 'x' is text"),
        ("a\n1\nNA", {"fill": {"a": 0.5}, "types": {"a": "int"}}, "line 3, .* To fill in 0.5"),
        ("a\n16777217\nNA", {"fill": {"a": 0.5}}, "line 2, .* rounded in float32"),
        ("a\n1\nNA", {"fill": {"a": "x"}}, "line 3, .* not of the column's type"),
        ("a\n1.5", {"types": {"a": "int"}}, "line 2, .* not written as a whole number"),
        (CSV, {"fill": {"nme": ""}}, "no column 'nme'. Did you mean 'name'"),
        (CSV, {"types": {"id": "string"}}, "Did you mean 'str'"),
        (CSV, {"classes": "name"}, "Table.classes must be a list"),
        ({"a": [1]}, {"skip_lines": [1]}, "apply only to text files"),
        (CSV, {"header": 0}, "must be a whole number of 1 or more"),
        (CSV, {"max_bytes": 10}, r"t\.csv: .* past max_bytes=10\."),
        (gzip.compress(b"1\n" * 10**6), {"max_bytes": 10**4}, r"t\.csv: .* past max_bytes"),
        ({"a": ["x" * 100] * 10**4}, {"max_bytes": 10**5}, r"t\.parquet: .* past max_bytes"),
    ],
)
def test_options_that_cannot_be_met(table, text, options, error):
    with pytest.raises(UserError, match=error):
        table(text, **options)()


def test_nan_comes_only_on_request(table):
    found = table("a\n1\nNA", types={"a": "float"}, fill={"a": np.nan})()
    assert_same(found, {"a": np.array([1, np.nan])})


def test_nested_values_in_json_lines_and_parquet(table):
    columns = {"id": ["12", "13"], "p": [{"x": 2**53 + 1}, {"x": 2}], "v": [[1, 2.5], [3, 4]]}
    text = "\n".join(json.dumps({k: v[row] for k, v in columns.items()}) for row in range(2))
    expected = {
        "id": np.array(["12", "13"], object),
        "p.x": np.array([2**53 + 1, 2]),
        "v": np.array([[1, 2.5], [3, 4]]),
    }
    assert_same(table(text, "t.jsonl")(), expected)
    assert_same(table(columns)(), expected)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ('{"v": [1, 2]}', "column 'a': The value is missing"),
        ('{"a": NaN, "v": [1, 2]}', "column 'a': The value is missing"),
        ('{"a": "x", "v": [1, 2]}', "column 'a': 'x' is not a number"),
        ('{"a": true, "v": [1, 2]}', "column 'a': .* is not"),
        ('{"a": 1, "v": [1]}', "column 'v': .* not as long as the first"),
        ('{"a": 1, "v": [1, null]}', "column 'v': The value is missing"),
        ('{"a": 1, "v": 3}', "column 'v': .* is not a list"),
        ('{"a": 1, "a": 2}', "It has the key 'a' twice"),
        ('{"a": 1,}', "This is not JSON. .* line 4, character"),
        ("[1]", "Each row must be a JSON object, not a list"),
        ('[\n{"a": 1}\n]', "Each row must be a JSON object, not a list"),
    ],
)
def test_a_bad_json_line_is_named(table, line, error):
    good = '{"a": 1, "v": [1, 2]}\n'
    with pytest.raises(UserError, match=rf"t\.jsonl: line 4.*{error}"):
        table(f"{good}{good}\n{line}", "t.jsonl")()


def test_parquet_keeps_its_types(table):
    columns = {
        "f": np.float32([0.5, np.nan]),
        "i": pa.array([2**53 + 1, None]),
        "u": np.uint8([1, 2]),
        "c": pa.array(["1", "2"]).dictionary_encode(),
        "b": [True, False],
        "d": [decimal.Decimal("1.250")] * 2,
        "day": [datetime.date(2024, 1, 31)] * 2,
    }
    expected = {
        "f": np.float32([0.5, 0]),
        "i": np.array([2**53 + 1, 0]),
        "u": np.uint8([1, 2]),
        "c": np.array(["1", "2"], object),
        "b": np.array([True, False]),
        "d": np.array([1.25, 1.25]),
        "day": np.array(["2024-01-31"] * 2, object),
    }
    assert_same(table(columns, fill={"f": 0, "i": 0})(), expected)
    with pytest.raises(UserError, match=r"t\.parquet: row 2, column 'f': nan is missing"):
        table(columns)()


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_a_file_of_another_kind_or_none_is_named(table, tmp_path, name):
    for loader in table(b"PK\3\4" * 9, name), Table(tmp_path / "absent.csv"):
        with pytest.raises(UserError, match=loader.path.name):
            loader()


@pytest.mark.parametrize("label", ["", ",tier"], ids=["no label", "an empty label"])
def test_a_few_new_rows_are_read_like_the_training_table(table, label):
    features, fill = {"x": ["size", "city"]}, {"size": 2.5, "city": "unknown"}
    first = table("size,city,tier\n1.5,Bonn,a\n3,,b\n", classes=["city", "tier"], fill=fill)
    text = f"size,city,id{label}\n7,,1{label[:1]}\n,,2{label[:1]}\n"
    new = table(text, "new.csv", columns=features, classes=first, fill=fill)
    assert new()["x"].tolist() == [[7, 0, 1], [2.5, 0, 1]]
