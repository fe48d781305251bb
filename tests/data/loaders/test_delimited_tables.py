"""Delimited text that can be read in two ways is read rightly, or says so."""

import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kauldron_lite._errors import UserError

TITLES = ['"Heat', "Up", 'The 12"']


def lists(loader):
    return {name: column.tolist() for name, column in loader().items()}


def joined(rows, sep):
    return "".join(sep.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("titles", [TITLES, ['"Heat', "Up"], ['"No" she said', '"Up"']])
@pytest.mark.parametrize("order", [1, -1])
def test_a_plain_quote_in_tsv_is_text(table, titles, order, caplog):
    rows = [row[::order] for row in [("id", "title"), *enumerate(titles)]]
    expected = {"id": list(range(len(titles))), "title": titles}
    assert lists(table(joined(rows, "\t"), "t.tsv", quotes=False)) == expected
    assert not caplog.text
    assert lists(table(joined(rows, "\t"), "t.tsv")) == expected
    assert "t.tsv: line 2" in caplog.text
    assert "quotes=False" in caplog.text


@pytest.mark.parametrize(("sep", "width"), [(",", 2), (";", 2), ("|", 2), ("\t", 1)])
def test_elsewhere_quotes_that_swallow_rows_are_announced(table, sep, width, caplog):
    text = joined([row[-width:] for row in [("id", "title"), *enumerate(TITLES)]], sep)
    assert lists(table(text, quotes=False))["title"] == TITLES
    assert len(lists(table(text, quotes=True))["title"]) == 1
    assert not caplog.text
    assert len(lists(table(text))["title"]) == 1
    assert "line 2, column 'title': Quotes wrap several lines" in caplog.text


@pytest.mark.parametrize("sep", "\t,;|")
@settings(max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('ab",;|\n', max_size=6).map("x{}y".format), min_size=1, max_size=4))
def test_what_a_spreadsheet_has_quoted_comes_back(table, sep, texts):
    file = io.StringIO()
    csv.writer(file, delimiter=sep).writerows([("id", "text"), *enumerate(texts)])
    assert lists(table(file.getvalue(), delimiter=sep))["text"] == texts


def test_a_stray_quote_among_wrapping_ones_is_refused(table):
    for text, options in ('"a"\t"b"\n1\t"x\n2\t"y"', {}), ('a\tb\n1\t"x', {"quotes": True}):
        with pytest.raises(UserError, match=r"line 2: A quote opens .* quotes=False"):
            table(text, **options)()


@pytest.mark.parametrize(
    "text",
    [
        "x  y   z\n1  2.5 a\n2  3.5 b\n",
        "  x  y   z \r\n  1  2.5 a\r\n\r\n  2  3.5 b",
        '"x" "y" "z"\n1 2.5 "a"\n2 3.5 "b"\n',
        "x \ty z\n1\t\t2.5 a\n2 3.5\tb\n",
    ],
)
def test_columns_between_spaces(table, text):
    expected = {"x": [1, 2], "y": [2.5, 3.5], "z": ["a", "b"]}
    assert lists(table(text, delimiter="whitespace")) == expected


def test_columns_between_spaces_are_not_taken_for_one(table, caplog):
    aligned = "x  y   z\n1  2.5 a\n2  3.5 b\n"
    for text, header in (aligned, None), ("1 2 a\n3 4 b\n", list("xyz")):
        with pytest.raises(UserError, match=r"line 1: Each line has 3 words.*'whitespace'"):
            table(text, header=header)()
    assert len(table(aligned, delimiter=",")()) == 1
    assert lists(table("full name\nAnn Lee\nBob Ray\n")) == {"full name": ["Ann Lee", "Bob Ray"]}
    assert not caplog.text
    assert len(table("street address\n12 Broadway\n7 Kingsway\n")()) == 1
    assert "delimiter='whitespace'" in caplog.text


def test_whitespace_keeps_quoted_words_together_and_lines_as_they_are(table):
    text = 'n city\n1 "New York"\n\n2 Bonn\n'
    assert lists(table(text, delimiter="whitespace"))["city"] == ["New York", "Bonn"]
    with pytest.raises(UserError, match="line 5: The header names 2 columns"):
        table(f"{text}3 Los Angeles", delimiter="whitespace")()


@pytest.mark.parametrize("inner", "|;")
def test_a_tie_between_delimiters_is_not_settled_in_silence(table, inner, caplog):
    text, header = f"1,Action{inner}Comedy\n2,Drama{inner}War\n", ["id", "genres"]
    with pytest.raises(UserError, match=r"t\.csv: line 1: Both .* Set delimiter=','"):
        table(text, header=header)()
    assert lists(table(text, header=header, delimiter=","))["id"] == [1, 2]
    three = table(text.replace("\n", ",x\n"), header=[*header, "more"])
    assert lists(three)["id"] == [1, 2]
    assert not caplog.text
    assert lists(table(f"1{inner}Lee, Ann\n2{inner}Ray, Bob\n", header=header))["id"] == [1, 2]
    assert f"split at '{inner}'. Set delimiter" in caplog.text


@pytest.mark.parametrize("word", ["NA", "n/a", "null", "None", "?"])
def test_a_fill_that_leaves_a_word_for_missing_says_so(table, word, caplog):
    text, fill = f"colour\nred\n{word}\nblue\n", {"colour": "red"}
    filled = table(text, fill=fill, missing={"colour": [word]})
    assert lists(filled)["colour"] == ["red", "red", "blue"]
    assert lists(table(text, fill=fill, missing={"colour": []}))["colour"][1] == word
    assert not caplog.text
    assert lists(table(text, fill=fill))["colour"][1] == word
    assert f"t.csv: line 3, column 'colour': '{word}' is read as text" in caplog.text
    assert f"missing={{'colour': ['{word}']}}" in caplog.text


@pytest.mark.parametrize(
    ("content", "marker"),
    [
        ("a\n1\n-999\n", -999),
        ("a\n1\n-999.0\n", -999),
        ("a\n1\n-999\n", "-999"),
        ("a\n1\nunknown\n", "unknown"),
        ({"a": [1, -999]}, -999),
        ({"a": [1, -999]}, "-999"),
    ],
)
def test_a_marker_of_ones_own_is_missing(table, content, marker):
    assert lists(table(content, missing={"a": [marker]}, fill={"a": 0})) == {"a": [1, 0]}
    with pytest.raises(UserError, match=r"column 'a': .* is missing. Give one with fill"):
        table(content, missing={"a": [marker]})()


@pytest.mark.parametrize(
    ("text", "given", "advice"),
    [
        ("mass,len\nkg,m\n1,2\n3,4\n", {}, {"skip_lines": [2]}),
        ("mass,len\n-,\n1,2\n3,4\n", {}, {"skip_lines": [2]}),
        ("mass,len\n,m\n1,2\n3,4\n", {}, {"skip_lines": [2]}),
        ("mass,len\nas of May,\nkg,m\n1,2\n3,4\n", {"skip_lines": [2]}, {"skip_lines": [2, 3]}),
        ("mass,len\n1,2\nmass,len\n3,4\n", {}, {"skip_lines": [3]}),
        ("m,l\n1,2\n3,4\n", {"header": ["mass", "len"]}, {"skip_lines": [1]}),
        ("```csv\nmass,len\n1,2\n3,4\n```\n", {}, {"skip_lines": [5]}),
        ("Size,,Rest,\nmass,len,a,b\n1,2,0,0\n3,4,0,0\n", {}, {"header": 2}),
    ],
)
def test_the_advice_for_a_line_that_is_no_example_reads_the_file(table, text, given, advice):
    [(option, value)] = advice.items()
    with pytest.raises(UserError) as error:
        table(text, **given)()
    assert f"{option}={value}" in str(error.value)
    assert "types=" not in str(error.value)
    assert lists(table(text, **given | advice))["mass"] == [1, 3]


@pytest.mark.parametrize(("text", "header"), [("a,b\nx,y\na,b\n", None), ("a,b\nx,y\n", "ab")])
def test_a_header_among_words_may_be_an_example(table, text, header, caplog):
    header = header and list(header)
    assert "a" in lists(table(text, header=header, skip_lines=[]))["a"]
    assert not caplog.text
    assert "a" in lists(table(text, header=header))["a"]
    assert "This row holds the columns' names" in caplog.text


@pytest.mark.parametrize(
    ("sep", "ids", "value"),
    [
        ("\t", [1, 2], "def f():\n\treturn 1"),
        ("\t", ["a", "b"], "def f():\n\treturn 1"),
        (",", [1, 2], "Dear Bob\nThanks, Al"),
    ],
)
def test_quoted_lines_that_would_make_odd_rows_are_one_value(table, sep, ids, value, caplog):
    file, texts = io.StringIO(), [value, "pass"]
    csv.writer(file, delimiter=sep).writerows([("id", "text"), *zip(ids, texts, strict=True)])
    assert lists(table(file.getvalue())) == {"id": ids, "text": texts}
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("t.csv.zip", {}, "Unpack it"),
        ("t.feather", {}, "Save it as Parquet"),
        ("t.jsonl", {"quotes": False}, "apply only to delimited text"),
        ("t.csv", {"quotes": "no"}, "Table.quotes must be True or False"),
        ("t.csv", {"delimiter": r"\s+"}, "or 'whitespace'"),
        ("t.csv", {"missing": {"a": "NA"}}, r"Table.missing\['a'\] must be a list"),
        ("t.csv", {"missing": {"b": ["NA"]}}, "There is no column 'b'"),
    ],
)
def test_a_name_or_an_option_that_does_not_fit(table, name, options, error):
    with pytest.raises(UserError, match=error):
        table("a\n1\n", name, **options)()
