"""Plain text: each line on its own, or paragraphs whose lines are wrapped."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from regard.documents.marked import BREAK, Document, Marked, Passage, join, mark
from regard.documents.protect import keep_references, protect

_ITEM = re.compile(r"\s*(?:[-–—*•]|\d{1,3}[.)])\s")


def with_line_feeds(source: str) -> str:
    """For a parser that takes no CR for a line end. Every character keeps its place."""
    return re.sub(r"\r(?!\n)", "\n", source)


def read_text(lines: Iterable[str]) -> Document:
    for number, line in enumerate(lines, 1):
        text = line.rstrip("\r\n")
        yield Passage(protect(text), number)
        yield line[len(text) :]


def read_wrapped(lines: Iterable[str]) -> Document:
    """A paragraph runs to a blank line, or to the next item of a list."""
    for is_text, group in itertools.groupby(enumerate(lines, 1), lambda entry: bool(entry[1].strip())):
        if is_text:
            yield from paragraphs(group, _ITEM)
        else:
            yield from (line for _, line in group)


def paragraphs(
    lines: Iterable[tuple[int, str]],
    starts_anew: re.Pattern[str],
    decode: Callable[[str], Marked] = keep_references,
    write: Callable[[Marked], str] = Marked.render,
) -> Document:
    """Numbered lines as passages. Each line continues the one before, unless it starts anew."""
    held: list[tuple[int, str]] = []
    for number, line in lines:
        if held and starts_anew.match(line):
            yield from _paragraph(held, decode, write)
            held = []
        held.append((number, line))
    if held:
        yield from _paragraph(held, decode, write)


def _paragraph(
    lines: Sequence[tuple[int, str]], decode: Callable[[str], Marked], write: Callable[[Marked], str]
) -> Document:
    parts, gap = list[Marked](), ""
    for _, line in lines:
        text = line.strip()
        indent = line[: len(line) - len(line.lstrip())]
        parts += [mark(BREAK, gap + indent) if parts else Marked(indent), protect(text, decode)]
        gap = line[len(indent) + len(text) :]
    yield Passage(join(parts), lines[0][0], write)
    yield gap
