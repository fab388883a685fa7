"""What MkDocs, Docusaurus, VitePress, MyST and Pandoc add to Markdown, disguised as CommonMark for the parser.

A disguise has as many bytes as the original, so the parser's offsets still hold. It is a heading or a list's bullet,
which the reader copies from the original. A title stays in sight, as the heading's text.
"""

import functools
import re

_HEADING, _BULLET = b"# ", b"- "
_HEADED_ITEM = b"-\t# "  # takes a body that is indented by four for prose, where a heading alone would leave it as code
_INDENTED_BODY = rb"(?=\s*\n(?P=margin)(?: {4}|\t))"
_ALONE = rb"(?=[ \t]*\r?$)"
_WITHOUT_PROSE = (
    rb":{3,}+|/{3,}+",  # a container's start with no title, or its end
    rb":[\w-]+:[ \t]+[\w./#-]+" + _ALONE,  # an option of a MyST directive
    rb"\([\w:.-]+\)=" + _ALONE,  # a MyST label
    rb"\[(?i:_?_?toc_?_?)\]" + _ALONE,
    rb"-+8<-+",  # a snippet
    rb"\*\[[^\]\n]+\]:",  # an abbreviation
    rb"import (?:[\w*{}, ]+ from )?['\"]|export (?:const|default|function) \w+ ?[=(;]",  # MDX
)


def _line(start: bytes, title: bytes = b"", end: bytes = b"", then: bytes = b"") -> re.Pattern[bytes]:
    whole = rb"(?m)^(?P<margin>[ \t>]*+)(?P<start>%s)(?P<title>%s)(?P<end>%s[ \t]*+)(?=\r?$)%s"
    return re.compile(whole % (start, title, end, then))


_DISGUISES = {
    _line(rb'(?:!!!|\?\?\?\+?|===[!+]{0,2})[\w -]*+"', b".*", b'"', _INDENTED_BODY): _HEADED_ITEM,
    _line(rb"(?:!!!|\?\?\?\+?) [\w -]++", then=_INDENTED_BODY): _HEADED_ITEM,
    _line(rb":{3,}+[\w-]++\[", b".*", rb"\](?:\{[^{}\n]*+\})?"): _HEADING,
    _line(rb":{3,}+ ?(?:[\w-]++|\{admonition\}) ++|/{3,}+ [\w-]++ \| ", rb"[^{:\s].*"): _HEADING,
    _line(rb"(?:%s)[^\r\n]*+" % b"|".join(_WITHOUT_PROSE)): _HEADING,
    _line(b": ", b".*"): _BULLET,  # a definition
}


def disguised(source: bytes) -> bytes:
    for pattern, disguise in _DISGUISES.items():
        source = pattern.sub(functools.partial(_disguise, disguise), source)
    return source


def _disguise(disguise: bytes, line: re.Match[bytes]) -> bytes:
    return line["margin"] + disguise.ljust(len(line["start"])) + line["title"] + b" " * len(line["end"])
