"""Finds the family that expresses a spec exactly, or the parts that stand in the way."""

import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from regard.checkpoints.families import family_of, model_types
from regard.checkpoints.family import PROBLEM_TYPES, Family, Settings
from regard.checkpoints.folder import Config
from regard.checkpoints.sources import Names
from regard.errors import RegardError
from regard.spec import Attention, Classifier, FeedForward, Part, Spec, Stack, Usage

_MAY_BE_ZEROS = ("bias", "out_bias", "token_types")  # a family may have these where the model has none


class Fit(NamedTuple):
    """The nearest that a family comes to a model."""

    family: Family
    config: Settings
    spec: Spec
    names: Names
    obstacles: list[str]


def exact_fit(spec: Spec, usage: Usage) -> Fit:
    refusal = "No family that Regard writes for transformers can express this model"
    if part := _unusual_part(spec):
        raise RegardError(f"{refusal}: {part}.")
    fits = (_fit(name, spec, usage) for name in _origin_first(usage))
    best = min(filter(None, fits), key=lambda fit: len(fit.obstacles), default=None)
    if best is None:
        raise RegardError(f"{refusal}: none is {spec.kind} and reads {_shown(spec.inputs or 'tokens')}.")
    if best.obstacles:
        raise RegardError(f"{refusal}. The nearest is {best.family.stem}, but " + "; ".join(best.obstacles) + ".")
    return best


def with_family_classifier(spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec | None:
    """The model with the classifier of whole inputs that its family has, if it can then be exported."""
    for name in () if _unusual_part(spec) else _origin_first(usage):
        for kind in (kind for kind in family_of(name).labellers if kind.reads != "tokens"):
            ours = replace(spec, head=None, projection=None, classifier=Classifier(labels, kind.reads, kind.transform))
            if (fit := _fit(name, ours, usage)) and not fit.obstacles:
                return ours
    return None


def _origin_first(usage: Usage) -> list[str]:
    origin = (usage.origin or "").replace("-", "_")
    return sorted(model_types(), key=lambda name: name != origin)


def _unusual_part(spec: Spec) -> str | None:
    """The first mixer or feed-forward of a kind that no family has."""
    stacks = {
        "encoder": spec.encoder,
        "decoder": spec.decoder,
        "partner.encoder": spec.partner and spec.partner.encoder,
    }
    for name, stack in stacks.items():
        for index, layer in enumerate(stack.layers if stack else ()):
            for field, usual in (("mixer", Attention), ("feed_forward", FeedForward)):
                if type(part := getattr(layer, field)) is not usual:
                    return f"{name}.layers[{index}].{field} is {_shown(part)}"
    return None


def _fit(model_type: str, spec: Spec, usage: Usage) -> Fit | None:
    family = family_of(model_type)
    usual, names = family.model(Config({}, "config.json", family.defaults), None)
    if (usual.kind, type(usual.inputs)) != (spec.kind, type(spec.inputs)):
        return None
    config, labeller = {"model_type": model_type, **family.configure(spec)}, None
    ending = family.head_class if spec.head else "Model"
    if (classifier := spec.classifier) and family.labellers:
        labeller = next((kind for kind in family.labellers if kind.reads == classifier.reads), family.labellers[0])
        ending, config["id2label"] = labeller.ending, {str(at): name for at, name in enumerate(classifier.labels)}
        config |= {"label2id": {name: at for at, name in enumerate(classifier.labels)}, **labeller.settings}
        if classifier.scores != ("sigmoid" if len(classifier.labels) == 1 else "softmax"):
            config["problem_type"] = next(name for name, kind in PROBLEM_TYPES.items() if kind == classifier.scores)
    config["architectures"] = [family.stem + ending]
    try:
        theirs, names = family.model(Config(config, "its config", family.defaults), labeller)
    except RegardError as error:
        return Fit(family, config, usual, names, [str(error)[0].lower() + str(error)[1:].rstrip(".")])
    theirs, obstacles = theirs if spec.head else replace(theirs, head=None), dict[str, str]()
    for path, ours, other in _differences(spec, theirs, ""):  # once for all layers and stacks
        key = re.sub(r"^(en|de)coder|\[\d+\]", "", path)
        obstacles.setdefault(key, f"{path} is {_shown(ours)} where that has {_shown(other)}")
    if config.get("pad_token_id", usage.pad_token) != usage.pad_token:
        obstacles["pad"] = f"its positions skip token {config['pad_token_id']}, which is not this model's pad token"
    return Fit(family, config, theirs, names, list(obstacles.values()))


def _differences(ours: Any, theirs: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Wherever two specs would compute different things."""
    if isinstance(ours, Part) and type(ours) is type(theirs):
        ours, theirs = _explicit(ours), _explicit(theirs)
        for name in (field.name for field in dataclasses.fields(ours)):
            if name != "max_length" and (getattr(ours, name) or name not in _MAY_BE_ZEROS):
                yield from _differences(getattr(ours, name), getattr(theirs, name), f"{path}.{name}".lstrip("."))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(one, other, f"{path}[{index}]")
    elif not (math.isclose(ours, theirs) if isinstance(ours, float) and isinstance(theirs, float) else ours == theirs):
        yield path, ours, theirs


def _explicit(part: Part) -> Part:
    if not isinstance(part, Attention):
        return part
    score = "scaled_dot" if part.score == "dot" else part.score
    return replace(part, kv_heads=part.key_heads, scale=part.score_scale, out_bias=part.has_out_bias, score=score)


def _shown(value: Any) -> str:
    if isinstance(value, Part):
        return "present" if isinstance(value, Stack) else type(value).__name__
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)[:60]
