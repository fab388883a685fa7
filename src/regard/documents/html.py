"""HTML. The parser only says where each piece starts, so every tag is copied from the source as it stands."""

import functools
import html
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from typing import Literal, NamedTuple

from regard.data.words import has_words
from regard.documents import entities
from regard.documents.marked import BREAK, CLOSE, MARK, OPEN, SIGN, WORD, Document, Marked, Passage, join, mark
from regard.documents.protect import CODE_ELEMENTS, VOID_ELEMENTS, protect
from regard.documents.text import with_line_feeds
from regard.errors import RegardError

_KEPT = {*CODE_ELEMENTS, "script", "style", "pre", "textarea", "svg", "math"}
_INLINE = {
    *CODE_ELEMENTS,
    *"a abbr b bdi bdo big cite data del dfn em font i img input ins mark math q s small span".split(),  # noqa: SIM905
    *"strike strong sub sup svg time u wbr".split(),  # noqa: SIM905
}
_ENDED_BY_THE_NEXT = {"p", "li", "dt", "dd", "td", "th", "tr", "option"}
_LAYOUT = re.compile(r"([ \t\n\r\f]{2,}|[\t\n\r\f])")
_LANGUAGE = re.compile(r"""(?i)(\s(?:xml:)?lang\s*+=\s*+["']?)[\w-]+""")
_XML_ENCODING = re.compile(r"""\A(<\?xml\s[^>]{0,100}encoding\s*=\s*["'])(?!(?i:utf-8))[\w.-]+""")
_CHARSET = re.compile(r"""(?i)(charset\s*=\s*["']?)(?!utf-8)[\w:.-]+""")


class _Event(NamedTuple):
    kind: Literal["start", "end", "void", "text", "other"]
    line: int
    column: int
    name: str = ""
    keeps: bool = False  # whether an element's content is to stay as it is


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[_Event] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: (value or "").lower() for name, value in attrs}
        keeps = tag in _KEPT or values.get("translate") == "no" or "notranslate" in values.get("class", "").split()
        self.events.append(_Event("void" if tag in VOID_ELEMENTS else "start", *self.getpos(), tag, keeps))

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.events.append(_Event("void", *self.getpos(), tag))

    def handle_endtag(self, tag: str) -> None:
        self.events.append(_Event("end", *self.getpos(), tag))

    def handle_data(self, data: str) -> None:
        if not self.events or self.events[-1].kind != "text":
            self.events.append(_Event("text", *self.getpos()))

    def handle_comment(self, data: str) -> None:
        self.events.append(_Event("other", *self.getpos()))

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def read_html(source: str, first_line: int = 1, language: str | None = None) -> Document:
    """`language` is the tag of the one that the page is to be in."""
    source = _XML_ENCODING.sub(r"\1utf-8", source)
    run, raw_run, line = list[Marked](), list[str](), first_line
    for event, raw in itertools.chain(_elements(_events(source, first_line)), [(_Event("void", 0, 0), "")]):
        if not run:
            line = first_line + event.line - 1
        if event.kind == "text":
            run.append(protect(raw, _decode))
        elif event.kind == "other" or event.name in _INLINE:
            kinds = {"start": WORD if event.keeps else OPEN, "end": CLOSE}
            run.append(mark(kinds.get(event.kind, SIGN), raw))
        else:
            content, original = join(run), "".join(raw_run)
            write = functools.partial(_write, entities.spellings(original))
            yield Passage(content, line, write) if has_words(content.text) else original
            yield _declaring(event.name, raw, language)
            run, raw_run = [], []
            continue
        raw_run.append(raw)


def _declaring(name: str, tag: str, language: str | None) -> str:
    """The tag, with the encoding and the language that are written."""
    if name == "html" and language:
        return _LANGUAGE.sub(lambda match: match[1] + language, tag)
    return _CHARSET.sub(r"\1utf-8", tag) if name == "meta" else tag


def _events(source: str, first_line: int) -> Iterator[tuple[_Event, str]]:
    """Each piece of the source, with its text."""
    parser, lines = _Parser(), with_line_feeds(source)
    try:
        parser.feed(lines + "\n")  # the line end settles any last reference; `close` takes quadratic time on bad tags
        is_broken = parser.rawdata.startswith("<")
    except AssertionError:  # how older versions refuse a malformed <![ section
        is_broken = True
    if is_broken:
        line = first_line + parser.getpos()[0] - 1
        raise RegardError(f"Line {line} has an HTML tag or comment that is malformed or never closed.")
    line_starts = [0, *(match.end() for match in re.finditer("\n", lines))]
    starts = [line_starts[event.line - 1] + event.column for event in parser.events]
    for event, start, end in zip(parser.events, [0, *starts[1:]], [*starts[1:], len(source)], strict=False):
        yield event, source[start:end]


def _elements(events: Iterable[tuple[_Event, str]]) -> Iterator[tuple[_Event, str]]:
    """The same, but an element that is kept comes whole, as its start event."""
    kept, raws, inside = None, list[str](), Counter[str]()
    for event, raw in events:
        if kept:
            ends_outer = event.kind == "end" and not inside[event.name]
            is_sibling = event.kind == "start" and event.name == kept.name and event.name in _ENDED_BY_THE_NEXT
            if not ends_outer and not (is_sibling and inside.total() == 1):
                raws.append(raw)
                inside[event.name] += (event.kind == "start") - (event.kind == "end")
                if not inside[kept.name]:
                    yield kept, "".join(raws)
                    kept = None
                continue
            yield kept, "".join(raws)
            kept = None
        if event.kind == "start" and event.keeps:
            kept, raws, inside = event, [raw], Counter([event.name])
        else:
            yield event, raw
    if kept:
        yield kept, "".join(raws)


def _decode(raw: str) -> Marked:
    pieces = enumerate(_LAYOUT.split(raw))
    return join(
        mark(BREAK, piece) if index % 2 else Marked(MARK.sub("", html.unescape(piece))) for index, piece in pieces
    )


def _write(spellings: dict[int, str], translation: Marked) -> str:
    escapes = {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"} | spellings
    return translation._replace(text=translation.text.translate(escapes)).render()
