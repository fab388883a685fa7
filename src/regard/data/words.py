"""What counts as text, and where words begin and end."""

import math
import re
import unicodedata

from regard.errors import RegardError

# Thai, Lao, Myanmar, Khmer, Chinese, Japanese and Korean set no space between a word and what is attached to it.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
LETTER = re.compile(rf"[^\W_{_UNSPACED}]")  # or digit: what joins its neighbours into one word
WORD = re.compile(rf"{LETTER.pattern}+|\S")


def check_text(text: object, name: str = "A text") -> str:
    if not isinstance(text, str):
        raise RegardError(f"Expected text, but got {type(text).__name__}: {repr(text)[:60]}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RegardError(f"{name} has a broken character at position {error.start}. Check its encoding.") from None
    return text


def number_in(cell: str) -> float | None:
    """With a decimal point or comma."""
    try:
        value = float(unicodedata.normalize("NFKC", cell).replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def has_words(text: str) -> bool:
    return any(map(str.isalpha, text))


def contains(text: str, phrase: str) -> bool:
    """Whether the phrase is in the text, and not as part of a longer word. Any space matches any other."""
    text, phrase = " ".join(text.split()), " ".join(phrase.split())
    start = text.find(phrase)
    while start >= 0 and (_is_inside_word(text, start) or _is_inside_word(text, start + len(phrase))):
        start = text.find(phrase, start + 1)
    return start >= 0


def _is_inside_word(text: str, place: int) -> bool:
    return bool(place and LETTER.match(text, place - 1) and LETTER.match(text, place))
