"""The likeliest tokens for the gaps in a text."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field

from regard.data.words import check_text
from regard.engine.passes import Passes
from regard.errors import RegardError
from regard.spec.part import checked
from regard.tasks.classify import Label
from regard.tasks.runtime import MASKS, Runtime

MAX_TOP = 256

_GAP = re.compile("|".join(map(re.escape, MASKS)))


def fill_mask(runtime: Runtime, texts: Iterable[str], top: int = 5) -> Iterator[list[list[Label]]]:
    """For each text, and each of its gaps, the best tokens. Either `[MASK]` or `<mask>` marks a gap for any model."""
    runtime.require("fill_mask")
    top = min(checked(top, Annotated[int, Field(ge=1, le=MAX_TOP)], "top"), runtime.spec.vocabulary)
    tokenizer, mask = runtime.tokenizer, runtime.mask_token
    assert mask is not None
    (before, after), word, controls = tokenizer.frame, tokenizer.word, tokenizer.control_texts
    adds_space = tokenizer.decode(word, after=word).startswith(" ")  # before every text, and so after every gap

    def tokens_of(text: str) -> list[int]:
        *parts, last = _GAP.split(runtime.plausible(check_text(text)))
        if not parts:
            raise RegardError(f"There is no gap to fill in {text[:60]!r}. Mark one with {' or '.join(MASKS)}.")
        parts = [*(part.rstrip(" ") for part in parts), last]  # the token for a gap brings its own space
        first, *rest = runtime.tokenise((part.lstrip(" ") if adds_space else part for part in parts), framed=False)
        tokens = before + first + [token for part in rest for token in (mask, *part)] + after
        runtime.spec.last_stack.check_length(len(tokens), "A text")
        return tokens

    def filled(passes: Passes, batch: list[list[int]]) -> Iterator[list[list[Label]]]:
        tokens, logprobs = (array.tolist() for array in passes.predict(batch, mask, top))
        gaps = (
            [
                Label(controls.get(token) or tokenizer.decode([token]).strip(" "), math.exp(logprob))
                for token, logprob in zip(*row, strict=True)
            ]
            for row in zip(tokens, logprobs, strict=True)
        )
        return ([next(gaps) for _ in range(sequence.count(mask))] for sequence in batch)

    return (gaps for batch in runtime.engine.in_passes(filled, map(tokens_of, texts), len) for gaps in batch)
