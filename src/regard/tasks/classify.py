"""Labels for whole inputs: a classifier's own, or any that the user names."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports `special` only once it is used

from regard.data.batches import batches
from regard.data.words import check_text
from regard.engine.passes import Passes
from regard.errors import RegardError
from regard.spec.part import checked
from regard.tasks.embed import embed, embed_each, unit
from regard.tasks.runtime import Runtime
from regard.tasks.windows import Reader, Vectors, Window, averaged

TEXT_TEMPLATE, IMAGE_TEMPLATE = "This example is {}.", "This is a photo of {}."

SCORES: dict[str, Callable[[Vectors], Vectors]] = {
    "softmax": lambda logits: scipy.special.softmax(logits, axis=-1),
    "sigmoid": lambda logits: scipy.special.expit(logits),
    "raw": np.asarray,
}


class Label(NamedTuple):
    """One answer of a classifier, or one token for a gap."""

    name: str
    score: float


class Choices(NamedTuple):
    """Labels that the model was not trained on."""

    names: tuple[str, ...]
    template: str | None = None  # makes a sentence of each, where it has {}
    multiple: bool = False  # whether any number of them may hold

    @classmethod
    def of(cls, labels: Iterable[str] | None, template: str | None, multiple: bool) -> Choices | None:
        checked(multiple, bool, "multiple")
        if labels is None:
            if template is not None or multiple:
                raise RegardError("`template` and `multiple` are for labels of your own. Give `labels` too.")
            return None
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise RegardError(f"`labels` must be a list of texts, not {repr(labels)[:60]}.")
        names = tuple(dict.fromkeys(map(check_text, labels)))
        if not names or not all(map(str.strip, names)):
            raise RegardError("`labels` needs at least one label, and none that is blank.")
        if template is not None and "{}" not in check_text(template):
            raise RegardError(f"The template needs {{}} where the label goes, as in {TEXT_TEMPLATE!r}.")
        return cls(names, template, multiple)

    def sentences(self, default: str) -> list[str]:
        return [(self.template or default).replace("{}", name) for name in self.names]


def classify(
    runtime: Runtime, inputs: Iterable[Any], choices: Choices | None = None, truncate: bool = False
) -> Iterator[list[Label] | RegardError]:
    """Each input's labels, best first, or an error for an image that cannot be read.

    A long text is covered in windows, whose logits are averaged.
    """
    runtime.require("classify")
    classifier = runtime.spec.classifier
    if choices:
        return (_by_entailment if classifier else _by_similarity)(runtime, inputs, choices, truncate)
    if classifier is None:
        raise RegardError("A two-tower model has no labels of its own. Give it `labels` to choose among.")
    blocks = averaged(Reader(runtime, truncate).read(inputs, pairs=True), functools.partial(logits, runtime))
    return _each_ranked(blocks, classifier.labels, SCORES[classifier.scores])


def logits(runtime: Runtime, windows: Iterable[Window]) -> Iterator[Vectors]:
    """The classifier's, a batch at a time."""

    def of_batch(passes: Passes, batch: list[Window]) -> Vectors:
        sequences = [window.tokens for window in batch]
        if runtime.spec.kind == "encoder-decoder":  # its decoder reads the text again, a step behind
            start = [runtime.usage.start_token or 0]
            return passes.classify([start + tokens[:-1] for tokens in sequences], sources=sequences)
        return passes.classify(sequences, [window.types or [0] * len(window.tokens) for window in batch])

    return runtime.engine.in_passes(of_batch, windows, lambda window: len(window.tokens))


def _each_ranked(
    blocks: Iterable[Vectors | RegardError], names: Sequence[str], scores: Callable[[Vectors], Vectors]
) -> Iterator[list[Label] | RegardError]:
    """In the order of the logits, since scores near 0 or 1 may be equal."""
    for block in blocks:
        if isinstance(block, RegardError):
            yield block
            continue
        for order, row in zip(np.argsort(-block, kind="stable").tolist(), scores(block).tolist(), strict=True):
            yield [Label(names[at], row[at]) for at in order]


def _by_entailment(
    runtime: Runtime, texts: Iterable[str], choices: Choices, truncate: bool
) -> Iterator[list[Label] | RegardError]:
    """Asks a model of natural language inference whether the text implies each label (Yin et al., 2019)."""
    assert runtime.spec.classifier
    own = [label.lower() for label in runtime.spec.classifier.labels]
    yes, no = (
        next((at for at, label in enumerate(own) if label.startswith(starts)), None)
        for starts in ("entail", ("contradict", "not_entail", "not entail", "non_entail"))
    )
    if yes is None or no is None or not runtime.reads_text:
        raise RegardError(
            f"This model knows only its own labels ({', '.join(runtime.spec.classifier.labels[:10])}"
            f"{' and more' * (len(own) > 10)}). For labels of your own, use one that judges entailment, such as "
            "facebook/bart-large-mnli, or for images a two-tower model such as CLIP."
        )
    reader, hypotheses = Reader(runtime, truncate), list(runtime.tokenise(choices.sentences(TEXT_TEMPLATE), False))
    premises = runtime.tokenise(map(check_text, texts), framed=False)
    pairs = (reader.pair(premise, hypothesis) for premise in premises for hypothesis in hypotheses)
    blocks = averaged(pairs, functools.partial(logits, runtime))
    rows = (row for block in blocks if not isinstance(block, RegardError) for row in block)
    is_each_alone = choices.multiple or len(hypotheses) == 1
    odds = (row[yes] - row[no] if is_each_alone else row[yes] for row in rows)
    grouped = (np.array([group]) for group in batches(odds, len(hypotheses)))
    return _each_ranked(grouped, choices.names, SCORES["sigmoid" if is_each_alone else "softmax"])


def _by_similarity(
    runtime: Runtime, inputs: Iterable[Any], choices: Choices, truncate: bool
) -> Iterator[list[Label] | RegardError]:
    if choices.multiple or len(choices.names) < 2:
        raise RegardError("A two-tower model only ranks labels against each other. Give two or more, not `multiple`.")
    assert runtime.engine.module.log_scale is not None
    scale = math.exp(runtime.engine.module.log_scale.item())
    targets = scale * unit(np.concatenate(list(embed(runtime, choices.sentences(IMAGE_TEMPLATE)))))
    rows = (
        vector if isinstance(vector, RegardError) else np.einsum("lw,w->l", targets, unit(vector))[None]
        for vector in embed_each(runtime, inputs, truncate)
    )
    return _each_ranked(rows, choices.names, SCORES["softmax"])
