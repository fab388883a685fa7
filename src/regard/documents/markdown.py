"""CommonMark with GitHub's extensions. The parser gives byte offsets, so all but the prose is copied as it stands."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import pyromark
from pyromark import Options
from pyromark.event import BrokenLink

from regard.data.words import has_words
from regard.documents import entities
from regard.documents.dialects import disguised
from regard.documents.html import read_html
from regard.documents.marked import BREAK, CLOSE, OPEN, SIGN, WORD, Document, Marked, Passage, join, mark
from regard.documents.protect import CODE_ELEMENT, protect, tag_kind
from regard.documents.text import with_line_feeds

OPTIONS = (
    Options.ENABLE_TABLES
    | Options.ENABLE_FOOTNOTES
    | Options.ENABLE_STRIKETHROUGH
    | Options.ENABLE_TASKLISTS
    | Options.ENABLE_YAML_STYLE_METADATA_BLOCKS
    | Options.ENABLE_PLUSES_DELIMITED_METADATA_BLOCKS
    | Options.ENABLE_MATH
    | Options.ENABLE_GFM
)
_OPENERS = {
    name: re.compile(pattern)
    for name, pattern in {
        "Emphasis": b".",
        "Strong": b"..",
        "Strikethrough": b"~~?",
        "Link": b".",
        "Image": b"..",
    }.items()
}
_LEAVES = {"Code": WORD, "InlineMath": WORD, "DisplayMath": WORD, "FootnoteReference": SIGN}
_LINKS_WITH_TEXT = "Inline", "Reference", "ReferenceUnknown"
_CODE_ELEMENT = re.compile(CODE_ELEMENT.encode())
_ESCAPE = re.compile(rf"\\([!-/:-@\[-`{{-~])|{entities.REFERENCE.pattern}")

# What would read as markup. A backslash goes before the last character of each match.
_ANYWHERE = rf"[\[\]`]|\\(?![\w ])|\\(?=_)|<(?=\S)|&(?=#?\w+;)|!(?=[{OPEN}{WORD}{SIGN}])|(?<=[{WORD}{SIGN}])\("
_PAIRED = r"(?<! )[*~$]|[*~$](?! )|(?<![^\W_])_|_(?![^\W_])"
_AT_LINE_START = rf"(?:[#>=:|~*]|[-+](?!\w)|\d{{1,9}}[.)](?![^ {BREAK}]))"
_IN_BLOCK = {"TableCell": r"\|", "Heading": r"(?<!\w)#(?=#*$)"}


def read_markdown(source: str) -> Document:
    shown = disguised(with_line_feeds(source).encode())
    resolve = functools.partial(_defined_elsewhere, shown)
    events = pyromark.events_with_range(shown.decode(), options=OPTIONS, merge_text=True, broken_link_callback=resolve)
    return _Reader(source.encode(), shown).read(events)


def _defined_elsewhere(source: bytes, link: BrokenLink) -> tuple[str, str] | None:
    """A site may have the reference of `[text][name]` in another file. One pair of brackets is more likely text."""
    starts_a_link = source.startswith(b"(", link["span"]["end"])
    return None if link["link_type"] == "Shortcut" or starts_a_link else ("", "")


def _parts(event: Any) -> tuple[str, str, Any]:
    """An event's kind, the name of the element that it starts or ends, and that element's details."""
    kind, value = _tagged(event)
    return (kind, *_tagged(value)) if kind in ("Start", "End") else (kind, "", None)


def _tagged(variant: Any) -> tuple[str, Any]:
    """The parser gives a name alone, or a dict from one name to its details."""
    return (variant, None) if isinstance(variant, str) else next(iter(variant.items()))


class _Reader:
    def __init__(self, source: bytes, shown: bytes) -> None:
        self._shown = shown  # to the parser
        self._source, self._done, self._line = source, 0, 1  # all before `done` is given out, or is in `run`
        self._run: list[Marked] = []
        self._run_start, self._block = 0, ""

    def read(self, events: Iterator[tuple[Any, Any]]) -> Document:
        skipped_until = 0
        for event, span in events:
            (kind, name, details), start, end = _parts(event), span["start"], span["end"]
            if end <= skipped_until or kind == "SoftBreak":
                continue
            if kind == "Start" and name in ("Link", "Image") and details["link_type"] not in _LINKS_WITH_TEXT:
                yield from self._add(WORD, start, skipped_until := self._link_end(end))  # its text is its address
            elif kind == "Start" and name in _OPENERS:
                opener = _OPENERS[name].match(self._source, start)
                yield from self._add(OPEN, start, opener.end() if opener else start)
            elif kind == "End" and name in _OPENERS:
                yield from self._add(CLOSE, self._done, end)
            elif kind == "InlineHtml":
                code = _CODE_ELEMENT.match(self._source, start)
                skipped_until = code.end() if code else end
                yield from self._add(WORD if code else tag_kind(event[kind]), start, skipped_until)
            elif kind in _LEAVES:
                yield from self._add(_LEAVES[kind], start, end)
            elif kind == "Text":
                yield from self._add("", start - (start > self._done and self._source[start - 1] == ord("\\")), end)
            else:
                yield from self._flush()
                if kind == "Start":
                    self._block = name
                    skipped_until = end if name in ("CodeBlock", "MetadataBlock") else skipped_until
                elif kind == "Html" and self._block == "HtmlBlock":
                    yield from self._html(event[kind], start, end, events)
        yield from self._flush()
        yield self._copy(len(self._source))

    def _link_end(self, end: int) -> int:
        return end + 2 * self._source.startswith(b"[]", end)  # the parser leaves these out of a collapsed link

    def _copy(self, end: int) -> str:
        text = self._source[self._done : end].decode()
        self._done, self._line = max(self._done, end), self._line + with_line_feeds(text).count("\n")
        return text

    def _add(self, kind: str, start: int, end: int) -> Iterator[str]:
        """Adds a mark to the passage, or text if there is no kind. Yields what comes before a new passage."""
        start = max(start, self._done)
        if start >= end:
            return
        if not self._run:
            yield self._copy(start)
            self._run_start = start
        elif gap := self._source[self._done : start].decode():  # a line end, with the next line's indent or >
            self._run.append(mark(BREAK if "\n" in gap or "\r" in gap else SIGN, gap))
        raw, self._done = self._source[start:end].decode(), end
        self._run.append(mark(kind, raw) if kind else protect(raw, _decode))

    def _flush(self) -> Document:
        if self._run:
            content, raw = join(self._run), self._source[self._run_start : self._done].decode()
            write = functools.partial(_write, self._block, entities.spellings(raw))
            yield Passage(content, self._line, write) if has_words(content.text) else raw
            self._run, self._line = [], self._line + with_line_feeds(raw).count("\n")

    def _html(self, text: str, start: int, end: int, events: Iterator[tuple[Any, Any]]) -> Document:
        """Takes the rest of an HTML block's lines. One whose lines are broken up by a quotation's > is copied."""
        pieces = [text]
        for event, span in events:
            if "Html" not in event:
                break
            pieces.append(event["Html"])
            end = span["end"]
        yield self._copy(start)
        line, raw = self._line, self._copy(end)
        if self._shown[start:end].decode().split() == "".join(pieces).split():
            yield from read_html(raw, line)
        else:
            yield raw


def _decode(raw: str) -> Marked:
    return Marked(_ESCAPE.sub(lambda match: match[1] or entities.unescape(match[0]), raw))


def _write(block: str, spellings: dict[int, str], translation: Marked) -> str:
    """Escapes only what could become markup, so that the result stays easy to read."""
    whole = translation.render()
    line_start = rf"(?<={BREAK})" if block in _IN_BLOCK else rf"(?:^|(?<={BREAK})) *"
    patterns = [line_start + _AT_LINE_START, _ANYWHERE, _IN_BLOCK.get(block, "(?!)"), f"(?P<paired>{_PAIRED})"]

    def escaped(match: re.Match[str]) -> str:
        is_harmless = ord(match[0][-1]) in spellings or (
            match["paired"] and whole.find(match[0]) == whole.rfind(match[0])
        )
        return match[0] if is_harmless else f"{match[0][:-1]}\\{match[0][-1]}"

    text = re.sub("|".join(patterns), escaped, translation.text)
    return translation._replace(text=text.translate(spellings)).render()
