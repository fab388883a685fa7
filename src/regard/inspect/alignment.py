"""Which source word each word of a translation comes from, read from cross-attention."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from regard.data.words import check_text
from regard.errors import RegardError
from regard.inspect.examples import Reader
from regard.inspect.probe import Changes, Probe
from regard.inspect.report import Report, inspect
from regard.inspect.tokens import Spelt
from regard.tasks.languages import Languages


class Word(NamedTuple):
    text: str
    start: int
    end: int


@dataclass(frozen=True)
class Link:
    source: Word
    target: Word
    weight: float  # the source word's share of the attention to all the source's words

    def __str__(self) -> str:
        source, target = (f"{word.text} [{word.start}:{word.end}]" for word in (self.source, self.target))
        return f"{target:<28} ← {source:<28} {self.weight:.0%}"


@dataclass(frozen=True)
class Alignment:
    text: str
    translation: str
    links: list[Link]  # one for each word of the translation


def align(probe: Probe, text: str, translation: str | None, languages: Languages) -> Alignment:
    """A model that names no languages, such as one of your own, is given the text as it stands."""
    _require_cross(probe.sites.kinds)
    reader = Reader(
        probe.runtime,
        languages if any(code is not None for code in languages) or "translate" in probe.runtime.abilities else None,
    )
    subject = reader.subject(check_text(text), None if translation is None else check_text(translation))
    return from_report(inspect(probe, subject, Changes(), diagnose=False), len(reader.prefix))


def from_report(report: Report, prefix_length: int) -> Alignment:
    """Early layers look at a token's source when they read it back, a step after it is written (Chen et al., 2020)."""
    _require_cross(report.kinds)
    (written, source), layers = report.axes("cross"), report.layers("cross")
    early = layers[: max(1, len(layers) // 3)] or [0]
    weights = torch.cat([report.attention("cross", layer) for layer in early]).mean(0)
    weights = torch.cat((weights[1:], weights[-1:]))
    (targets, rows), (sources, columns) = _words(written, 0), _words(source, prefix_length)
    links = []
    if sources and targets:
        shares = torch.nn.functional.normalize(rows.T @ weights @ columns, p=1)
        links = [
            Link(sources[int(row.argmax())], word, float(row.max())) for word, row in zip(targets, shares, strict=True)
        ]
    return Alignment(source.text[prefix_length:], written.text, links)


def _words(spelt: Spelt, first: int) -> tuple[list[Word], torch.Tensor]:
    """The words from a character on, without their spaces; and `[tokens, words]`, which says what is in which."""
    (words, owners), found = spelt.words(), dict[int, Word]()
    for number, word in enumerate(words):
        spanned = spelt.text[max(first, word.start) : word.end]
        if text := spanned.strip():
            start = word.end - len(spanned.lstrip()) - first
            found[number] = Word(text, start, start + len(text))
    return list(found.values()), (torch.tensor(owners)[:, None] == torch.tensor(list(found))).float()


def _require_cross(kinds: Collection[str]) -> None:
    if "cross" not in kinds:
        raise RegardError("Alignment is read from cross-attention, so it needs an encoder-decoder.")
