"""Self-contained pages: one file with its style, its script and its data, which asks nothing of any server."""

import abc
import html
import os
from collections.abc import Callable, Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core

from regard.data.files import replacing
from regard.errors import RegardError

Writer = Callable[[BinaryIO], object]

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_SCRIPTS = {
    "explorer": ("draw.js", "attention.js", "figures.js", "picture.js", "explorer.js"),
    "run": ("draw.js", "run.js"),
}


def to_json(value: Any) -> str:
    """With null for a number that is not finite, as JSON has no word for one."""
    return pydantic_core.to_json(value, inf_nan_mode="null").decode()


def render(title: str, kind: str, data: Mapping[str, Any]) -> str:
    assets = resources.files(__package__) / "assets"
    style, *scripts = ((assets / name).read_text("utf-8") for name in ("page.css", *_SCRIPTS[kind]))
    script = "\n".join(scripts)
    inert = to_json(data).replace("<", "\\u003c")  # no text of the user's can then end the element that it is in
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{html.escape(title)} · Regard</title><style>{style}</style></head>
<body><noscript>This page draws itself with JavaScript, which is switched off.</noscript>
<script type="application/json" id="data">{inert}</script>
<script type="module">{script}</script></body></html>
"""


class Page(abc.ABC):
    """A result that can be saved, and that shows itself in a notebook."""

    @abc.abstractmethod
    def html(self) -> str:
        """The whole page. It works offline, and in a frame with `sandbox="allow-scripts allow-downloads"`."""

    @abc.abstractmethod
    def as_dict(self) -> dict[str, Any]:
        """The findings, and the facts and scores behind them."""

    def json(self) -> str:
        """`as_dict`, as JSON."""
        return to_json(self.as_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to an .html file, or the findings to a .json file."""
        write(path, self._writers())

    def _writers(self) -> dict[str, Writer]:
        return {
            ".html": lambda file: file.write(self.html().encode()),
            ".json": lambda file: file.write(self.json().encode() + b"\n"),
        }

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:860px;border:0"'
        return f'<iframe title="Regard" {frame} srcdoc="{html.escape(self.html())}"></iframe>'


def check_ending(path: Path, endings: Collection[str]) -> str:
    if path.suffix.lower() not in endings:
        raise RegardError(
            f"{path} names no format that this can be written in. End it in one of: {', '.join(endings)}."
        )
    return path.suffix.lower()


def write(path: str | os.PathLike[str], writers: Mapping[str, Writer]) -> None:
    writer = writers[check_ending(Path(path), writers)]
    with replacing(Path(path)) as file:
        writer(file)
