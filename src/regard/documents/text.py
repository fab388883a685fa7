"""Plain text: each line on its own, or paragraphs whose lines are wrapped."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from regard.documents.marked import BREAK, Document, Marked, Passage, join, mark
from regard.documents.protect import keep_references, protect
from regard.errors import RegardError

MAX_BLOCK = 1 << 22  # characters between blank lines, which are held together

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
    for block in blocks(lines):
        yield from [block] if isinstance(block, str) else paragraphs(block, _ITEM)


def blocks(lines: Iterable[str]) -> Iterator[list[tuple[int, str]] | str]:
    """Each blank line, and each run of other lines with their numbers."""
    held, size = list[tuple[int, str]](), 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            held.append((number, line))
            if (size := size + len(line)) > MAX_BLOCK:
                raise RegardError(
                    f"The text from line {held[0][0]} runs past the limit of {MAX_BLOCK:,} characters with no blank "
                    "line. Put one between paragraphs, or give the format 'text'."
                )
            continue
        if held:
            yield held
        yield line
        held, size = [], 0
    if held:
        yield held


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
