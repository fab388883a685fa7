"""Cuts a passage into sentences. The parts always join to the passage."""

import itertools
import re
from collections.abc import Iterator, Sequence

import sentencex

from regard.data.words import LETTER
from regard.documents.marked import BREAK, CLOSE, OPEN, SIGN, WALL, WORD, Marked, join

MAX_SENTENCE = 600  # characters. A longer one is cut, at the end of a clause if it has one
_WINDOW, _LOOKAHEAD = 4096, 256  # characters

_GAP = re.compile(rf"[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029{WALL}]\s*| {{3,}}")  # which no sentence crosses
# sentencex never cuts inside quotation marks or brackets, and a model drops the end of a long speech. So it is shown
# the text with these as spaces.
_HIDDEN = re.compile(rf"""["“”„«»‹›()\[\]「」『』（）*{SIGN}{WALL}{OPEN}{CLOSE}{BREAK}]|['‘’](?:(?!\w)|(?<!\w.))""")
_OPENING = re.compile(rf"""(?:(?<=[\s{BREAK}{CLOSE}])\S+|[{OPEN}(\[“„«「『（]+)\Z""")
_CLAUSE_ENDS = (re.compile(r"[;；]\s*|\s[—–]\s"), re.compile(r"[,:]\s+|[，、：]"), re.compile(rf"[\s{BREAK}]+"))


def split(passage: Marked, language: str) -> Iterator[Marked]:
    return passage.cut(_starts(passage.text, language))


def rejoin(sentences: Sequence[Marked]) -> Marked:
    """Puts a space between sentences that come from a script that has none."""
    parts = [sentences[0]]
    for left, right in itertools.pairwise(sentences):
        if left.text.endswith((".", "!", "?", ",")) and LETTER.match(right.text):
            parts.append(Marked(" "))
        parts.append(right)
    return join(parts) if len(parts) > 1 else parts[0]


def halves(sentence: Marked) -> Iterator[Marked]:
    length = len(sentence.text)
    return sentence.cut([_best_cut(sentence.text, length // 4, length * 3 // 4)])


def _starts(text: str, language: str) -> Iterator[int]:
    start = 0
    for end in [*(gap.end() for gap in _GAP.finditer(text)), len(text)]:
        previous = start
        for place in [*(start + offset for offset in _sentence_starts(text[start:end], language)), end]:
            while place - previous > MAX_SENTENCE:
                previous = _best_cut(text, previous + MAX_SENTENCE // 4, previous + MAX_SENTENCE // 2)
                yield previous
            if previous < place < len(text):
                yield place
            previous = place
        start = end


def _sentence_starts(text: str, language: str) -> Iterator[int]:
    shown, previous = _HIDDEN.sub(" ", text).replace(WORD, "X"), 0
    for start in _boundaries(shown, language):
        end = previous + len(shown[previous:start].rstrip())
        if text[start : start + 1].islower() and text[end:start].strip(f" {BREAK}"):
            continue  # as in: "Go!" he said.
        if start == end and text[start - 1] in ".!?":
            continue  # as in: pandas.DataFrame
        opening = _OPENING.search(text, max(end, start - 16), start)
        yield opening.start() if opening else start
        previous = start


def _boundaries(text: str, language: str) -> Iterator[int]:
    """In windows, since sentencex takes quadratic time on some texts. Each opens at the last sentence found."""
    first = 0
    while first < len(text):
        sure = _WINDOW - _LOOKAHEAD if first + _WINDOW < len(text) else _WINDOW
        found = sentencex.get_sentence_boundaries(language, text[first : first + _WINDOW])[1:]
        starts = [first + each["start_index"] for each in found if 0 < each["start_index"] <= sure]
        yield from starts
        first = starts[-1] if starts and sure < _WINDOW else first + sure


def _best_cut(text: str, first: int, last: int) -> int:
    for pattern in _CLAUSE_ENDS:
        if places := [match.end() for match in pattern.finditer(text, first, last)]:
            return min(places, key=lambda place: abs(2 * place - first - last))
    return max(1, (first + last) // 2)
