"""MkDocs hooks for links that are written for a clone, and not for a site.

A file or folder outside docs/ that a page links to becomes a page under `source/`. A public name
in backticks becomes a link to its entry in the reference.
"""

import json
import os
import pathlib
import re

from mkdocs.structure.files import File, InclusionLevel

ROOT = pathlib.Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"^(`{3,}).*?^\1|(?<=\]\()(?!\w+:)(?P<path>[^)#\s]+)", re.MULTILINE | re.DOTALL)
NAME = re.compile(
    r"<(a|autoref|h\d|pre)\b.*?</\1>|<code>(?P<name>(?:kd|konfig)(?:\.\w+)+)(?:\([^<]*\))?</code>",
    re.DOTALL,
)
PICTURES = (".png", ".svg")

origins = {}  # For each page under source/, the file or folder that it shows.


def targets(markdown, origin):
    folder = origin if origin.is_dir() else origin.parent
    return {x["path"]: (folder / x["path"]).resolve() for x in LINK.finditer(markdown) if x["path"]}


def uri_of(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}{'' if path.suffix in PICTURES else '.md'}"


def fenced(text, language):
    return f"````{language}\n{text.rstrip()}\n````"


def as_markdown(path):
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        names = sorted(x.name for x in path.iterdir() if x.is_file() and x.name[0] not in "._")
        return title + "\n".join(f"- [`{name}`]({name})" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [(x["cell_type"], "".join(x["source"])) for x in json.loads(text)["cells"]]
        parts = [fenced(source, "python") if kind == "code" else source for kind, source in cells]
        download = f'<a href="{path.name}" download>Download this notebook</a>'
        return "\n\n".join([parts[0], download, *parts[1:]])
    if path.suffix == ".md":
        return text
    return title + fenced(text, "python" if path.suffix == ".py" else "text")


def on_files(files, config):
    def add(uri, content):
        hidden = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=content, inclusion=hidden))

    origins.clear()
    unread = [(x.content_string, DOCS / x.src_uri) for x in files.documentation_pages()]
    while unread:
        for path in targets(*unread.pop()).values():
            if not path.exists() or path.is_relative_to(DOCS) or uri_of(path) in files.src_uris:
                continue
            if path.suffix in (*PICTURES, ".ipynb"):
                add(uri_of(path).removesuffix(".md"), path.read_bytes())
            if path.suffix not in PICTURES:
                origins[uri_of(path)], markdown = path, as_markdown(path)
                add(uri_of(path), f"---\nsearch:\n  exclude: true\n---\n{markdown}")
                unread.append((markdown, path))


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    paths = targets(markdown, origins.get(uri, DOCS / uri))

    def relink(found):
        if not found["path"] or not (path := paths[found["path"]]).exists():
            return found[0]  # MkDocs reports a link that leads nowhere.
        target = "index.md" if path == DOCS else uri_of(path)
        return os.path.relpath(target, os.path.dirname(uri) or ".").replace(os.sep, "/")

    return LINK.sub(relink, markdown)


def on_page_content(html, **_):
    def link(found):
        name = found["name"]
        return f'<autoref identifier="{name}" optional>{found[0]}</autoref>' if name else found[0]

    return NAME.sub(link, html)
