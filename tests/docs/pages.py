"""The README and the pages under docs/, as a Markdown parser reads them."""

import pathlib
import re
import shlex

import pytest
from markdown_it import MarkdownIt  # It comes with `rich`.

ROOT = pathlib.Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
ALL = [README, *sorted(DOCS.rglob("*.md"))]
TUTORIALS = sorted(DOCS.glob("tutorials/*.md"))
RECIPES = DOCS / "recipes.md"


def name(page):
    """Such as `README`, `training` or `tutorials/sweep`."""
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    """Each fenced block in those languages, with the number of lines above it."""
    fences = [token for token in tokens(page) if token.type == "fence"]
    return [(fence.map[0] + 1, fence.content) for fence in fences if fence.info in languages]


def commands(script):
    """The arguments of each `kauldron-lite` in a shell block."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        if "kauldron-lite" in (words := [*words, ";"]):
            words = words[words.index("kauldron-lite") + 1 :]
            yield words[: min(i for i, word in enumerate(words) if word[0] in "&|;<>")]


def run(page, lines_above, code, names, capsys):
    """A comment after a `print` is what it prints, unless it is a sentence and ends in a period."""
    exec(compile("\n" * lines_above + code, page, "exec"), names)
    printed = capsys.readouterr().out
    for promised in re.findall(r"^ *print\(.*\) +# (.*[^.\n])$", code, re.MULTILINE):
        assert promised in printed
    return printed


def save_files(page):
    """Saves each Python block that starts with a file's name, such as `# first.py`."""
    for _, code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            pathlib.Path(named[1]).write_text(code, encoding="utf-8")


def inline(page, kind):
    """The tokens of one kind in the prose and the tables, such as `code_inline`."""
    return [x for token in tokens(page) for x in token.children or () if x.type == kind]


def rows(page):
    """Each row of a table, as pairs of a column's title and the row's cell."""
    found, titles, cells = [], [], []
    for token in tokens(page):
        if token.type == "tr_open":
            cells = []
        elif token.type == "inline":
            cells.append(token.content)
        elif token.type == "thead_close":
            titles = [*cells]
        elif token.type == "tr_close" and titles:
            found.append(list(zip(titles, cells, strict=True)))
        elif token.type == "table_close":
            titles = []
    return found
