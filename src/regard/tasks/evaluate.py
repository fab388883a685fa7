"""Scores a model on a user's own data, and compares two precisions of it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from regard.data.batches import batches
from regard.data.pairs import Pair
from regard.errors import RegardError
from regard.spec import Options
from regard.tasks.embed import embed
from regard.tasks.runtime import Runtime
from regard.tasks.score import score
from regard.tasks.translate import Translator

DEFAULT_WINDOW = 1024
_BLEU_TOKENISERS = {"zh": "zh", "ja": "char", "ko": "char", "th": "char"}  # words are not set apart by spaces


class Tracker(Protocol):
    def __call__[Item](self, items: Iterable[Item], total: int) -> Iterator[Item]: ...


def untracked[Item](items: Iterable[Item], total: int) -> Iterator[Item]:
    return iter(items)


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    count: int
    unit: str
    seconds: float
    notes: dict[str, str] = field(default_factory=dict)
    lines: list[str] | None = None  # the model's outputs, if they are text
    refused: tuple[RegardError, ...] = ()  # the files that could not be read, and are not counted

    @property
    def rate(self) -> float:
        return self.count / self.seconds


class Change(NamedTuple):
    line: int
    baseline: str
    text: str


def changes(evaluation: Evaluation, baseline: Evaluation) -> list[Change]:
    pairs = zip(baseline.lines or (), evaluation.lines or (), strict=True)
    return [Change(number, old, new) for number, (old, new) in enumerate(pairs, 1) if old != new]


def timed[Item](
    work: Callable[[Sequence[Item]], list[Any]], items: Sequence[Item], trial: Sequence[Item] = ()
) -> tuple[list[Any], float]:
    work(trial or items[:1])  # so that compiling and packing are not counted
    start = time.perf_counter()
    return work(items), time.perf_counter() - start


def translation_scores(
    texts: Sequence[str], references: Sequence[str], target: str | None
) -> tuple[dict[str, float], dict[str, str]]:
    """BLEU and chrF through sacreBLEU, and the signature of each."""
    from sacrebleu.metrics import BLEU, CHRF

    tokeniser = _BLEU_TOKENISERS.get((target or "")[:2].lower(), "13a")
    metrics = {"BLEU": BLEU(tokenize=tokeniser, force=True), "chrF": CHRF()}
    scores = {name: metric.corpus_score(texts, [references]).score for name, metric in metrics.items()}
    return scores, {f"{name} signature": str(metric.get_signature()) for name, metric in metrics.items()}


def evaluate_translation(
    runtime: Runtime,
    texts: Sequence[str],
    references: Sequence[str],
    source: str | None,
    target: str | None,
    options: Options,
    track: Tracker = untracked,
) -> Evaluation:
    translator = Translator(runtime, source, target, options)

    def work(items: Sequence[str]) -> list[str]:
        return [output.text for output in track(translator.texts(items), len(items))]

    lines, seconds = timed(work, texts)
    scores, signatures = translation_scores(lines, references, translator.task.target)
    return Evaluation(scores, len(texts), "lines", seconds, signatures, lines)


def evaluate_perplexity(
    runtime: Runtime, text: str, window: int | None = None, track: Tracker = untracked
) -> Evaluation:
    """The text is cut into windows that do not overlap, and each scores all its tokens but the first."""
    runtime.require("score")
    if runtime.spec.encoder:
        raise RegardError("Perplexity needs a decoder-only model. For an encoder-decoder, evaluate translation.")
    window = window or min(DEFAULT_WINDOW, runtime.spec.last_stack.context)
    runtime.spec.last_stack.check_length(window, "The window")
    windows = [tokens for tokens in batches(next(runtime.tokenise([text])), window) if len(tokens) > 1]
    if not windows:
        raise RegardError("Perplexity needs a text, and a window, of two tokens or more.")

    def work(items: Sequence[list[int]]) -> list[float]:
        return list(map(math.fsum, track(score(runtime, items, None), len(items))))

    sums, seconds = timed(work, windows, [windows[0][:2]])
    count = sum(len(tokens) - 1 for tokens in windows)
    return Evaluation(
        {"perplexity": math.exp(-math.fsum(sums) / count)}, count, "tokens", seconds, {"window": str(window)}
    )


def evaluate_similarity(runtime: Runtime, pairs: Sequence[Pair], track: Tracker = untracked) -> Evaluation:
    """Spearman's correlation between the cosines of the pairs' embeddings and their given scores."""
    from scipy.stats import spearmanr

    def work(items: Sequence[str]) -> list[Any]:
        return list(track((vector for block in embed(runtime, items) for vector in block), len(items)))

    rows, seconds = timed(work, [text for pair in pairs for text in pair[:2]])
    vectors = np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)
    cosines = (vectors[::2] * vectors[1::2]).sum(1)
    correlation = float(spearmanr(cosines, [pair.similarity for pair in pairs]).statistic)
    return Evaluation({"Spearman": correlation}, len(rows), "texts", seconds)
