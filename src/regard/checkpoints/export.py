"""Writes a model as a folder that transformers loads, in a family that expresses it exactly."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regard.checkpoints.families import family_of, model_types
from regard.checkpoints.family import PROBLEM_TYPES, Family, Settings
from regard.checkpoints.folder import Config
from regard.checkpoints.load import Checkpoint, empty_module
from regard.checkpoints.side_files import side_files
from regard.checkpoints.sources import Names, Zeros, all_sources, as_array, part_shapes
from regard.checkpoints.writing import is_unused, write_folder
from regard.errors import RegardError
from regard.spec import Attention, FeedForward, Part, Sinusoidal, Spec, Stack, Usage

_MAY_BE_ZEROS = ("bias", "out_bias", "token_types")  # a family may have these where the model has none


class _Fit(NamedTuple):
    """The nearest that a family comes to a model."""

    family: Family
    config: Settings
    spec: Spec
    names: Names
    obstacles: list[str]


def export(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> str:
    """Returns the name of the class that loads the folder. That must be new or empty, and is left so on failure."""
    folder = Path(folder).expanduser()
    check_unused(folder)
    spec, values = _with_hidden_layer(*_with_sines_first(checkpoint.module.spec, checkpoint.tensors()))
    fit = _best_fit(spec, checkpoint.usage)
    tokenizer = checkpoint.tokenizer.read_text("utf-8") if checkpoint.tokenizer else None
    files = side_files(fit.family, fit.config, fit.spec, checkpoint.usage, tokenizer)
    write_folder(folder, "config.json", files, _stored(fit, _narrowed(values)))
    return str(fit.config["architectures"][0])


def check_unused(folder: Path) -> None:
    if not is_unused(folder):
        raise RegardError(f"{folder} is not empty, and export replaces nothing. Choose a new or empty folder.")


def _stacks(spec: Spec) -> dict[str, Stack]:
    stacks = {
        "encoder": spec.encoder,
        "decoder": spec.decoder,
        "partner.encoder": spec.partner and spec.partner.encoder,
    }
    return {name: stack for name, stack in stacks.items() if stack}


def _with_sines_first(spec: Spec, values: dict[str, Tensor]) -> tuple[Spec, dict[str, Tensor]]:
    """No family interleaves sines and cosines. Reordering the channels of every hidden state makes up for that."""
    if not (spec.encoder and spec.decoder) or spec.encoder.positions != spec.decoder.positions:
        return spec, values
    if not isinstance(waves := spec.encoder.positions, Sinusoidal) or not waves.interleaved:
        return spec, values
    order, waves = torch.arange(spec.width).view(-1, 2).T.flatten(), replace(waves, interleaved=False)

    def reordered(name: str, value: Tensor) -> Tensor:
        if re.search(r"(_norm|(mixer|cross)\.out|\.down)\.(weight|bias)$", name):  # these write hidden states
            return value[order]
        return value[:, order] if value.dim() == 2 and value.shape[1] == spec.width else value

    stacks: dict[str, Any] = {name: replace(stack, positions=waves) for name, stack in _stacks(spec).items()}
    return replace(spec, **stacks), {name: reordered(name, value) for name, value in values.items()}


def _with_hidden_layer(spec: Spec, values: dict[str, Tensor]) -> tuple[Spec, dict[str, Tensor]]:
    """The one family that classifies a mean has a GELU layer first. That can be linear: gelu(x) - gelu(-x) = x."""
    classifier = spec.classifier
    if not classifier or (classifier.reads, classifier.transform, spec.last_stack.norm.kind) != ("mean", None, "rms"):
        return spec, values
    if (count := len(classifier.labels)) > spec.width // 2:
        return spec, values
    signs = torch.nn.functional.pad(torch.cat([torch.eye(count), -torch.eye(count)], 1), (0, spec.width - 2 * count))
    layers = {
        f"classifier.transform.{kind}": signs.T @ values[f"classifier.out.{kind}"].float()
        for kind in ("weight", "bias")
    }
    layers |= {"classifier.out.weight": signs, "classifier.out.bias": torch.zeros(count)}
    return replace(spec, classifier=replace(classifier, transform="gelu")), values | layers


def _best_fit(spec: Spec, usage: Usage) -> _Fit:
    refusal = "No family that Regard writes for transformers can express this model"
    for name, stack in _stacks(spec).items():
        for index, layer in enumerate(stack.layers):
            for field, usual in (("mixer", Attention), ("feed_forward", FeedForward)):
                if type(part := getattr(layer, field)) is not usual:
                    raise RegardError(f"{refusal}: {name}.layers[{index}].{field} is {_shown(part)}.")
    origin = (usage.origin or "").replace("-", "_")
    fits = [_fit(name, spec, usage) for name in sorted(model_types(), key=lambda name: name != origin)]
    best = min(filter(None, fits), key=lambda fit: len(fit.obstacles), default=None)
    if best is None:
        raise RegardError(f"{refusal}: none is {spec.kind} and reads {_shown(spec.inputs or 'tokens')}.")
    if best.obstacles:
        raise RegardError(f"{refusal}. The nearest is {best.family.stem}, but " + "; ".join(best.obstacles) + ".")
    return best


def _fit(model_type: str, spec: Spec, usage: Usage) -> _Fit | None:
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
        return _Fit(family, config, usual, names, [str(error)[0].lower() + str(error)[1:].rstrip(".")])
    theirs, obstacles = theirs if spec.head else replace(theirs, head=None), dict[str, str]()
    for path, ours, other in _differences(spec, theirs, ""):  # once for all layers and stacks
        key = re.sub(r"^(en|de)coder|\[\d+\]", "", path)
        obstacles.setdefault(key, f"{path} is {_shown(ours)} where that has {_shown(other)}")
    if config.get("pad_token_id", usage.pad_token) != usage.pad_token:
        obstacles["pad"] = f"its positions skip token {config['pad_token_id']}, which is not this model's pad token"
    return _Fit(family, config, theirs, names, list(obstacles.values()))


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


def _narrowed(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """In 16 bits, if the weights came so and still lose nothing by it."""
    for dtype in {value.dtype for value in values.values()} & {torch.bfloat16, torch.float16}:
        if all(
            value.dtype == dtype or torch.equal(value.to(dtype).float(), value.float()) for value in values.values()
        ):
            return {name: value.to(dtype) for name, value in values.items()}
    return {name: value.float() for name, value in values.items()}


def _stored(fit: _Fit, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the family's names and in its shapes."""
    family, module, tensors = fit.family, empty_module(fit.spec), dict[str, Tensor]()
    dtype, prefix = values["embedding.weight"].dtype, family.prefix if fit.spec.head or fit.spec.classifier else ""
    is_untied = fit.spec.head is not None and not fit.spec.head.tied
    for name, sources in all_sources(module, fit.names).items():
        value = values.pop(name) if name in values else torch.zeros(module.get_parameter(name).shape, dtype=dtype)
        parts = value.split([shape[0] for shape in part_shapes(module, name, len(sources))])
        for source, part in zip(sources, parts, strict=True):
            if isinstance(source, Zeros):
                if part.any() and not source.idle:
                    raise RegardError(f"{fit.config['architectures'][0]} has no place for this model's {name}.")
                continue
            # transformers unties all the copies of an embedding along with the head, and may read either of a bias.
            has_copies = part.dim() == 1 or (is_untied and name == "embedding.weight")
            copies = next((group for group in family.copies if group[0] == source.name and has_copies), (source.name,))
            for copy in copies:
                whole = copy if name.startswith(("head.", "classifier.")) else prefix + copy
                tensors[whole] = torch.from_numpy(np.array(source.write(as_array(part)), order="C")).view(dtype)
    return tensors
