"""What a family is: a function from config to spec, its inverse, and a table of tensor names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field

from regard.checkpoints.folder import Config
from regard.checkpoints.sources import Names, Zeros, sources_of
from regard.checkpoints.tensors import Tensors
from regard.errors import RegardError
from regard.spec import Activation, Classifier, Spec, Usage

Settings = dict[str, Any]  # a JSON object, to be written


@dataclass(frozen=True)
class Labeller:
    """One of a family's classes that ends in a classifier."""

    ending: str  # of the class's name
    reads: Literal["first", "last", "mean", "tokens"]
    out: str
    dense: str = ""
    transform: Activation | None = None
    bias: bool = True
    settings: Settings = field(default_factory=dict)  # that the config must have, for the class to read so

    def classifier(self, config: Config) -> Classifier:
        config.expect(self.settings)
        count = config.get("num_labels", Annotated[int, Field(ge=1, le=1 << 20)], 2)
        named = config.get("id2label", dict[str, str | int]) or {str(at): f"LABEL_{at}" for at in range(count)}
        if named.keys() != set(map(str, range(len(named)))):
            raise RegardError(f"id2label in config.json must name each label from 0 to {len(named) - 1}.")
        ranker = config.section("sentence_transformers").get("activation_fn", str)
        ranker = (ranker or config.get("sbert_ce_default_activation_function", str, "")).rpartition(".")[2]
        usual = "sigmoid" if len(named) == 1 else "softmax"
        scores = config.choice("problem_type", {**PROBLEM_TYPES, None: usual}, None)
        scores = Config({"activation_fn": ranker}, "the reranker's settings").choice(
            "activation_fn", {"": scores, "Identity": "raw", "Sigmoid": "sigmoid"}
        )
        return Classifier(tuple(str(named[str(at)]) for at in range(len(named))), self.reads, self.transform, scores)

    @property
    def names(self) -> Names:
        unbiased: Names = {} if self.bias else {"classifier.out.bias": Zeros()}
        return {"classifier.transform": self.dense, "classifier.out": self.out, **unbiased}


PROBLEM_TYPES = {"single_label_classification": "softmax", "multi_label_classification": "sigmoid", "regression": "raw"}
TOKEN_LABELLER = Labeller("ForTokenClassification", "tokens", "classifier")


class Reading(NamedTuple):
    """A checkpoint as its family understands it."""

    spec: Spec
    names: Names
    tensors: Tensors  # each under one name, without the family's prefix


@dataclass(frozen=True)
class Family:
    stem: str  # of the names of its classes in transformers
    describe: Callable[[Config], Spec]
    # The nearest config to a spec. Export describes that again, and so finds out whatever it does not express.
    configure: Callable[[Spec], Settings]
    names: Callable[[Config], Names]  # only those of a head or a classifier include the prefix, if they have it
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what a config may omit
    prefix: str = ""  # which stored names have or lack, according to the class that saved them
    head_class: str = "Model"  # the ending of the class with a vocabulary head
    head_class_has_prefix: bool = True
    head_prefix: str = ""  # if given, the model has that head only where some stored name starts so
    labellers: tuple[Labeller, ...] = ()
    copies: tuple[tuple[str, ...], ...] = ()  # names for one tensor, of which a file may hold any
    ignored: tuple[str, ...] = ()  # patterns of the stored tensors that may be left over
    tokenizer_class: str = ""  # unless the checkpoint names its own
    # Adds what only this family's side files say, and puts that back into the JSON files of an export.
    read_usage: Callable[[Usage, Path, Config], Usage] = lambda usage, *_: usage
    write_usage: Callable[[dict[str, Any], Usage, Mapping[str, int]], None] = lambda *_: None

    def model(self, config: Config, labeller: Labeller | None) -> tuple[Spec, Names]:
        spec, names = self.describe(config), self.names(config)
        if spec.decoder:
            config.expect({"is_causal": True})
        if labeller is None:
            return spec, names
        return replace(spec, head=None, classifier=labeller.classifier(config)), names | labeller.names

    def claimed(self, config: Config) -> Labeller | None:
        """The class with a classifier that the config says it was saved by."""
        classes = config.get("architectures", list[str], [])
        return next((kind for kind in self.labellers if any(name.endswith(kind.ending) for name in classes)), None)

    def read(self, config: Config, tensors: Tensors) -> Reading:
        """The model as the stored tensors have it, since they outrank the config."""
        named = {}
        for name, stored in tensors.items():
            named[re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix(self.prefix)))] = stored
        for main, *others in self.copies:
            for other in others:
                _merge(named, main, other)
        spec, names = self.model(config, self._labeller(config, named))
        if spec.head and not any(name.startswith(self.head_prefix) for name in named):
            spec = replace(spec, head=None)
        if spec.head:
            (embedding,), (output,) = sources_of(names, "embedding.weight"), sources_of(names, "head.weight")
            if spec.head.tied:
                _merge(named, embedding.name, output.name)
                spec = replace(spec, head=replace(spec.head, tied=output.name not in named))
            elif output.name not in named and config.get("architectures", list[str]) == [f"{self.stem}Model"]:
                spec = replace(spec, head=None)
        return Reading(spec, names, named)

    def pooler(self, tensors: Tensors, width: int) -> Tensors:
        """Under our names, the first layer of its classifier. Pretraining may have left that, though not the last."""
        return {
            f"classifier.transform.{leaf}": stored
            for kind in self.labellers
            for leaf, shape in (("weight", (width, width)), ("bias", (width,)))
            if (stored := tensors.get(f"{kind.dense}.{leaf}".removeprefix(self.prefix))) and stored.shape == shape
        }

    def _labeller(self, config: Config, tensors: Tensors) -> Labeller | None:
        stored = [kind for kind in self.labellers if f"{kind.out}.weight" in tensors]
        if len(stored) > 1 and self.claimed(config) not in stored:
            raise RegardError(
                "The weights hold a classifier, but config.json does not say of what. Set its `architectures` to "
                + " or ".join(f'["{self.stem}{kind.ending}"]' for kind in stored)
                + "."
            )
        return self.claimed(config) if len(stored) > 1 else next(iter(stored), None)


def _merge(tensors: Tensors, main: str, other: str) -> None:
    """Makes two names one, unless they hold different values."""
    if other in tensors and (main not in tensors or torch.equal(tensors[main].read(), tensors[other].read())):
        tensors.setdefault(main, tensors.pop(other))
