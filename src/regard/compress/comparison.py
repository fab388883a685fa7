"""Size, speed and quality, before and after."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from regard.compress.answers import Lesson, from_teacher
from regard.compress.material import Material
from regard.inspect.examples import Reader
from regard.model import Model
from regard.tasks.evaluate import timed, translation_scores

DECODED_TOKENS = 64

Figures = dict[str, float | str]


@dataclass(frozen=True)
class Comparison:
    before: Figures
    after: Figures
    judged_on: str

    def __str__(self) -> str:
        lines = [f"{'':<34}{'before':>14}{'after':>14}"]
        for name, old in self.before.items():
            new = self.after[name]
            is_ratio = isinstance(old, int | float) and name.endswith(("parameters", "MB", "a second"))
            ratio = f"{float(new) / float(old):>9.2f}x" if is_ratio else ""
            lines.append(f"{name:<34}{_shown(old):>14}{_shown(new):>14}{ratio}")
        return "\n".join([*lines, f"Judged on {self.judged_on}."])


def _shown(value: float | str) -> str:
    return f"{value:{',' if isinstance(value, int) else '.4g' if isinstance(value, float) else ''}}"


def sizes(model: Model, stored_bytes: int) -> Figures:
    parameters = sum(parameter.numel() for parameter in model.runtime.engine.module.parameters())
    return {"precision": model.precision, "parameters": parameters, "MB": stored_bytes / 1e6}


class Judge:
    """Measures models on the same held-out texts. The first that it measures is the original."""

    def __init__(self, references: list[str]) -> None:
        """With no references, translations are compared with the original's."""
        self._references = references
        self._bleu = "BLEU" if references else "BLEU against the original"
        self._tokens, self._answers = 0, list[Lesson]()

    def figures(self, model: Model, held: Material) -> Figures:
        if "score" not in model.runtime.abilities:
            return self._of_reader(model, held)
        examples = held.examples(model)
        self._tokens = self._tokens or sum(len(example.expected) for example in examples)
        pairs = (([*each.tokens[: each.first_scored + 1], *each.expected], each.source) for each in examples)
        scores = zip(model.runtime.engine.score(pairs), examples, strict=True)
        nats = -math.fsum(float(logprobs[each.first_scored :].sum()) for logprobs, each in scores)
        # By the original's tokens, so that a vocabulary of smaller pieces gains nothing.
        perplexity = {"perplexity": math.exp(min(nats / self._tokens, 700))} if self._tokens else {}
        return (self._of_translator(model, held) if model.spec.encoder else _of_decoder(model)) | perplexity

    def _of_translator(self, model: Model, held: Material) -> Figures:
        reader = Reader(model.runtime, held.languages)
        outputs, seconds = timed(lambda texts: list(reader.written(texts)), held.texts)
        texts = [output.text if model.tokenizer else " ".join(map(str, output.tokens)) for output in outputs]
        self._references = self._references if len(self._references) == len(texts) else texts
        scores, _ = translation_scores(texts, self._references, held.languages and held.languages[1])
        return {"texts a second": len(texts) / seconds, self._bleu: scores["BLEU"]}

    def _of_reader(self, model: Model, held: Material) -> Figures:
        answers, seconds = timed(lambda some: list(from_teacher(model, some)), held.examples(model))
        self._answers = self._answers or answers
        # Where each token has an answer, a text that is now spelt in more tokens cannot be compared.
        pairs = [
            pair for pair in zip(answers, self._answers, strict=False) if len(pair[0].values) == len(pair[1].values)
        ]
        name, measure = ("cosine with the original", _cosine)
        if classifier := model.spec.classifier:
            is_choice = classifier.scores == "softmax"
            name, measure = ("same label as the original", _same) if is_choice else ("mean change in a logit", _change)
        likeness = torch.cat([measure(*pair) for pair in pairs] or [torch.empty(0)])
        return {"texts a second": len(held.texts) / seconds, name: float(likeness.mean())}


def _cosine(ours: Lesson, theirs: Lesson) -> torch.Tensor:
    return torch.cosine_similarity(ours.values, theirs.values)


def _change(ours: Lesson, theirs: Lesson) -> torch.Tensor:
    return (ours.values - theirs.values).abs().flatten()


def _same(ours: Lesson, theirs: Lesson) -> torch.Tensor:
    assert ours.choices is not None and theirs.choices is not None
    return (ours.choices[:, 0] == theirs.choices[:, 0]).float()


def _of_decoder(model: Model) -> Figures:
    def write(places: Sequence[int]) -> list[int]:
        return model.generate([0], min_tokens=len(places), max_tokens=len(places), temperature=0.0, beams=1).tokens

    written, seconds = timed(write, range(min(DECODED_TOKENS, model.spec.last_stack.context)))
    return {"new tokens a second": len(written) / seconds}
