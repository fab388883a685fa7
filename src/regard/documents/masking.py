"""Makes a sentence safe to show a model, by putting a short marker in place of all that must not change."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from regard.data.words import LETTER, contains, has_words
from regard.documents.glossary import Glossary
from regard.documents.marked import BREAK, CLOSE, KINDS, OPEN, SIGN, WALL, WORD, Marked, join, partners

# Of a dozen styles, t5-small copies these best: it takes the first for a name, and reads past the second.
MARKER = re.compile(r"[Xx](\d{1,3})|\[(\d{1,3})\]")
_LOOKALIKE = re.compile(r"\b\w*[Xx]\d\w*|\[\d+\]")
_DECOMPOSED = re.compile("[A-Za-z][\u0300-\u036f]+")
_LEADING = re.compile(rf"(?:[\s{BREAK}{SIGN}]|[-–—*+•#>|]+(?=\s)|\A\s*-(?=[^\W\d]))*")
_TRAILING = re.compile(rf"(?:[\s{BREAK}{SIGN}])*")  # matched against the text reversed
_WORDLESS_PAIR = re.compile(rf"{OPEN}[^\w{OPEN}{CLOSE}]*{CLOSE}")
_SLOT = re.compile(rf"[{WORD}{SIGN}]+(?: +[{WORD}{SIGN}]+)*|{OPEN}|{CLOSE}")
_QUOTE = re.compile('["“”„«»]')
_NOTHING = Marked("")


class Slot(NamedTuple):
    marker: str
    kind: str
    content: Marked
    share: float  # of the sentence that comes before it
    hugs_left: bool  # whether the space beside the marker is only there for the model
    hugs_right: bool
    touches: str  # the marker before it, if nothing stood between them


class Term(NamedTuple):
    source: str
    forms: tuple[str, ...]


class Sentence(NamedTuple):
    source: Marked
    text: str  # what the model reads
    before: Marked = _NOTHING  # bullets, spaces and enclosing tags, which the model does not see
    after: Marked = _NOTHING
    slots: tuple[Slot, ...] = ()
    breaks: tuple[tuple[float, str], ...] = ()  # each line end, with the share of the sentence before it
    terms: tuple[Term, ...] = ()

    @property
    def required(self) -> tuple[tuple[str, ...], ...]:
        """The forms of each term that the translation must have."""
        return tuple(dict.fromkeys(term.forms for term in self.terms))

    def hinted(self, translation: str) -> str:
        """The text with the terms that a translation lacks already translated, which a model then tends to copy."""
        missing = {
            term: forms[0] for term, forms in self.terms if not any(contains(translation, form) for form in forms)
        }
        choices = "|".join(map(re.escape, sorted(missing, key=len, reverse=True)))
        pattern = rf"(?<!{LETTER.pattern})(?:{choices})(?!{LETTER.pattern})"
        return re.sub(pattern, lambda match: missing[match[0]], self.text) if missing else self.text

    @property
    def needs_model(self) -> bool:
        return has_words(MARKER.sub("", self.text) if self.slots else self.text)


class Masker:
    """`lacking` gives the characters of a text that the model cannot write, and `can_write` judges a whole term."""

    def __init__(
        self, lacking: Callable[[str], set[str]], glossary: Glossary, can_write: Callable[[str], bool] = lambda _: True
    ) -> None:
        self._lacking, self._glossary, self._can_write = lacking, glossary, can_write

    def mask(self, source: Marked) -> Sentence:
        if not has_words(source.text):
            return Sentence(source, "", source)
        whole = source if source.text.isascii() else source._replace(text=_tidied(source.text))
        before, core, after = whole.cut(_core_bounds(self._outline(whole.text)))
        core, breaks = _without_breaks(core)
        core, kept, terms = self._with_terms(core)
        text, slots = _with_markers(core, self._outline(core.text, kept))
        sentence = Sentence(source, text, before, after, slots, breaks, terms)
        return sentence if sentence.needs_model or kept else Sentence(source, "", source)

    def _outline(self, text: str, kept: tuple[tuple[int, int], ...] = ()) -> str:
        """The text with each character that the model must not see replaced by a kind of mark."""
        text = text.replace(WALL, SIGN)  # it ends a sentence, unless `require` keeps several together
        for start, end in kept:
            text = text[:start] + WORD * (end - start) + text[end:]
        if lacking := self._lacking(text).difference(KINDS):
            letters = "".join(re.escape(each) for each in sorted(lacking) if _is_part_of_word(each))
            signs = "".join(re.escape(each) for each in sorted(lacking) if not _is_part_of_word(each))
            if letters:
                text = re.sub(rf"{LETTER.pattern}*(?:[{letters}]{LETTER.pattern}*)+", _as_word, text)
            if signs:  # with a number, as in ¥500 or 20µ, a sign is part of the sentence
                text = re.sub(rf"(?:\d+(?:[.,]\d+)*)?(?:[{signs}](?:\d+(?:[.,]\d+)*)?)+", _as_word_or_sign, text)
        while OPEN in text and _WORDLESS_PAIR.search(text):
            text = _WORDLESS_PAIR.sub(_as_word_or_sign, text)
        return text

    def _with_terms(self, core: Marked) -> tuple[Marked, tuple[tuple[int, int], ...], tuple[Term, ...]]:
        """Finds the terms to require, and the spans to keep. What the model could not write is written in and kept."""
        text, done, kept, terms = "", 0, [], []
        for start, end, forms in self._glossary.find(core.text):
            text += core.text[done:start]
            written, done = core.text[start:end], end
            if not text and written[0].isupper() and not written.isupper():
                forms = tuple(dict.fromkeys([*(form[0].upper() + form[1:] for form in forms), *forms]))
            is_writable = (
                forms and not self._lacking(written + forms[0]) and not _LOOKALIKE.search(written + " " + forms[0])
            )
            if is_writable and self._can_write(forms[0]) and has_words(core.text[:start] + core.text[end:]):
                terms.append(Term(written, forms))
            else:
                written = forms[0] if forms else written
                kept.append((len(text), len(text) + len(written)))
            text += written
        return Marked(text + core.text[done:], core.marks), tuple(kept), tuple(terms)


def _tidied(text: str) -> str:
    """A soft hyphen would cut a word in two for the model, and has no place in another language's words."""
    return _DECOMPOSED.sub(lambda match: unicodedata.normalize("NFC", match[0]), text.replace("\xad", ""))


def _is_part_of_word(character: str) -> bool:
    is_selector = "\ufe00" <= character <= "\ufe0f"  # a combining mark by category, but it follows emoji
    return character.isalnum() or (unicodedata.category(character) in ("Mn", "Mc") and not is_selector)


def _as_word(match: re.Match[str]) -> str:
    return WORD * len(match[0])


def _as_word_or_sign(match: re.Match[str]) -> str:
    return (WORD if WORD in match[0] or any(map(str.isdigit, match[0])) else SIGN) * len(match[0])


def _run_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


def _core_bounds(outline: str) -> tuple[int, int]:
    """What is left without the signs at either end, and the tags there that enclose all of it or none."""
    start, end = 0, len(outline)
    if len(_QUOTE.findall(outline)) == 1:  # a model is thrown by half a pair, as from a long speech
        outline = _QUOTE.sub(SIGN, outline)
    other_half = partners(outline) if OPEN in outline else {}
    while True:
        start += _run_length(_LEADING, outline[start:end])
        end -= _run_length(_TRAILING, outline[start:end][::-1])
        if start == end:
            return start, end
        if outline[start] in (OPEN, CLOSE) and not start < other_half.get(start, end) < end - 1:
            start += 1
        elif outline[end - 1] in (OPEN, CLOSE) and not start <= other_half.get(end - 1, -1) < end:
            end -= 1
        else:
            return start, end


def _without_breaks(core: Marked) -> tuple[Marked, tuple[tuple[float, str], ...]]:
    if BREAK not in core.text:
        return core, ()
    places = [place for place, character in enumerate(core.text) if character == BREAK]
    parts = list(core.cut(edge for place in places for edge in (place, place + 1)))
    breaks = tuple((place / len(core.text), part.marks[0]) for place, part in zip(places, parts[1::2], strict=True))
    parts[1::2] = [Marked(" ")] * len(places)
    return join(parts), breaks


def _with_markers(core: Marked, outline: str) -> tuple[str, tuple[Slot, ...]]:
    if not core.marks and outline == core.text:
        return outline, ()
    outline = _LOOKALIKE.sub(_as_word, outline)
    spans = [match.span() for match in _SLOT.finditer(outline)]
    parts = list(core.cut(edge for span in spans for edge in span))
    text, slots = parts[0].text, list[Slot]()
    for number, ((start, end), content, rest) in enumerate(zip(spans, parts[1::2], parts[2::2], strict=True), 1):
        kind, left, right = outline[start], outline[start - 1 : start].strip(), outline[end : end + 1].strip()
        marker = f"[{number}]" if kind in (OPEN, CLOSE) else f"X{number}"
        hugs_left = bool(left) and (kind == CLOSE or bool(LETTER.match(left)))
        hugs_right = bool(right) and (kind == OPEN or bool(LETTER.match(right)))
        touches = slots[-1].marker if left and left in KINDS else ""
        slots.append(Slot(marker, kind, content, start / len(outline), hugs_left, hugs_right, touches))
        if (hugs_left or touches) and not text.endswith(" "):
            text += " "
        text += marker + " " * hugs_right + rest.text
    return text, tuple(slots)
