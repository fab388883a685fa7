"""The formats by name. Each one's library is imported only when it is read."""

import itertools
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from regard.data.files import BOM, joined, suffix_of
from regard.documents.marked import Document
from regard.errors import RegardError
from regard.spec.languages import standard_tag

Format = Literal["text", "wrapped", "markdown", "html", "srt", "vtt", "csv", "jsonl"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".md", ".markdown", ".qmd", ".rmd"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".srt": "srt",
    ".vtt": "vtt",
}
# Line by line, their keys and commands would be translated along with their prose.
_UNREAD = (
    *(".json", ".arb", ".ipynb", ".yaml", ".yml", ".toml", ".ini", ".properties", ".strings", ".po", ".pot", ".ftl"),
    *(".xml", ".xlf", ".xliff", ".tmx", ".resx", ".ts", ".svg", ".dita", ".ttml", ".ass", ".ssa"),
    *(".rst", ".adoc", ".tex", ".mdx", ".rtf"),
)


def known_format(path: Path) -> Format | None:
    return _SUFFIXES.get(suffix_of(path))


def format_of(path: Path | None) -> Format:
    if path and suffix_of(path) in _UNREAD:
        raise RegardError(
            f"{path} is a {suffix_of(path)} file, whose syntax Regard does not know and would damage. Convert it to "
            "Markdown, HTML, subtitles, CSV or JSON Lines; or say with --format how to read it."
        )
    return (path and known_format(path)) or "text"


def check_format(format: Format, column: str | None) -> None:
    if not isinstance(format, str) or format not in typing.get_args(Format):
        raise RegardError(f"There is no format {format!r}. There are: {', '.join(typing.get_args(Format))}.")
    if column is None and format in ("csv", "jsonl"):
        raise RegardError(f"Name the column of the {format} file to translate (--column), or give the format 'text'.")
    if column is not None and (format not in ("csv", "jsonl") or not isinstance(column, str)):
        raise RegardError(f"A column is a name, and goes with the format (--format) 'csv' or 'jsonl', not {format!r}.")


def read_document(
    lines: Iterable[str], format: Format, column: str | None = None, target: str | None = None
) -> Document:
    """The lines have their ends. `target` is the language that they are to be translated to."""
    check_format(format, column)
    rest = iter(lines)
    first = next(rest, "")
    if first.startswith(BOM):  # a byte-order mark would hide the first line's meaning
        yield first[0]
        first = first[1:]
    yield from _read(itertools.chain(filter(None, [first]), rest), format, column, target)


def _read(lines: Iterable[str], format: Format, column: str | None, target: str | None) -> Document:
    if format in ("text", "wrapped"):
        from regard.documents.text import read_text, read_wrapped

        return read_text(lines) if format == "text" else read_wrapped(lines)
    if format in ("srt", "vtt"):
        from regard.documents.subtitles import read_srt, read_vtt

        return read_srt(lines) if format == "srt" else read_vtt(lines)
    if column is not None:
        from regard.documents.columns import read_json_lines, read_table

        return read_table(lines, column) if format == "csv" else read_json_lines(lines, column)
    if format == "html":
        from regard.documents.html import read_html

        return read_html(joined(lines, "The document"), language=target and standard_tag(target))
    from regard.documents.markdown import read_markdown

    return read_markdown(joined(lines, "The document"))
