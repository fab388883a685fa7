"""Text in which each piece of markup is one character, and the passages of a document."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

# The kinds of mark. Unicode sets these code points aside for use inside a program.
WORD = "\ufdd0"  # plays the part of a word: code, an address, a placeholder
SIGN = "\ufdd1"  # plays no part in the sentence: an emoji, a footnote's number
OPEN = "\ufdd2"
CLOSE = "\ufdd3"
BREAK = "\ufdd4"  # a line end that reads as a space
WALL = "\ufdd5"  # syntax that no word may cross, as between a message's singular and its plural
KINDS = WORD + SIGN + OPEN + CLOSE + BREAK + WALL
MARK = re.compile(f"[{KINDS}]")


class Marked(NamedTuple):
    text: str
    marks: tuple[str, ...] = ()  # what each mark in the text stands for, exactly as the document has it

    def cut(self, places: Iterable[int]) -> Iterator[Marked]:
        """The parts between the places, which must not decrease."""
        start = first = 0
        for end in itertools.chain(places, [len(self.text)]):
            count = len(MARK.findall(self.text, start, end)) if self.marks else 0
            yield Marked(self.text[start:end], self.marks[first : first + count])
            start, first = end, first + count

    def render(self) -> str:
        marks = iter(self.marks)
        return MARK.sub(lambda _: next(marks), self.text) if self.marks else self.text


def mark(kind: str, original: str) -> Marked:
    return Marked(kind, (original,))


def join(parts: Iterable[Marked]) -> Marked:
    texts, marks = [], list[str]()
    for part in parts:
        texts.append(part.text)
        marks += part.marks
    return Marked("".join(texts), tuple(marks))


def partners(kinds: str) -> dict[int, int]:
    """For each OPEN and CLOSE that has one, the place of its other half."""
    found, unclosed = dict[int, int](), []
    for place, kind in enumerate(kinds):
        if kind == OPEN:
            unclosed.append(place)
        elif kind == CLOSE and unclosed:
            found[place] = unclosed.pop()
            found[found[place]] = place
    return found


class Passage(NamedTuple):
    """A run of text to translate: a line, a paragraph, a subtitle or a cell."""

    content: Marked
    line: int  # where it starts
    write: Callable[[Marked], str] = Marked.render  # spells a translation as the format needs


Document = Iterable[Passage | str]  # a string is copied as it is
