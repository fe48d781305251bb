"""The README and the pages under docs/, as a Markdown parser reads them."""

import pathlib

import pytest
from markdown_it import MarkdownIt  # It comes with `rich`.

ROOT = pathlib.Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
ALL = [README, *sorted(DOCS.rglob("*.md"))]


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
