"""What a teacher answers to an example, and how far a student's answer lies from that."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regard import nn
from regard.data.batches import batches
from regard.engine.search import NOT_NUMBERS
from regard.errors import RegardError
from regard.inspect.probe import Example, Probe, judged, read
from regard.model import Model
from regard.spec import Pooling

LIKELIEST = 24  # tokens whose probabilities are kept one by one. The rest are kept as their sum
BATCH_TOKENS = 512
_TINY = 1e-9


class Lesson(NamedTuple):
    """An example with its answer: for each row that is judged, some choices and their probabilities, or a vector."""

    example: Example
    values: Tensor
    choices: Tensor | None = None

    @property
    def tokens(self) -> list[int]:
        return self.example.tokens

    def drawn(self, draws: torch.Generator) -> Lesson:
        """With an answer drawn at random from this one. The squared gradients of those are the Fisher information."""
        if self.choices is None:
            noise = torch.randn(self.values.shape, generator=draws) * self.values.norm(dim=-1, keepdim=True)
            return self._replace(values=self.values + noise)
        picks = torch.multinomial(self.values, 1, generator=draws)
        return Lesson(self.example, torch.ones(picks.shape), self.choices.gather(1, picks))


def in_batches[Read: (Example, Lesson)](items: Iterable[Read], tokens: int = BATCH_TOKENS) -> Iterator[list[Read]]:
    return batches(items, tokens, lambda item: len(item.tokens))


def first_tokens[Read: (Example, Lesson)](items: Sequence[Read], tokens: int) -> list[Read]:
    return next(in_batches(items, tokens))


def from_text(examples: Iterable[Example]) -> list[Lesson]:
    """Lessons whose answer is the expected token, and no other."""
    return [
        Lesson(e, torch.ones(len(e.expected), 1), torch.tensor(e.expected, dtype=torch.int32)[:, None])
        for e in examples
    ]


def from_teacher(teacher: Model, examples: Iterable[Example]) -> Iterator[Lesson]:
    probe = Probe(teacher.runtime)
    for batch in in_batches(examples, probe.runtime.engine.step_tokens):
        with probe.kernels():
            values, choices = _answer(probe.module, teacher.usage.pooling, batch)
        if not values.isfinite().all():
            raise RegardError(NOT_NUMBERS)
        counts = [_judged_rows(probe.module, example) for example in batch]
        listed = [None] * len(batch) if choices is None else choices.int().split(counts)
        yield from map(Lesson, batch, values.clone().split(counts), listed, strict=True)


def loss(module: nn.Transformer, pooling: Pooling, lessons: Sequence[Lesson]) -> Tensor:
    """Summed over the judged rows: the KL divergence from the answers, or for vectors the relative squared distance."""
    rows, values = (
        _rows(module, pooling, [each.example for each in lessons]),
        torch.cat([each.values for each in lessons]),
    )
    if lessons[0].choices is None:
        return (rows - values).square().sum() / (values.square().sum(-1).mean() + _TINY)
    choices = torch.cat([each.choices for each in lessons if each.choices is not None]).long()
    logits = module.head(rows) if module.head else rows
    return Divergence.apply(logits, choices, values)  # type: ignore[no-any-return]


def _judged_rows(module: nn.Transformer, example: Example) -> int:
    if module.spec.writes:
        return len(example.expected)
    by_token = module.head or (module.classifier and module.classifier.reads == "tokens")
    return len(example.tokens) if by_token else 1


def _rows(module: nn.Transformer, pooling: Pooling, examples: Sequence[Example]) -> Tensor:
    """What the vocabulary head reads, if there is one; or else the model's output."""
    hidden, segments = read(module, examples)
    if module.head and not module.decoder:
        return hidden
    rows = judged(module, pooling.mode, examples, hidden, segments)
    is_pooled = not (module.head or module.classifier or module.projection)
    return functional.normalize(rows) if is_pooled and pooling.normalise else rows


def _answer(module: nn.Transformer, pooling: Pooling, examples: Sequence[Example]) -> tuple[Tensor, Tensor | None]:
    rows, classifier = _rows(module, pooling, examples), module.spec.classifier
    if module.head and module.decoder:
        best = module.head.predict(rows, LIKELIEST)
        return best.logprobs.exp(), best.tokens
    if classifier and classifier.scores == "softmax":
        probabilities, labels = rows.softmax(-1).topk(min(LIKELIEST, rows.shape[1]))
        return probabilities, labels
    return rows, None


class Divergence(torch.autograd.Function):
    """KL divergence over some choices and one more for all the rest. Its gradient takes the place of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, choices: Tensor, wanted: Tensor) -> Tensor:
        given = torch.softmax(logits.data, -1, out=logits.data)
        chosen = given.gather(1, choices)
        rest = given.scatter_(1, choices, 0).sum(-1, keepdim=True) + _TINY
        wanted_rest = (1 - wanted.sum(-1, keepdim=True)).clamp(min=0)
        context.gradient = given.mul_(1 - wanted_rest / rest).scatter_(1, choices, chosen - wanted)
        ours, theirs = torch.cat([chosen + _TINY, rest], 1), torch.cat([wanted, wanted_rest], 1)
        return torch.xlogy(theirs, theirs / ours).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient if gradient == 1 else context.gradient * gradient, None, None
