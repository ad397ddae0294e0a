"""Writes a report as one HTML page, with no script and no outside file."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from logitsurgery.surgery.io.paths import without_any_path, without_paths
from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.options.fields import PathLike


def write_page(template: Path, path: Path, private: Iterable[PathLike], **values: Any) -> None:
    """`template` extends page.html. Of the `private` paths, the page shows only the last parts."""
    private = list(private)

    def finalize(value: Any) -> Any:
        return without_paths(value, private) if type(value) is str else value

    def prose(text: str) -> Markup:
        """Messages put commands between backticks."""
        text = without_any_path(without_paths(text, private))
        return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))

    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=finalize
    )
    environment.filters.update(repr=repr, prose=prose)
    page = environment.get_template(template.name).render(**values)
    with staged_file(path) as partial:
        partial.write_text(printable(page), encoding="utf-8")
