"""T5's vocabulary has ä and ö but not Ä and Ö, so it writes the unknown token and then `sterreich`. This mends that."""

import itertools
import re
from collections.abc import Sequence

from regard.data.tokenizer import Tokenizer

# Few words start with these letters, so what follows tells which is meant. The first that fits is taken.
_CAPITALS = {
    "de": {"Ö": r"l(?!te[rs])|f[eft]|k[ou]|rt|d|st(?:er|l|ro)|se|z", "Ä": r"[a-z]"},
    "fr": {"À": r" ", "Ç": r"a\b", "Â": r"[gmn][eé]", "Ê": r"t[re]"},
}


def with_capitals(tokens: Sequence[int], tokenizer: Tokenizer, language: str | None) -> str | None:
    """The text, if each unknown token starts a word and must stand for a capital that the vocabulary lacks."""
    endings = _CAPITALS.get(language or "", {})
    places = [place for place, token in enumerate(tokens) if token == tokenizer.unknown_token]
    text = tokenizer.decode(tokens[: places[0]])
    for place, end in itertools.pairwise([*places, len(tokens)]):
        rest = tokenizer.decode(tokens[place + 1 : end], after=tokenizer.word)
        capital = next((capital for capital, ending in endings.items() if re.match(ending, rest)), "")
        if not tokenizer.lacking(capital) or text[-1:].isalnum():
            return None
        text += capital + rest
    return text
