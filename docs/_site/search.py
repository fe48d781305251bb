"""An MkDocs hook that ranks the search's results, so that the pages need no front matter."""

BOOSTS = {"recipes.md": 3, "reference/": 1.5, "architecture.md": 0.3, "upgrading.md": 0.3}

# What people type for a page, where the page has another word or spelling.
OTHER_WORDS = {
    "tutorials/language-model.md": ["finetune", "finetuning", "LLM", "SFT"],
    "tutorials/image-model.md": ["finetune", "finetuning", "vision"],
    "tutorials/first-run.md": ["quickstart"],
    "recovery.md": ["rollback", "divergence", "hang"],
    "sharding.md": ["DDP"],
    "sweeps.md": ["HPO"],
}


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    page.meta["tags"] = OTHER_WORDS.get(uri, [])
    for start, boost in BOOSTS.items():
        if uri.startswith(start):
            page.meta["search"] = {"boost": boost}
    return markdown
