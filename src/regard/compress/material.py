"""The text that a model is compressed on, and the part of it that is held out to judge the result."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from regard.errors import RegardError
from regard.inspect.examples import Reader, is_pair, paired
from regard.inspect.probe import Example
from regard.model import Model
from regard.tasks.generate import Prompt
from regard.tasks.languages import Languages

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 200
OWN_TOKENS = 128  # in each text that a decoder writes for itself
_OPENINGS = (
    "The council met on Tuesday to discuss the new bridge.",
    "She opened the letter and read it twice.",
    "Water boils at a lower temperature in the mountains.",
    "How do I sort a list of names by their length?",
    "In 1914, the company moved its main office to the coast.",
    "This was the worst film that I have seen all year.",
    "Prices rose by 3.5% in March, the bank said.",
    "The second season begins with a long journey north.",
)


@dataclass(frozen=True)
class Material:
    texts: list[Prompt]
    targets: list[Prompt] | None
    languages: Languages | None

    @classmethod
    def of(cls, texts: Iterable[Prompt], targets: Iterable[Prompt] | None, languages: Languages | None) -> Self:
        pairs = list(paired(texts, targets))
        wanted = None if targets is None else [target for _, target in pairs if target is not None]
        return cls([text for text, _ in pairs], wanted, languages)

    @classmethod
    def improvised(cls, model: Model, languages: Languages | None, seed: int, samples: int) -> Self:
        """A few sentences, for want of the user's. A decoder writes so many `samples` from the start of each."""
        draws, context = random.Random(seed), model.spec.last_stack.context
        texts: list[Prompt] = list(_OPENINGS)
        if not model.tokenizer:
            texts = [draws.choices(range(model.spec.vocabulary), k=min(8, context)) for _ in _OPENINGS]
        if model.spec.kind == "decoder-only" and model.spec.head:
            starts, length = (
                [tokens[:2] for tokens in model.runtime.tokenise(texts)],
                max(1, min(OWN_TOKENS, context - 2)),
            )
            outputs = model.generate(
                starts, n=samples, temperature=1.0, top_k=0, top_p=1.0, seed=seed, min_tokens=length, max_tokens=length
            )
            pairs = zip(starts, outputs, strict=True)
            texts = [start + each.tokens for start, output in pairs for each in (output, *output.alternatives)]
        return cls(texts, None, languages)

    def split(self, seed: int) -> tuple[Self, Self]:
        """What to learn from, in a random order, and what to hold out."""
        if len(self.texts) < 2:
            raise RegardError("Give at least two texts, since some are held out. A file has a text on each line.")
        order = random.Random(seed).sample(range(len(self.texts)), len(self.texts))
        held = min(MOST_HELD_OUT, max(1, int(HELD_OUT_SHARE * len(order))))
        return self._only(order[held:]), self._only(order[:held])

    def _only(self, places: list[int]) -> Self:
        targets = self.targets and [self.targets[place] for place in places]
        return replace(self, texts=[self.texts[place] for place in places], targets=targets)

    def answered(self, teacher: Model, beams: int | None) -> Self:
        """With what the teacher writes for each text as its target."""
        reader = Reader(teacher.runtime, self.languages, {"beams": beams})
        return replace(self, targets=[output.tokens for output in reader.written(self.texts)])

    def respelt(self, old: Model, new_ids: Mapping[int, int]) -> Self:
        """For another vocabulary. Token ids are renumbered where they can be, and else go back to being text."""

        def convert(item: Prompt) -> Prompt:
            if isinstance(item, str) or is_pair(old.runtime, item):
                return item
            is_kept = all(map(new_ids.__contains__, item))
            return [new_ids[token] for token in item] if is_kept else old.runtime.tokenizer.decode(item)

        return replace(
            self, texts=list(map(convert, self.texts)), targets=self.targets and list(map(convert, self.targets))
        )

    def examples(self, model: Model) -> list[Example]:
        """Without those in which a model that writes would have nothing to predict."""
        writes = "score" in model.runtime.abilities
        examples = Reader(model.runtime, self.languages).corpus(self.texts, self.targets)
        return [example for example in examples if example.expected or not writes]
