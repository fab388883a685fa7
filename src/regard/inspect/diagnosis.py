"""Diagnoses a model on one text or a stream of them."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regard.errors import RegardError
from regard.inspect import rules
from regard.inspect.attended import Attended
from regard.inspect.findings import Finding, Head, gravest_first
from regard.inspect.measures import HeadSums, StateSums, on_repeats, output_columns, roles
from regard.inspect.page import Page, render
from regard.inspect.probe import Changes, Example, Probe, Trace
from regard.inspect.ranking import Effect, Ranker, example_batches
from regard.inspect.sites import Place, attention_layers

FEWEST_ROWS = 6  # from which a head's pattern is judged


@dataclass(frozen=True)
class Diagnosis(Page):
    """What `Model.diagnose` gives: the `findings`, and each head's `measures`."""

    findings: list[Finding]
    measures: dict[str, dict[Head, float]]  # "entropy", "first", "previous", "duplicate", "induction" and "output"
    ranking: list[Effect]  # if it was asked for
    effect: str  # what the ranking measures
    facts: dict[str, str]

    def as_dict(self) -> dict[str, Any]:
        measures = self.measures | ({"effect": dict(self.ranking)} if self.ranking else {})
        heads = defaultdict[Head, dict[str, float]](dict)
        for name, scores in measures.items():
            for head, score in scores.items():
                heads[head][name] = score
        return {
            "facts": self.facts,
            "findings": self.findings,
            "heads": [head._asdict() | scores for head, scores in sorted(heads.items())],
            "effect": self.effect or None,
        }

    def html(self) -> str:
        return render("Heads over a corpus", "explorer", self.as_dict())


class Examination:
    """Takes traces one after another, and keeps only sums."""

    def __init__(self, probe: Probe, changes: Changes, rank: bool) -> None:
        self._probe, self._changes, self._ranker = probe, changes, Ranker(probe, changes) if rank else None
        self._heads: dict[Place, HeadSums] = {}
        self._states = defaultdict[str, StateSums](StateSums)
        self._broken: str | None = None
        self.tokens = 0
        entries = (f"{stack}.embedding_norm" for stack in ("encoder", "decoder"))
        self.watched = [*(path for path in entries if path in probe.sites.paths), *probe.sites.blocks]

    def add(self, examples: Sequence[Example], trace: Trace) -> None:
        self.tokens += sum(len(example.tokens) + len(example.source or ()) for example in examples)
        states = {path: output for path, output in trace.outputs.items() if path in self.watched}
        if not all(map(_is_finite, (*states.values(), trace.hidden))):
            self._broken = self._broken or self._first_broken(examples)
            return
        if self._probe.module.head and not _is_finite(self._probe.predict(trace.hidden[-1:], [0]).logprobs):
            self._broken = self._broken or "head"
        for path, output in states.items():
            self._states[path].add(output)
        for place, sequences in trace.attention.items():
            if place not in self._heads:
                self._heads[place] = HeadSums(*sequences[0].mixed.shape[1:])
            for attended in sequences:
                self._heads[place].add(attended)
        if self._ranker and not self._broken:
            self._ranker.add(examples)

    def _first_broken(self, examples: Sequence[Example]) -> str:
        outputs = self._probe.run(examples, self._changes, ["embedding", *self._probe.sites.paths]).outputs
        return next(path for path, output in outputs.items() if not _is_finite(output))

    def diagnosis(self, facts: dict[str, str]) -> Diagnosis:
        judged = {place: sums for place, sums in self._heads.items() if sums.rows >= FEWEST_ROWS}
        repeats = on_repeats(self._probe) if self._heads else {}
        role_scores = {place: roles(sequences) for place, sequences in repeats.items() if place[0] != "cross"}
        measures = {
            "entropy": _by_head({place: sums.entropy for place, sums in judged.items()}),
            "first": _by_head({place: sums.first for place, sums in judged.items()}),
            **{
                role: _by_head({place: scores[role] for place, scores in role_scores.items()})
                for role in ("previous", "duplicate", "induction")
            },
            "output": rules.relative_outputs(_by_head(self._outputs())),
        }
        for head in self._changes.off:  # silent by request
            measures["output"].pop(head, None)
        alike = (pair for place, sums in judged.items() for pair in _alike(place, sums, repeats.get(place, ())))
        findings = [*rules.head_findings(measures), *rules.redundant(alike), *rules.state_findings(self._states)]
        if self._broken:
            findings.append(rules.non_finite(self._broken))
        findings += self._unjudged(len(self._heads) - len(judged))
        ranker = None if self._broken else self._ranker
        ranking, effect = (ranker.ranking(), ranker.measure) if ranker else ([], "")
        return Diagnosis(gravest_first(findings), measures, ranking, effect, facts)

    def _outputs(self) -> dict[Place, Tensor]:
        layers = dict(attention_layers(self._probe.module))
        columns = ((place, output_columns(self._probe, layers[place])) for place in self._heads)
        return {place: self._heads[place].output(found) for place, found in columns if found is not None}

    def _unjudged(self, short: int) -> Iterable[Finding]:
        if short:
            message = "The text is too short to tell which heads are uniform, parked or redundant. Give a longer one."
            yield Finding("short", "note", message)
        others = [
            f"{kind} layer {layer}" for kind, layer in self._probe.sites.heads if (kind, layer) not in self._heads
        ]
        if others and not self._broken:
            yield Finding("no-matrix", "note", f"Mixing tokens with no attention matrix: {', '.join(others)}.")


def _alike(place: Place, sums: HeadSums, repeats: Iterable[Attended]) -> Iterator[tuple[Head, Head, float]]:
    """A short text may give two heads no occasion to differ, so they must stay alike with the random tokens added."""
    if pairs := (sums.likeness.triu(1) >= rules.REDUNDANT).nonzero().tolist():
        sums = copy.deepcopy(sums)
        for attended in repeats:
            sums.add(attended)
        for first, second in pairs:
            if (likeness := float(sums.likeness[first, second])) >= rules.REDUNDANT:
                yield Head(*place, first), Head(*place, second), likeness


def _is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, torch.aminmax(tensor)))


def _by_head(scores: Mapping[Place, Tensor]) -> dict[Head, float]:
    return {
        Head(*place, head): score
        for place, values in scores.items()
        for head, score in enumerate(values.tolist())
        if math.isfinite(score)
    }


def model_facts(probe: Probe, name: str, changes: Changes) -> dict[str, str]:
    facts = {
        "model": name,
        "kind": probe.runtime.spec.kind,
        "precision": probe.runtime.engine.weights.precision,
        "switched off": ", ".join(map(str, changes.off)),
        "patched": ", ".join(str(patch.site) for patch in changes.patches),
    }
    return {fact: value for fact, value in facts.items() if value}


def diagnose(
    probe: Probe, examples: Iterable[Example], changes: Changes, rank: bool = False, name: str = ""
) -> Diagnosis:
    examination = Examination(probe, changes, rank)
    for batch in example_batches(examples):
        examination.add(batch, probe.run(batch, changes, examination.watched))
    if not examination.tokens:
        raise RegardError("There is no text to diagnose. Give at least one line that is not blank.")
    return examination.diagnosis(model_facts(probe, name, changes) | {"tokens": f"{examination.tokens:,}"})
