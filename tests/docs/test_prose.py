"""The commands, names and links of the manual exist."""

import functools
import json
import re
import shlex

import pytest

from kauldron_lite import cli, kd, konfig
from kauldron_lite._errors import UserError
from kauldron_lite.cli import _main
from tests.docs import pages, setups

SHELLS = ("bash", "sh")
SAID_TO_BE_ABSENT = {
    "kd.contrib.evals.TrainEvaluator",
    "kd.train.train_step",
}


@pytest.fixture
def parse(monkeypatch):
    """Gives the flags as the real parser reads them, and runs no command."""
    add_commands, parsed = _main.add_commands, []

    def add_idle_commands(commands):
        add_commands(commands)
        for parser in commands.choices.values():
            parser.set_defaults(run=parsed.append)

    def parse(arguments):
        assert cli.main(arguments) == 0, shlex.join(arguments)
        return parsed.pop()

    monkeypatch.setattr(_main, "add_commands", add_idle_commands)
    monkeypatch.setattr(_main.compat, "install", lambda: None)  # It would outlast the test.
    return parse


def commands(page):
    return [x for _, script in pages.blocks(page, *SHELLS) for x in pages.commands(script)]


@pages.each(page for page in pages.ALL if commands(page))
def test_the_commands_are_accepted(page, parse):
    if page.stem in ("README", "images"):
        setups.photos_and_models(teacher="tuned")
    for arguments in commands(page):
        args = parse(arguments)
        if getattr(args, "cfg", "").startswith("configs/"):
            file = konfig.ConfigFile(args.cfg)
            file.build({path: konfig.FlagText(text) for path, text in args.overrides.items()})


@pages.each(pages.ALL)
def test_every_block_is_in_a_language_that_is_checked(page):
    languages = {token.info for token in pages.tokens(page) if token.type == "fence"}
    assert languages <= {"python", *SHELLS, "json", "text", ""}
    for _, text in pages.blocks(page, "json"):
        json.loads(text)


def exists(name):
    try:
        functools.reduce(getattr, name.split(".")[1:], kd)
    except (AttributeError, UserError):
        return False
    return True


def names(page):
    code = " ".join(token.content for token in pages.inline(page, "code_inline"))
    found = set(re.findall(r"(?<![\w.])kd(?:\.\w+)+", code))
    for row in pages.rows(page):  # A column with a package for its title lists names in it.
        for title, cell in row:
            if package := re.search(r"`(kd(\.[a-z]+)+)`$", title):
                listed = re.findall(r"(?:^|, )`(\w+)[(`]", re.sub(r"\(.*?\)`", "`", cell))
                found |= {f"{package[1]}.{name}" for name in listed}
    return found


@pages.each(pages.ALL)
def test_the_names_exist(page):
    missing = {name for name in names(page) if not exists(name)}
    assert missing == (SAID_TO_BE_ABSENT if page.stem == "from-kauldron" else set())


def test_what_is_listed_as_absent_is_absent():
    rows = pages.rows(pages.ROOT / "docs/from-kauldron.md")
    listed = [
        f"{package.strip('`')}.{name}"
        for (title, package), (_, cell), *_ in rows
        if title == "Package" and package.startswith("`kd.")
        for name in re.findall(r"`(\w+)`", cell.partition(";")[0])
    ]
    assert len(listed) > 20
    assert [name for name in listed if exists(name)] == ["kd.data.tf"]  # It holds only advice.


def anchors(page):
    """As GitHub makes them from the headings, and the site from the reference's entries."""
    tokens = pages.tokens(page)
    titles = [tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open"]
    entries = re.findall(r"^::: (\S+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {*entries, *(re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in titles)}


def links(page):
    """The file and the anchor of each relative link or image."""
    targets = [token.attrs["href"] for token in pages.inline(page, "link_open")]
    targets += [token.attrs["src"] for token in pages.inline(page, "image")]
    for target in targets:
        if not target.startswith(("https://", "http://")):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pages.each(pages.ALL)
def test_the_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), path


def test_the_readme_lists_every_page():
    listed = " ".join(row[0][1] for row in pages.rows(pages.README) if row[0][0] == "Page")
    assert [x.name for x in pages.DOCS.glob("*.md") if f"(docs/{x.name})" not in listed] == []


def test_the_index_lists_every_tutorial():
    assert {path for path, _ in links(pages.DOCS / "index.md")} >= set(pages.TUTORIALS)
