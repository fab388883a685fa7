"""What MkDocs, Docusaurus, VitePress, MyST and Pandoc add to Markdown, disguised as CommonMark for the parser.

A disguise has as many bytes as the original, so the parser's offsets still hold. It is a heading or a list's bullet,
which the reader copies from the original. A title stays in sight, as the heading's text.
"""

import functools
import re

_MARGIN = rb"(?m)^(?P<margin>[ \t>]*+)"
_END = rb"(?P<end>%s[ \t]*+)(?=\r?$)"
_INDENTED_BODY = rb"(?=\s*\n(?P=margin)(?: {4}|\t))"
_CODE_LINES = (
    rb":{3,}+|/{3,}+",  # a container's start with no title, or its end
    rb":[\w-]+:[ \t]+[\w./#-]+(?=[ \t]*\r?$)",  # an option of a MyST directive
    rb"\([\w:.-]+\)=(?=[ \t]*\r?$)|\[(?i:_?_?toc_?_?)\](?=[ \t]*\r?$)|-+8<-+|\*\[[^\]\n]+\]:",  # and an abbreviation
    rb"import (?:[\w*{}, ]+ from )?['\"]|export (?:const|default|function) \w+ ?[=(;]",  # MDX
)
_DISGUISES = [
    (re.compile(_MARGIN + start + title + _END % end + after), disguise)
    for start, title, end, after, disguise in (
        # A list item takes an indented body for prose, where a heading would leave it as code.
        (rb'(?P<start>(?:!!!|\?\?\?\+?|===[!+]{0,2})[\w -]*+")', rb"(?P<title>.*)", b'"', _INDENTED_BODY, b"-\t# "),
        (rb"(?P<start>(?:!!!|\?\?\?\+?) [\w -]++)", rb"(?P<title>)", b"", _INDENTED_BODY, b"-\t# "),
        (rb"(?P<start>:{3,}+[\w-]++\[)", rb"(?P<title>.*)", rb"\](?:\{[^{}\n]*+\})?", b"", b"# "),
        (
            rb"(?P<start>:{3,}+ ?(?:[\w-]++|\{admonition\}) ++|/{3,}+ [\w-]++ \| )",
            rb"(?P<title>[^{:\s].*)",
            b"",
            b"",
            b"# ",
        ),
        (rb"(?P<start>(?:%s)[^\r\n]*+)" % b"|".join(_CODE_LINES), rb"(?P<title>)", b"", b"", b"# "),
        (rb"(?P<start>: )", rb"(?P<title>.*)", b"", b"", b"- "),  # a definition
    )
]


def disguised(source: bytes) -> bytes:
    for pattern, disguise in _DISGUISES:
        source = pattern.sub(functools.partial(_disguise, disguise), source)
    return source


def _disguise(disguise: bytes, line: re.Match[bytes]) -> bytes:
    return line["margin"] + disguise.ljust(len(line["start"])) + line["title"] + b" " * len(line["end"])
