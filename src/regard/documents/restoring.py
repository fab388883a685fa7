"""Puts back into a translation what was masked in its source. Each piece comes out once, whatever the model wrote."""

import re
from collections.abc import Sequence

from regard.documents.marked import BREAK, CLOSE, MARK, OPEN, WORD, Marked, join, mark, partners
from regard.documents.masking import MARKER, Sentence, Slot

_ADDRESS = re.compile(r"://|^www\.|.@.")
_JOINED_WORD = re.compile(r"^-?(?=\w)")

Parts = list[str | Slot]


def is_intact(sentence: Sentence, translation: str) -> bool:
    """Whether every marker is there once, and the tags still nest."""
    if not sentence.slots:
        return True
    parts = _parse(translation, sentence.slots)
    return len(MARKER.findall(translation)) == len(parts) // 2 == len(sentence.slots) and _nests(parts, sentence.slots)


def restore(sentence: Sentence, translation: str) -> Marked:
    translation = MARK.sub("", translation).strip() or sentence.text
    if "…" in sentence.text and "..." not in sentence.text:  # many tokenizers fold the one into the other
        translation = translation.replace("...", "…")
    core = _fill(_complete(translation, sentence.slots)) if sentence.slots else Marked(translation)
    if sentence.breaks:
        core = _with_breaks(core, sentence.breaks)
    return join([sentence.before, core, sentence.after])


def _parse(translation: str, slots: Sequence[Slot]) -> Parts:
    """Text and slots in turn. A marker that is repeated or invented is dropped."""
    unseen, start = dict(enumerate(slots, 1)), 0
    parts, text = list[str | Slot](), ""
    for match in MARKER.finditer(translation):
        text += translation[start : match.start()]
        start = match.end()
        if slot := unseen.pop(int(match[1] or match[2]), None):
            parts, text = [*parts, text, slot], ""
        else:
            text = text.rstrip()
    return [*parts, text + translation[start:]]


def _tags(parts: Sequence[str | Slot]) -> list[Slot]:
    return [part for part in parts if isinstance(part, Slot) and part.kind in (OPEN, CLOSE)]


def _shape(tags: Sequence[Slot]) -> set[tuple[object, ...]]:
    """Each tag with its other half and the tags around it. Neighbouring pairs may swap without changing this."""
    other_half, shape, around = partners("".join(tag.kind for tag in tags)), set[tuple[object, ...]](), list[str]()
    for place, tag in enumerate(tags):
        if other_half.get(place, place) < place:
            shape.add((around.pop(), tag.marker, *around))
        else:
            shape.add((tag.marker, *around))
            around.append(tag.marker)
    return shape


def _nests(parts: Parts, slots: Sequence[Slot]) -> bool:
    kinds = "".join(part.kind if isinstance(part, Slot) else part.strip() for part in parts)
    return OPEN + CLOSE not in kinds and _shape(_tags(parts)) == _shape(_tags(slots))


def _complete(translation: str, slots: Sequence[Slot]) -> Parts:
    """What is missing or out of order goes about as far into the translation as it was into the source."""
    parts = _parse(translation, slots)
    for slot in slots:
        if slot not in parts and slot.kind not in (OPEN, CLOSE):
            words = _words(parts)
            place = _place(words, slot.share)
            parts = [*words[:place], " " * bool(place), slot, " ", *words[place:]]
    if _nests(parts, slots):
        return parts
    tags = _tags(slots)
    words = _words([part for part in parts if part not in tags])
    parts, done = [], 0
    for index, tag in enumerate(tags):
        earliest = done + (index > 0 and tags[index - 1].kind + tag.kind == OPEN + CLOSE)  # so that no pair is empty
        place = max(min(_place(words, tag.share), len(words) - (tag.kind == OPEN)), earliest)
        parts, done = [*parts, *words[done:place], " ", tag, " "], place
    return [*parts, *words[done:]]


def _words(parts: Parts) -> Parts:
    """The same, with the text cut before each space, and before its last punctuation."""
    words: Parts = []
    for part in parts:
        if isinstance(part, Slot):
            words.append(part)
        elif part:
            words += re.findall(r"\s*\S+?(?=\s|[.!?,:;]*$)|\s+", part)
    return words


def _place(words: Parts, share: float) -> int:
    """An index into the words, before any punctuation that ends them."""
    ending = isinstance(words[-1], str) and not any(map(str.isalnum, words[-1])) if words else False
    return min(round(share * len(words)), len(words) - ending)


def _fill(parts: Parts) -> Marked:
    filled, text, last = list[Marked](), "", None
    for part in [*parts, None]:
        if isinstance(part, str):
            text += part
            continue
        text = re.sub(" +", " ", text)
        if (
            last is None
            or last.hugs_right
            or (part and part.touches == last.marker and text == " ")
            or re.match(r" [.,](?!\w)", text)
        ):
            text = text.lstrip()
        elif _ends_in_address(last.content):
            text = _JOINED_WORD.sub(" ", text)  # or the word would become part of the address
        filled.append(Marked(text.rstrip() if part is None or part.hugs_left else text))
        if part:
            filled.append(part.content)
        text, last = "", part
    return join(filled)


def _ends_in_address(content: Marked) -> bool:
    """One that nothing encloses, as a link or a code span would."""
    last = content.marks[-1] if content.text.endswith(WORD) else ""
    return bool(_ADDRESS.search(last)) and not last.endswith(("`", ">"))


def _with_breaks(core: Marked, breaks: Sequence[tuple[float, str]]) -> Marked:
    """Turns the nearest spaces into line ends. A translation with too few spaces has fewer lines."""
    spaces = [match.start() for match in re.finditer(r"(?<=\S) (?=\S)", core.text)]
    places = []
    for index, (share, _) in enumerate(breaks[: len(spaces)]):
        choices = spaces[: max(1, len(spaces) - (len(breaks) - index - 1))]  # leave one for each break to come
        places.append(min(choices, key=lambda place: abs(place - share * len(core.text))))
        del spaces[: spaces.index(places[-1]) + 1]
    parts = list(core.cut(edge for place in places for edge in (place, place + 1)))
    parts[1::2] = [mark(BREAK, original) for _, original in breaks[: len(places)]]
    return join(parts)
