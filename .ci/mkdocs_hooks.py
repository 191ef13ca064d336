"""The manual links to examples and source files beside it. This copies those into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

OUTSIDE = re.compile(r"\]\(\.\./([^)]+)\)")


def on_files(files, config):
    docs = Path(config.docs_dir)
    for name in {name for page in docs.glob("*.md") for name in OUTSIDE.findall(page.read_text("utf-8"))}:
        path = docs.parent / name
        texts = [
            f"# {own.name}\n{own.read_text('utf-8')}" for own in (sorted(path.iterdir()) if path.is_dir() else [path])
        ]
        files.append(File.generated(config, f"repository/{name}.txt", content="\n".join(texts)))
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(r"](repository/\1.txt)", markdown)
