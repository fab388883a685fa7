"""Ranks heads by cause: each is switched off in turn, and the model is run again from its layer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from regard.data.batches import batches
from regard.engine.search import NOT_NUMBERS
from regard.errors import RegardError
from regard.inspect.findings import Head
from regard.inspect.probe import Changes, Example, Probe, Trace, judged

TOKENS_AT_ONCE = 512
LOSS, DIVERGENCE = "rise in loss, in nats a token", "KL divergence of the labels, in nats"
LOGITS, COSINE = "distance that the logits move", "cosine distance that the text's vector moves"


class Effect(NamedTuple):
    head: Head
    effect: float


def _length(example: Example) -> int:
    return len(example.tokens) + len(example.source or ())


def example_batches(examples: Iterable[Example]) -> Iterable[list[Example]]:
    return batches(examples, TOKENS_AT_ONCE, _length)


class Ranker:
    def __init__(self, probe: Probe, changes: Changes) -> None:
        self._probe, self._changes = probe, changes
        self._totals, self._count = defaultdict[Head, float](float), 0
        self._writes = probe.runtime.spec.writes
        classifier = probe.module.spec.classifier
        self.measure = LOSS if self._writes else COSINE
        if classifier:
            self.measure = DIVERGENCE if classifier.scores == "softmax" else LOGITS

    def add(self, examples: Sequence[Example]) -> None:
        if self._writes and not any(example.expected for example in examples):
            return
        copies = self._copies(examples)
        examples = [*examples] * copies
        whole = self._probe.run(examples, self._changes, resumable=True)
        before = self._outcome(whole, examples)
        if not before.isfinite().all():
            raise RegardError(NOT_NUMBERS)
        self._count += len(before) // copies
        heads = (Head(*place, at) for place, (first, *_) in whole.attention.items() for at in range(first.shape[0]))
        for group in batches(heads, copies):
            changes = replace(self._changes, in_turn=[*group, *[None] * (copies - len(group))])
            after = self._outcome(self._probe.run(examples, changes, resume=whole), examples)
            harms = self._harm(before.double(), after.double()).view(copies, -1).sum(1)
            for head, harm in zip(group, harms.tolist(), strict=False):
                self._totals[head] += harm

    def _copies(self, examples: Sequence[Example]) -> int:
        """A short text is read several times in one pass, with another head off each time. A patch fits only one."""
        room = 1 if self._changes.patches else TOKENS_AT_ONCE // sum(map(_length, examples))
        return max(1, min(room, max(self._probe.sites.heads.values())))

    def _outcome(self, trace: Trace, examples: Sequence[Example]) -> Tensor:
        probe = self._probe
        with probe.kernels():
            rows = judged(probe.module, probe.runtime.usage.pooling.mode, examples, trace.hidden, trace.segments)
        if self._writes:
            return probe.predict(rows, [token for example in examples for token in example.expected]).target_logprobs
        return rows.log_softmax(-1) if self.measure == DIVERGENCE else rows

    def _harm(self, before: Tensor, after: Tensor) -> Tensor:
        if self._writes:
            return before - after
        if self.measure == DIVERGENCE:
            return before.exp() * (before - after)
        return (before - after).norm(dim=-1) if self.measure == LOGITS else 1 - torch.cosine_similarity(before, after)

    def ranking(self) -> list[Effect]:
        """The head that is missed most comes first."""
        if not self._count:
            raise RegardError("There is nothing to rank the heads on. Give a text of two tokens or more.")
        effects = (Effect(head, total / self._count) for head, total in self._totals.items())
        return sorted(effects, key=lambda item: -item.effect)


def rank_heads(probe: Probe, examples: Iterable[Example]) -> list[Effect]:
    ranker = Ranker(probe, Changes())
    for batch in example_batches(examples):
        ranker.add(batch)
    return ranker.ranking()
