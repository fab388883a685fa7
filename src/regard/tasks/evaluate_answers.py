"""Scores the tasks whose answers can be set beside the right ones: labels, spans, summaries and transcripts."""

import itertools
import statistics
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from regard.errors import RegardError
from regard.spec import Options
from regard.tasks import metrics
from regard.tasks.classify import Choices, classify
from regard.tasks.evaluate import Evaluation, Tracker, timed, untracked
from regard.tasks.runtime import Runtime
from regard.tasks.summarize import summarize
from regard.tasks.tag import Word, entities, tag
from regard.tasks.transcribe import Transcriber

LABELS_SHOWN = 20


def evaluate_classification(
    runtime: Runtime,
    inputs: Sequence[Any],
    truths: Sequence[str],
    zero_shot: bool = False,
    template: str | None = None,
    track: Tracker = untracked,
) -> Evaluation:
    """With `zero_shot`, or two towers, the data's own labels are those to choose among."""
    runtime.require("classify")
    classifier, notes, names = runtime.spec.classifier, dict[str, str](), sorted(set(truths))
    choices = Choices.of(names if zero_shot or not classifier else None, template, False)
    if classifier and not zero_shot:
        if classifier.scores == "raw" or len(classifier.labels) == 1:
            raise RegardError("This model gives a number, not a choice of labels, so it has no accuracy.")
        meanings = _meanings(names, classifier.labels)
        truths = [meanings[truth] for truth in truths]
        if renamed := [f"{name} = {meaning}" for name, meaning in meanings.items() if name != meaning]:
            notes["labels read as"] = ", ".join(renamed[:LABELS_SHOWN]) + " and so on" * (len(renamed) > LABELS_SHOWN)

    def work(items: Sequence[Any]) -> list[str | RegardError]:
        outcomes = track(classify(runtime, items, choices), len(items))
        return [outcome if isinstance(outcome, RegardError) else outcome[0].name for outcome in outcomes]

    outcomes, seconds = timed(work, inputs)
    guesses, truths, refused = _readable(outcomes, truths)
    scores, each = metrics.label_scores(guesses, truths)
    if len(each) <= LABELS_SHOWN:
        notes["F1 of each label"] = ", ".join(f"{label} {score:.2f}" for label, score in each.items())
    return Evaluation(scores, len(guesses), "inputs", seconds, notes, guesses, refused)


def _meanings(names: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """The model's label for each of the data's: by name, by one of its synonyms, or else by number."""

    def folded(name: str) -> str:
        return name.replace("_", " ").strip().casefold()

    synonyms = {folded(name): label for label in reversed(labels) for name in label.split(",")}
    by_name = synonyms | {folded(label): label for label in labels}
    if all(folded(name) in by_name for name in names):
        return {name: name if name in labels else by_name[folded(name)] for name in names}
    by_number = {spelling: label for at, label in enumerate(labels) for spelling in (str(at), f"{at}.0")}
    if all(name in by_number for name in names):
        return {name: by_number[name] for name in names}
    stranger = max(names, key=lambda name: (folded(name) not in by_name) + (name not in by_number))
    raise RegardError(
        f"The model has no label {stranger!r}. Use its names ({', '.join(labels[:LABELS_SHOWN])}"
        f"{' and more' * (len(labels) > LABELS_SHOWN)}) or their numbers from 0, or choose --zero-shot."
    )


def _readable(
    outcomes: Sequence[str | RegardError], truths: Sequence[str]
) -> tuple[list[str], list[str], tuple[RegardError, ...]]:
    refused = tuple(outcome for outcome in outcomes if isinstance(outcome, RegardError))
    if len(refused) == len(outcomes):
        raise refused[0] if refused else RegardError("There are no examples to score.")
    kept = [(outcome, truth) for outcome, truth in zip(outcomes, truths, strict=True) if isinstance(outcome, str)]
    return [outcome for outcome, _ in kept], [truth for _, truth in kept], refused


def evaluate_tagging(
    runtime: Runtime, sentences: Sequence[Sequence[tuple[str, str]]], track: Tracker = untracked
) -> Evaluation:
    """A span counts only if its label and both its ends are right, as in CoNLL-2003."""
    texts = [" ".join(word for word, _ in sentence) for sentence in sentences]
    found, seconds = timed(lambda items: list(track(tag(runtime, items, spaced=True), len(items))), texts)
    guesses: set[Hashable] = {
        (at, span.label, span.start, span.end) for at, spans in enumerate(found) for span in spans
    }
    truths: set[Hashable] = set()
    for at, sentence in enumerate(sentences):
        starts = itertools.accumulate((len(word) + 1 for word, _ in sentence), initial=0)
        words = (Word(name, 1, start, start + len(word)) for (word, name), start in zip(sentence, starts, strict=False))
        truths |= {(at, label, run[0].start, run[-1].end) for label, run in entities(words)}
    lines = [", ".join(f"{span.text} ({span.label})" for span in spans) for spans in found]
    return Evaluation(metrics.set_scores(guesses, truths), len(texts), "sentences", seconds, lines=lines)


def evaluate_summarization(
    runtime: Runtime,
    texts: Sequence[str],
    references: Sequence[Sequence[str]],
    options: Options,
    track: Tracker = untracked,
) -> Evaluation:
    def work(items: Sequence[str]) -> list[str]:
        return [summary.text for summary in track(summarize(runtime, items, options), len(items))]

    lines, seconds = timed(work, texts)
    each = list(map(metrics.rouge, lines, references, strict=True))
    scores = {name: statistics.fmean(scores[name] for scores in each) for name in each[0]}
    return Evaluation(scores, len(texts), "texts", seconds, lines=lines)


def evaluate_transcription(
    runtime: Runtime, paths: Sequence[Path], truths: Sequence[str], language: str | None, track: Tracker = untracked
) -> Evaluation:
    transcriber = Transcriber(runtime, language, False, {})

    def work(items: Sequence[Path]) -> list[str | RegardError]:
        outcomes = track(transcriber.transcripts(items), len(items))
        return [outcome if isinstance(outcome, RegardError) else outcome.text for outcome in outcomes]

    outcomes, seconds = timed(work, paths)
    lines, truths, refused = _readable(outcomes, truths)
    scores = {"word error rate": metrics.word_error_rate(lines, truths)}
    return Evaluation(scores, len(lines), "recordings", seconds, {}, lines, refused)
