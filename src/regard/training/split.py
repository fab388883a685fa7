"""Checks the examples as text, and keeps those for training apart from those that are held out."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from regard.data.batches import batches
from regard.data.records import Record, stream_texts
from regard.errors import RegardError
from regard.training.alignment import slipped_runs
from regard.training.objectives import Objective
from regard.training.objectives.base import VALIDATION_SHARE
from regard.training.recipe import TRAINING_FILES, VALIDATION_FILES

MOST_VALIDATION_EXAMPLES = 1000
MAX_LABELS = 100_000
ALIGNED_AT_ONCE = 1 << 16
_LINES_NAMED = 10
_NOT_WORD = re.compile(r"\W+")


class Dropped:
    """Counts the examples that are left out for one reason, and keeps the first few lines' numbers."""

    def __init__(self, reason: str, place: Callable[[int], str | None] = lambda _: None) -> None:
        self._reason, self._place, self._lines, self.count = reason, place, list[int](), 0

    def add(self, line: int) -> None:
        self.count += 1
        self._lines += [line] * (self.count <= _LINES_NAMED)

    def notes(self) -> list[str]:
        if not self.count:
            return []
        lines = f"line{'s' * (self.count > 1)} {', '.join(map(str, self._lines))}"
        places = ", ".join(filter(None, map(self._place, self._lines))) or lines
        return [f"Left out, for {self._reason}: {self.count:,} ({places}{' and more' * (self.count > _LINES_NAMED)})."]


def _key(text: str) -> int:
    """The same for texts that differ only in case, spaces, punctuation and how accents are stored."""
    letters = _NOT_WORD.sub("", unicodedata.normalize("NFKC", text).casefold())
    return xxhash.xxh3_64_intdigest((letters or text).encode(errors="replace"))


class Split:
    """Reads the files several times over, and holds only the held-out examples."""

    def __init__(self, objective: Objective) -> None:
        self._objective, recipe, files = objective, objective.recipe, objective.recipe.files()
        self._paths, held_paths = (
            [path for name in names for path in files.get(name, ())] for names in (TRAINING_FILES, VALIDATION_FILES)
        )
        self.notes, self.labels, self.count, self.characters = list[str](), Counter[str](), 0, 0
        self._sides = 1  # how many of an example's texts tell it from others
        least = self._survey()
        share = recipe.validation_share or min(VALIDATION_SHARE, MOST_VALIDATION_EXAMPLES / self.count)
        self._held_below = -1 if held_paths or objective.is_running_text else max(least, int(share * 2**64))
        if held_paths:
            self.held = list(
                self._filled(held_paths, blank := Dropped("a blank in the validation data", objective.place))
            )
            self.notes += blank.notes()
        else:
            self.held = [record for record in self._filled(self._paths) if self._keys(record)[0] <= self._held_below]
        texts = (text for path in files.get("exclude", ()) for text in stream_texts(path, recipe.encoding))
        self._excluded = {_key(text) for text in texts if text.strip()}
        self._barred = set(self._excluded)
        if not objective.is_running_text:
            self._barred.update(key for record in self.held for key in self._keys(record))

    def _keys(self, record: Record) -> list[int]:
        return [_key(text) for text in self._objective.identity(record)[: self._sides]]

    def _filled(self, paths: Sequence[Path], blank: Dropped | None = None) -> Iterator[Record]:
        objective = self._objective
        for record in objective.read(paths):
            if objective.is_running_text or (
                all(map(str.strip, objective.texts(record))) and objective.label(record) != ""
            ):
                yield record
            elif blank:
                blank.add(record.line)

    def _survey(self) -> int:
        """Counts and checks the examples. Returns the least key, so that at least one can be held out."""
        objective, blank, least = self._objective, Dropped("a blank", self._objective.place), 2**64
        for batch in batches(self._filled(self._paths, blank), ALIGNED_AT_ONCE * 256, self._weight):
            lasts = [objective.identity(record)[-1] for record in batch[:1000]]
            if not self.count and 2 * len(set(lasts)) > len(lasts):  # a target such as "yes" gives no example away
                self._sides = 2
            self.count += len(batch)
            self.characters += sum(len(text) for record in batch for text in objective.texts(record))
            self.labels.update(label for label in map(objective.label, batch) if label is not None)
            if len(self.labels) > MAX_LABELS:
                raise RegardError(f"The data has over {MAX_LABELS:,} labels. Check that `columns` names the right one.")
            if not objective.is_running_text:
                least = min(least, *(self._keys(record)[0] for record in batch))
            if len(objective.identity(batch[0])) == 2:
                self.notes += _slips(batch)
        if not self.count:
            raise RegardError(" ".join([f"{self._paths[0]} holds no examples to train on.", *objective.notes[:3]]))
        self.notes += blank.notes()
        self._merge_spellings()
        return least

    def _merge_spellings(self) -> None:
        usual: dict[str, str] = {}
        for label, count in self.labels.most_common():
            if (name := usual.setdefault(self._objective.meaning(label), label)) != label:
                self.labels[name] += self.labels.pop(label)
                self.notes.append(f"The label {label!r} ({count:,}) is taken as {name!r}.")

    def _weight(self, record: Record) -> int:
        return 256 + sum(map(len, self._objective.texts(record)))

    def training(self, leaked: Dropped | None = None) -> Iterator[Record]:
        for record in self._filled(self._paths):
            keys = self._keys(record) if self._barred else []
            if self._barred.isdisjoint(keys) and not self._is_excluded_pair(record):
                yield record
            elif leaked and keys[0] > self._held_below:
                leaked.add(record.line)

    def _is_excluded_pair(self, record: Record) -> bool:
        """Its two texts are in separate cells of an excluded file."""
        texts = self._objective.texts(record) if self._excluded else ()
        return len(texts) == 2 and self._excluded.issuperset(map(_key, texts))

    def sample(self, characters: int) -> list[str]:
        """About so much of the training text, from all through it."""
        records = itertools.islice(self.training(), 0, None, 1 + self.characters // characters)
        return [text for record in records for text in self._objective.texts(record)]


def _slips(pairs: Sequence[Record]) -> Iterable[str]:
    lengths = np.array([[len(text.encode(errors="replace")) for text in pair.values] for pair in pairs])
    for first, last, shift in sorted(slipped_runs(lengths)):
        yield (
            f"Check lines {pairs[first].line:,} to {pairs[last].line:,}: by their lengths, the targets there are "
            f"{abs(shift)} line{'s' * (abs(shift) > 1)} {'behind' if shift > 0 else 'ahead of'} their sources."
        )
