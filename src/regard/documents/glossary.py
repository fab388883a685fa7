"""Terms whose translation is fixed, and where they stand in a sentence."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from regard.data.words import WORD
from regard.documents.marked import KINDS
from regard.errors import RegardError
from regard.spec.usage import MAX_PHRASES

MAX_TERM = 200  # characters
MAX_FORMS = MAX_PHRASES // 2
_INVISIBLE = re.compile(rf"[\x00-\x08\x0e-\x1f\ud800-\udfff{KINDS}]")  # with which a term would silently never match

Terms = Mapping[str, str | Sequence[str] | None]  # a term's translation, or its forms, or nothing to keep it


class Occurrence(NamedTuple):
    start: int
    end: int
    forms: tuple[str, ...]  # none if the term is kept as it is


class _Entry(NamedTuple):
    words: tuple[str, ...]
    forms: tuple[str, ...]

    def matches(self, words: tuple[str, ...]) -> bool:
        """Capitals count only in a name that is kept and in an acronym, so that `IT` does not match `it`."""
        spelt = "".join(self.words)
        return words == self.words or not (spelt.isupper() or (not self.forms and spelt != spelt.lower()))


class Glossary:
    def __init__(self, terms: Terms) -> None:
        if not isinstance(terms, Mapping):
            raise RegardError(f"A glossary is a dict from terms to their translations, not a {type(terms).__name__}.")
        self._entries: dict[tuple[str, ...], list[_Entry]] = {}
        self._lengths: dict[str, set[int]] = {}  # of the terms that start with a word
        for term, target in terms.items():
            words = tuple(WORD.findall(check_term(term, _entry(term))))
            self._entries.setdefault(_folded(words), []).append(_Entry(words, _forms(term, target)))
            self._lengths.setdefault(words[0].casefold(), set()).add(len(words))

    def find(self, text: str) -> Iterator[Occurrence]:
        """From left to right, the longest term at each place. A term is whole words."""
        matches = list(WORD.finditer(text)) if self._entries else []
        first = 0
        while first < len(matches):
            span = 1
            for length in sorted(self._lengths.get(matches[first][0].casefold(), ()), reverse=True):
                words = tuple(match[0] for match in matches[first : first + length])
                if fitting := [entry for entry in self._entries.get(_folded(words), ()) if entry.matches(words)]:
                    entry, span = max(fitting, key=lambda entry: entry.words == words), len(words)
                    yield Occurrence(matches[first].start(), matches[first + span - 1].end(), entry.forms)
                    break
            first += span


def _folded(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(str.casefold, words))


def _forms(term: str, target: object) -> tuple[str, ...]:
    if target is None or (isinstance(target, str) and not target.strip()):
        return ()
    forms = target if isinstance(target, list | tuple) else [target]
    check_forms(term, forms)
    return tuple(check_term(form, _entry(term)) for form in forms)


def _entry(term: object) -> str:
    return f"The glossary's entry for {repr(term)[:60]}"


def check_forms(term: str, forms: Sequence[object]) -> None:
    if len(forms) > MAX_FORMS:
        raise RegardError(f"The glossary gives {term!r} more than the limit of {MAX_FORMS} translations.")


def check_term(text: object, place: str) -> str:
    """A term or a translation, in the one spelling in which it is matched."""
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_TERM or _INVISIBLE.search(text):
        raise RegardError(
            f"{place} has {repr(text)[:60]}, where it needs printable text of 1 to {MAX_TERM} characters."
        )
    return unicodedata.normalize("NFC", " ".join(text.split()))
