"""What a model did with one text."""

import functools
import itertools
import os
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from regard.errors import RegardError
from regard.inspect import figures, payload
from regard.inspect.attended import Attended, rolled
from regard.inspect.diagnosis import Diagnosis, Examination, model_facts
from regard.inspect.examples import Subject
from regard.inspect.findings import Finding, Head, Kind
from regard.inspect.page import Page, render, write
from regard.inspect.probe import Activation, Changes, Probe, Trace, listed, rows_at
from regard.inspect.sites import HeadName, Sites, no_matrix
from regard.inspect.tokens import Spelt, Token, label_of
from regard.ops import Prediction
from regard.tasks.classify import SCORES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ALTERNATIVES = 5


@dataclass(frozen=True)
class Choice:
    """One step of writing. After a decoder's last token there is one with no `token`: what might come next."""

    token: Token | None
    probability: float | None
    alternatives: tuple[tuple[str, float], ...]  # the likeliest tokens at this step, each with its probability


@dataclass(frozen=True, repr=False)
class Report(Page):
    """What `Model.inspect` gives. It also has `facts`, a `diagnosis`, and a classifier's `labels`."""

    _subject: Subject
    _trace: Trace
    _sites: Sites
    facts: dict[str, str]
    _predicted: Callable[[], tuple[list[Choice], float]]
    labels: dict[str, float]  # a classifier's, scored as `classify` scores them
    diagnosis: Diagnosis | None

    def __repr__(self) -> str:
        return f"<Report {self.facts}>"

    @property
    def output(self) -> str:
        """The target or the generated text, if there is either."""
        return self._subject.output

    @property
    def choices(self) -> list[Choice]:
        """Each scored token, with its probability and its likeliest alternatives."""
        return self._predicted()[0]

    @property
    def logprob(self) -> float:
        """Of the target or the generated text; with neither, of the text after its first token."""
        return self._predicted()[1]

    @property
    def findings(self) -> list[Finding]:
        """What the diagnosis found, gravest first."""
        return self.diagnosis.findings if self.diagnosis else []

    @property
    def kinds(self) -> list[Kind]:
        """Of attention, that this model has."""
        return self._sites.kinds

    def layers(self, kind: str) -> list[int]:
        """The layers that have an attention matrix of this kind."""
        return [layer for other, layer in self._trace.attention if other == self._sites.kind(kind)]

    def axes(self, kind: str) -> tuple[Spelt, Spelt]:
        """The texts of the rows and the columns. A row of cross-attention is the token that is being written."""
        _, read, source, expected, *_ = self._subject
        axes = {"encoder": (source, source), "cross": (expected if expected.tokens else read, source)}
        queries, keys = axes.get(self._sites.kind(kind), (read, read))
        return queries or read, keys or read

    def tokens(self, kind: str = "self", words: bool = False) -> tuple[list[Token], list[Token]]:
        """What the rows of `attention` stand for, and its columns."""
        queries, keys = (side.words()[0] if words else list(side.tokens) for side in self.axes(kind))
        return queries, keys

    def _attended(self, kind: str, layer: int) -> Attended:
        place = self._sites.place(kind, layer)
        if place not in self._trace.attention:
            raise no_matrix(place)
        return self._trace.attention[place][0]

    def attention(self, kind: str, layer: int, words: bool = False) -> Tensor:
        """`[heads, queries, keys]` for "self", "encoder" or "cross". Merged into `words`, rows still sum to 1."""
        weights = self._attended(kind, layer).weights()
        if not words:
            return weights
        rows, columns = (torch.nn.functional.one_hot(torch.tensor(x.words()[1])).float() for x in self.axes(kind))
        return (rows / rows.sum(0)).T @ weights @ columns

    def rollout(self, kind: str = "self", layer: int | None = None) -> Tensor:
        """`[queries, keys]`: how much of each token's state after a layer, by default the last, is from each token."""
        if self._sites.kind(kind) == "cross":
            raise RegardError("Rollout follows self-attention through a stack. Ask for 'self' or 'encoder'.")
        last = self._sites.layers(self._sites.kind(kind))[-1] if layer is None else self._sites.place(kind, layer)[1]
        flow = functools.reduce(rolled, (self.attention(kind, at).mean(0) for at in range(last + 1)), None)
        assert flow is not None
        return flow

    def activation(self, site: HeadName, positions: Iterable[int] | None = None) -> Activation:
        """A copy of what a block, a kept module or a head gave, to read or to pass to `inspect` as a patch."""
        known, chosen = self._sites.site(site), None if positions is None else tuple(positions)
        if isinstance(known, Head):
            output = self._attended(known.kind, known.layer).mixed[:, known.head]
        elif known in self._trace.outputs:
            output = self._trace.outputs[known]
        else:
            raise RegardError(f"No tensor was kept for {known}. Ask for it with `inspect(..., keep=[{known!r}])`.")
        return Activation(known, output[rows_at(chosen, len(output))], chosen)

    def as_dict(self) -> dict[str, Any]:
        _, read, source, *_ = self._subject
        return (self.diagnosis.as_dict() if self.diagnosis else {"findings": [], "heads": []}) | {
            "facts": self.facts,
            "source": source,
            "text": read,
            "output": self.output,
            "choices": self.choices,
            "logprob": self.logprob,
            "labels": self.labels,
        }

    def html(self) -> str:
        attention = {place: sequences[0] for place, sequences in self._trace.attention.items()}
        drawn = payload.explorer(
            attention, self._sites, {kind: self.axes(kind) for kind in self.kinds}, bool(self._subject.image)
        )
        if self._subject.image:
            drawn["picture"] = payload.picture(self._subject.image)
        title = (self._subject.source or self._subject.read).text.strip()[:60]
        return render(title or "Attention", "explorer", self.as_dict() | drawn)

    def check_figure(self, kind: str | None, layer: int | None, head: int | None) -> Kind:
        """The kind of attention to draw, which by default is cross-attention if there is any."""
        known = self._sites.kind(kind or self.kinds[-1])
        if layer is None and head is not None:
            raise RegardError(f"Say which layer head {head} is in.")
        if layer is not None:
            self._sites.head((known, layer, 0 if head is None else head))
        return known

    def figure(
        self, kind: str | None = None, layer: int | None = None, head: int | None = None, words: bool = False
    ) -> "Figure":
        """A matplotlib figure: of one head, of one layer's heads, or with neither, of all layers.

        For an image, each shows over the picture what the class token attends to.
        """
        known, image = self.check_figure(kind, layer, head), self._subject.image
        if layer is None:
            layers = self.layers(known) or [0]  # which then says that it has no matrix
            return figures.overview(known, ((at, self.attention(known, at, words)) for at in layers), image)
        weights = self.attention(known, layer, words)
        heads = range(len(weights)) if head is None else [head]
        maps = {Head(known, layer, at): weights[at] for at in heads}
        return figures.pictures(maps, image) if image else figures.heat_maps(maps, *self.tokens(known, words))

    def save(
        self,
        path: str | os.PathLike[str],
        kind: str | None = None,
        layer: int | None = None,
        head: int | None = None,
        words: bool = False,
    ) -> None:
        """By the name's ending: the page as .html, findings as .json, arrays as .npz, or `figure` as .png or .svg."""

        def draw(format: str, file: BinaryIO) -> None:
            figures.save(self.figure(kind, layer, head, words), file, format)

        drawings = {f".{format}": functools.partial(draw, format) for format in ("png", "svg")}
        write(path, self._writers() | drawings | {".npz": functools.partial(self._write_arrays, words)})

    def _write_arrays(self, words: bool, file: BinaryIO) -> None:
        """An array at a time, where `numpy.savez` would hold all layers at once."""
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in self._arrays(words):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)

    def _arrays(self, words: bool) -> Iterable[tuple[str, Any]]:
        for kind in self.kinds:
            for axis, tokens in zip(("queries", "keys"), self.tokens(kind, words), strict=True):
                yield f"{kind}.{axis}", [token.label for token in tokens]
                yield f"{kind}.{axis}.spans", [(token.start, token.end) for token in tokens]
        for kind, layer in self._trace.attention:
            yield f"{kind}.{layer}", self.attention(kind, layer, words).numpy()


def inspect(
    probe: Probe,
    subject: Subject,
    changes: Changes,
    keep: Iterable[str] = (),
    diagnose: bool = True,
    rank: bool = False,
    name: str = "",
) -> Report:
    """A report stays true when the model is trained further: it keeps nothing that training would change."""
    example, examination, diagnosis = subject.example, Examination(probe, changes, rank), None
    trace = probe.run([example], changes, [*examination.watched, *map(probe.sites.path, listed(keep))])
    lengths = [len(tokens) for tokens in (example.source, example.tokens) if tokens]
    facts = model_facts(probe, name, changes) | {"tokens": " → ".join(f"{length:,}" for length in lengths)}
    if diagnose or rank:
        examination.add([example], trace)
        diagnosis = examination.diagnosis(facts)
    return Report(
        subject, trace, probe.sites, facts, _predicted(probe, subject, trace), _labels(probe, trace), diagnosis
    )


def _predicted(probe: Probe, subject: Subject, trace: Trace) -> Callable[[], tuple[list[Choice], float]]:
    """The vocabulary's product can be a third of a pass, so it waits until it is wanted."""
    if not probe.runtime.spec.writes:
        return lambda: ([], 0.0)
    example, hidden = subject.example, trace.hidden[subject.example.first_scored :]
    predict = probe.predictor(hidden, [*example.expected, 0][: len(hidden)], ALTERNATIVES)
    return functools.cache(lambda: _choices(probe, subject, predict()))


def _choices(probe: Probe, subject: Subject, best: Prediction) -> tuple[list[Choice], float]:
    example = subject.example
    logprobs, tokenizer = best.target_logprobs[: len(example.expected)].double(), probe.runtime.optional_tokenizer
    steps = itertools.zip_longest(
        subject.expected.tokens, logprobs.exp().tolist(), best.tokens.tolist(), best.logprobs.exp().tolist()
    )
    choices = []
    for row, (token, probability, others, chances) in enumerate(steps, example.first_scored):
        before = example.tokens[row : row + 1]
        alternatives = tuple(
            (token.label if token and token.id == other else label_of(tokenizer, other, before), chance)
            for other, chance in zip(others, chances, strict=True)
            if chance > 0  # which NaN is not
        )
        choices.append(Choice(token, probability, alternatives))
    return choices, float(logprobs.sum())


def _labels(probe: Probe, trace: Trace) -> dict[str, float]:
    kind, classifier = probe.module.spec.classifier, probe.module.classifier
    if kind is None or classifier is None or kind.reads == "tokens":
        return {}
    with probe.kernels():
        logits = classifier(trace.hidden, trace.segments)[0]
    labels = zip(kind.labels, SCORES[kind.scores](logits.numpy()).tolist(), strict=True)
    return dict(sorted(labels, key=lambda label: -label[1])[:ALTERNATIVES])
