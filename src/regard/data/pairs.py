"""Reads pairs of texts with a score for how alike they are."""

from pathlib import Path
from typing import NamedTuple

from regard.data.headers import Column
from regard.data.labelled import PAIRED_TEXTS, whole_records
from regard.data.words import number_in
from regard.errors import RegardError

_SCORE = Column("score", ("score", "similarity", "similarity_score", "relatedness_score", "label"), "number")


class Pair(NamedTuple):
    first: str
    second: str
    similarity: float


def read_pairs(path: Path, encoding: str | None = None, columns: str | None = None) -> list[Pair]:
    """Rows of two texts and a number, in any order. Where there are more columns, a header has to name these."""
    pairs = []
    for line, (first, second, score) in whole_records(
        path, [(*two, _SCORE) for two in PAIRED_TEXTS], columns, encoding
    ):
        if (similarity := number_in(score)) is None:
            raise RegardError(f"Line {line} of {path} has {score[:60]!r} where its score should be.")
        pairs.append(Pair(first, second, similarity))
    if len({pair.similarity for pair in pairs}) < 2:
        raise RegardError(f"{path} needs rows of two texts and a similarity score, with at least two different scores.")
    return pairs
