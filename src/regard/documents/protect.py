"""Finds what must not be translated in running text: code, addresses, placeholders and tags."""

import re
from collections.abc import Callable

from regard.documents.entities import REFERENCE
from regard.documents.marked import CLOSE, KINDS, OPEN, SIGN, WALL, WORD, Marked, join, mark

CODE_ELEMENTS = ("code", "kbd", "samp", "var", "tt")
VOID_ELEMENTS = frozenset("area base br col embed hr img input link meta source track wbr".split())  # noqa: SIM905

# Every repeat is bounded, or cannot start inside its own match, so that a search takes linear time.
CODE_ELEMENT = rf"<(?i:{'|'.join(CODE_ELEMENTS)})\b[^<>]{{0,200}}>[^<\n]{{0,2000}}</\w{{1,4}}>"
_ESCAPED_BREAK = r"(?:(?:\\r)?\\n|\\t(?![a-z])){1,50}"
_WORDS = (
    CODE_ELEMENT,
    r"(?<!`)(?P<ticks>`{1,3})[^`\n]{1,2000}(?P=ticks)",
    r"""\b(?:[a-z]{2,10}://|www\.|mailto:)(?:[^\s<>"`()“”«»。，]|\([^\s()]{0,200}\))+(?<![.,:;!?'’*\]\\])""",
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}",
    r"\{\{\{?[^{}\n]{0,200}\}\}\}?|\{%[^{}\n]{0,200}%\}|[$%#]?\{(?![#\\])[^{}\s]{0,100}\}",
    r"\{ ?\w{1,50} ?, ?(?:number|date|time|duration|ordinal|spellout)\b[^{}\n]{0,100}\}",  # ICU
    r"<%[^<>\n]{0,200}%>|<\?[^<>\n]{0,200}\?>|\$t\([^()\n]{1,200}\)|(?<![^\s(\"']):[a-z][a-z_]{1,50}\b(?!:)",
    r"(?<![\d%])%(?:\([\w.]{1,50}\)|\d{1,2}\$)?[-+#0]?\d{0,2}(?:\.\d{1,2})?l{0,2}[sdifux@](?!\w)|%\w{1,50}%|(?<!\d)%\d\b",
    r"(?<!\w)\$[A-Za-z_]\w+|\[\[[^\[\]\n]{1,200}\]\]|(?<![\w@])@\w+",
    r"(?<![\w/.:~-])(?:~|\.{1,2})?(?:/[\w.-]{0,100}\w){2,}/?|\b[A-Z]:\\[\w\\.-]*\w",  # paths
    rf"(?<![\w.-])[\w.-]{{0,100}}(?!{_ESCAPED_BREAK})(?:\\[^\W_](?:[\w.-]{{0,100}}\w)?){{1,50}}",  # src\main, \alpha
    r"(?<![\w./-])[\w./-]{0,100}[^\W_](?:\\?_)+[^\W_](?:(?:[\w./-]|\\_)*\w)?(?:\(\))?",  # names_like_this
    r"(?<![\w.-])[A-Za-z][\w-]{1,60}(?:(?:\.[a-z]\w{1,30}){1,8}\b(?:\(\))?|\(\))",  # setup.py, main()
    r"\\\([^\n]{1,200}?\\\)",  # LaTeX
    r"(?<![\w-])--[a-z][\w-]+",
    r"(?<![!-~])[A-Za-z0-9+/=]{64,}",  # a hash or a key
)
_SIGNS = (
    rf"[{KINDS}]",
    r"\x1b\[[\d;]{0,30}m",  # a terminal's colour
    r"(?<![\w:]):(?:[a-z][a-z\d_+-]{0,50}|[+-]1):(?![\w:])",  # an emoji by name, or the role of some code
    r"\{(?:[:.]| [.#]| ?[\w-]{1,50}=)[^{}\n]{1,200}\}",  # attributes
    r"<!--[^<>]{0,2000}-->|<[\d:.]{5,13}>|\{[#\\][^{}\n]{1,200}\}|\[[\^@][^\[\]\s]{1,100}\]|\[\d{1,3}\]",
)
_TAG = r"</?[A-Za-z][\w:.-]{0,50}(?:\s[^<>]{0,2000})?/?>"
_KEPT = rf"(?<!\\)(?:(?P<word>{'|'.join(_WORDS)})|(?P<tag>{_TAG})|(?P<break>{_ESCAPED_BREAK}))|{'|'.join(_SIGNS)}"
# ICU's `{n, plural, one {# file} other {# files}}`: each choice is translated by itself.
_CHOICES = re.compile(
    r"\{\s*+\w++\s*+,\s*+(?:plural|selectordinal|select)\s*+,(?:\s*+offset:\s*+\d++)?\s*+=?[\w-]++\s*+\{"
)
_KEPT_IN_CHOICES = rf"(?P<wall>{_CHOICES.pattern}|\}}\s*+(?:=?[\w-]++\s*+\{{|\}}))|(?P<count>#)|{_KEPT}"
_KIND_OF_GROUP = {"word": WORD, "count": WORD, "break": WALL, "wall": WALL, None: SIGN}
_HINT = re.compile(
    rf"[<`@{{%$\[/\\_{KINDS}]|--|\.[a-z]\w|www\.|\(\)|:[a-z+-]"
)  # most text has none, and this search is far quicker
_LONG_RUN = 64
_TAG_NAME = re.compile(r"</?([\w:-]*)")


def tag_kind(tag: str) -> str:
    if tag.startswith("</"):
        return CLOSE
    name = _TAG_NAME.findall(tag)[0].lower()
    return SIGN if not name or name in VOID_ELEMENTS or tag.endswith("/>") else OPEN


def keep_references(raw: str) -> Marked:
    """In a format that has no escapes, `&nbsp;` is there for some other program."""
    return Marked(REFERENCE.sub(WORD, raw), tuple(REFERENCE.findall(raw))) if "&" in raw else Marked(raw)


def protect(raw: str, decode: Callable[[str], Marked] = keep_references) -> Marked:
    """Marks what is to be kept. `decode` undoes the format's escapes in the rest."""
    if not _HINT.search(raw) and max(map(len, raw.split(" "))) < _LONG_RUN:
        return decode(raw)
    parts, start = [], 0
    for match in re.finditer(_KEPT_IN_CHOICES if _CHOICES.search(raw) else _KEPT, raw):
        kind = tag_kind(match[0]) if match["tag"] else _KIND_OF_GROUP[match.lastgroup]
        parts += [decode(raw[start : match.start()]), mark(kind, match[0])]
        start = match.end()
    return join([*parts, decode(raw[start:])])
