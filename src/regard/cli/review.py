"""The list of translated sentences that a person should check."""

import csv
import types
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from regard.cli.terminal import note
from regard.data.files import BOM
from regard.data.tables import as_text_cell

if TYPE_CHECKING:
    from regard.tasks.translation import Doubt


class Review:
    """Counts the flags, and keeps the sentences only if there is a file for them."""

    def __init__(self, path: Path | None, names_files: bool) -> None:
        self._path, self._names_files = path, names_files
        self._flags, self._doubts = Counter[str](), list[tuple[str, "Doubt"]]()

    def add(self, file: str, doubts: Iterable[Doubt]) -> None:
        for doubt in doubts:
            self._flags.update(doubt.flags)
            if self._path:
                self._doubts.append((file, doubt))

    def write(self, write: Callable[[str], object]) -> None:
        """As CSV, worst first. Without a byte-order mark, Excel would misread every accent."""
        write(BOM)
        writer = csv.writer(types.SimpleNamespace(write=write), lineterminator="\n")
        writer.writerow([*["file"] * self._names_files, "line", "confidence", "flags", "source", "translation"])
        for file, doubt in sorted(self._doubts, key=lambda each: each[1].confidence):
            place = [*[as_text_cell(file)] * self._names_files, doubt.line]
            texts = map(as_text_cell, (doubt.source, doubt.translation))
            writer.writerow([*place, f"{doubt.confidence:.3f}", " ".join(doubt.flags), *texts])

    def conclude(self) -> None:
        if self._flags:
            counts = ", ".join(f"{count:,} {flag}" for flag, count in self._flags.most_common())
            where = f"They are in {self._path}." if self._path else "--review FILE lists them."
            note(f"Sentences to check: {counts}. {where}")
