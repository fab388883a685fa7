"""Removes the layers, heads and feed-forward units that a model misses least. The matrices really get smaller."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import nn, spec
from regard.compress.answers import Lesson, first_tokens, in_batches, loss
from regard.compress.parts import Parts
from regard.compress.settings import StackName
from regard.compress.surgeon import Surgeon, columns_of
from regard.compress.survey import Inputs, surveying
from regard.errors import RegardError
from regard.inspect.findings import Head
from regard.kernels.cpu.tiles import PANEL
from regard.ops.training import kernels

SURVEYED_TOKENS = 32_768
TRIAL_TOKENS = 1024  # on which the model is tried without each layer
_BY_HEAD = spec.Relative, spec.Alibi
_WRITERS = {"mixer": "out", "cross": "out", "feed_forward": "down"}


class Sublayer(NamedTuple):
    """Its groups are what can go: units, heads, or the heads that share keys and values."""

    stack: StackName
    layer: int
    role: str  # the field of a `spec.Layer`
    part: spec.Attention | spec.FeedForward

    @property
    def path(self) -> str:
        return f"{self.stack}.blocks.{self.layer}.{self.role}"

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of heads or units."""
        return self.part.heads if isinstance(self.part, spec.Attention) else self.part.hidden

    @property
    def groups(self) -> int:
        return self.part.key_heads if isinstance(self.part, spec.Attention) and self.part.key_heads > 1 else self.count

    @property
    def group_size(self) -> int:
        """In channels."""
        return self.part.head_size * self.count // self.groups if isinstance(self.part, spec.Attention) else 1


def sublayers(model: spec.Spec, stacks: Sequence[StackName], kind: str) -> tuple[list[Sublayer], list[str]]:
    """Those whose "heads" or "units" can be pruned, and the paths of the variants whose cannot."""
    found, skipped = [], []
    for stack in stacks:
        for number, layer in enumerate(getattr(model, stack).layers):
            for role in ("mixer", "cross") if kind == "heads" else ("feed_forward",):
                if part := getattr(layer, role):
                    sublayer = Sublayer(stack, number, role, part)
                    if _is_plain(part, model.width, stack == "decoder"):
                        found.append(sublayer)
                    else:
                        skipped.append(f"{sublayer.path} ({type(getattr(part, 'pattern', None) or part).__name__})")
    return found, skipped


def _is_plain(part: spec.Part, width: int, causal: bool) -> bool:
    """Whether all its weights are of kinds that pruning knows how to cut."""
    if type(part) is not spec.Attention or isinstance(part.pattern, spec.Bottleneck | None):
        return type(part) in (spec.Attention, spec.FeedForward)
    with torch.device("meta"):
        state = nn.build_mixer(part, width, causal).state_dict()
    return all(name.startswith(("qkv.", "out.", "norm.")) for name in state)


def check(model: spec.Spec, stacks: Sequence[StackName], layers: int, shares: dict[str, float]) -> list[str]:
    """Refuses what cannot be done. Returns notes on the parts that will be left whole."""
    most, notes = sum(len(getattr(model, stack).layers) - 1 for stack in stacks), []
    if layers > most:
        raise RegardError(f"{layers} layers cannot be removed, since each stack keeps one. The range is 0 to {most}.")
    for kind in filter(shares.get, shares):
        found, skipped = sublayers(model, stacks, kind)
        notes += [f"These keep their {kind}, since their kind cannot be pruned: {', '.join(skipped)}."] * bool(skipped)
        if not found:
            raise RegardError(" ".join([f"This model has no {kind} that can be removed.", *notes[-1:]]))
        spare = 1 - sum(each.count / each.groups for each in found) / sum(each.count for each in found)
        if shares[kind] > spare:
            raise RegardError(
                f"{shares[kind]} of the {kind} cannot be removed, since each layer keeps some. "
                f"The range is 0 to {int(spare * 1000) / 1000}."
            )
    return notes


def described(model: spec.Spec, stacks: Sequence[StackName], shares: dict[str, float]) -> Iterator[str]:
    for kind in filter(shares.get, shares):
        found = sorted(sublayers(model, stacks, kind)[0], key=lambda each: (each.stack, each.role))
        for (stack, role), group in itertools.groupby(found, lambda each: (each.stack, each.role)):
            yield f"The {kind} left in each {stack} layer's {role}: {', '.join(str(each.count) for each in group)}."


def without_a_layer(
    parts: Parts, stacks: Sequence[StackName], lessons: Sequence[Lesson], threads: int
) -> tuple[Parts, str]:
    """The best of the models that lack one layer, and the path that the layer had."""
    trials, sample = dict(_each_without_a_layer(parts, stacks)), first_tokens(lessons, TRIAL_TOKENS)
    if not trials:
        raise RegardError("No more layers can be removed from this model. Ask for fewer.")
    with torch.no_grad(), kernels(threads=threads):
        path = min(trials, key=lambda path: float(loss(trials[path].module(), parts.usage.pooling, sample)))
    return trials[path], path


def _each_without_a_layer(parts: Parts, stacks: Sequence[StackName]) -> Iterator[tuple[str, Parts]]:
    for name in stacks:
        stack: spec.Stack = getattr(parts.spec, name)
        for gone in range(len(stack.layers)):
            try:
                fewer = _with_layers(parts.spec, name, stack.layers[:gone] + stack.layers[gone + 1 :])
            except RegardError:  # it is the last one, or the last that reads the source
                continue
            tensors = {}
            for key, tensor in parts.tensors.items():
                place = re.match(rf"{name}\.blocks\.(\d+)(\..*)", key)
                if not place or int(place[1]) < gone:
                    tensors[key] = tensor
                elif int(place[1]) > gone:
                    tensors[f"{name}.blocks.{int(place[1]) - 1}{place[2]}"] = tensor
            yield f"{name}.blocks.{gone}", replace(parts, spec=fewer, tensors=tensors)


def narrowed(
    parts: Parts,
    stacks: Sequence[StackName],
    shares: dict[str, float],
    lessons: Sequence[Lesson],
    seed: int,
    threads: int,
) -> Parts:
    """Takes each share of the "heads" and the "units" from whichever layers can best spare them."""
    chosen = {kind: sublayers(parts.spec, stacks, kind)[0] for kind, share in shares.items() if share}
    inputs = {
        _writer(each): Inputs(each.groups * each.group_size, each.group_size)
        for found in chosen.values()
        for each in found
    }
    module, draws = parts.module(), torch.Generator().manual_seed(seed)
    with torch.enable_grad(), kernels("float32", threads), surveying(module, inputs):
        for batch in in_batches(first_tokens(lessons, SURVEYED_TOKENS)):
            loss(module, parts.usage.pooling, [lesson.drawn(draws) for lesson in batch]).backward()
    for kind, found in chosen.items():
        surgeons = {
            each: Surgeon(parts.tensors[f"{path}.weight"], parts.tensors.get(f"{path}.bias"), inputs.pop(path))
            for each, path in zip(found, map(_writer, found), strict=True)
        }
        _operate(surgeons, round(shares[kind] * sum(each.count for each in found)))
        for each, surgeon in surgeons.items():
            if len(surgeon.kept) < each.groups:
                parts = _with_only(parts, each, surgeon.kept, *surgeon.result())
    return parts


def without_heads(parts: Parts, heads: Collection[Head]) -> Parts:
    """Nothing makes up for them, so the model does what it did with them switched off.

    A head that is the last of its layer, or shares its keys with one that stays, keeps its place and writes zeros.
    """
    for kind, layer in dict.fromkeys(head[:2] for head in heads):
        stack: StackName = "encoder" if kind == "encoder" else "decoder"
        role = "cross" if kind == "cross" else "mixer"
        each = Sublayer(stack, layer, role, getattr(getattr(parts.spec, stack).layers[layer], role))
        stays = torch.tensor([Head(kind, layer, at) not in heads for at in range(each.count)])
        name, kept = f"{_writer(each)}.weight", stays.view(each.groups, -1).any(1).nonzero().flatten()
        weight = (parts.tensors[name].unflatten(1, (each.count, -1)) * stays[:, None]).flatten(1)
        if 0 < len(kept) < each.groups and _is_plain(each.part, parts.spec.width, stack == "decoder"):
            parts = _with_only(parts, each, kept, weight[:, columns_of(kept, each.group_size).flatten()], None)
        else:
            parts = replace(parts, tensors=parts.tensors | {name: weight})
    return parts


def _writer(sublayer: Sublayer) -> str:
    return f"{sublayer.path}.{_WRITERS[sublayer.role]}"


def _operate(surgeons: dict[Sublayer, Surgeon], wanted: int) -> None:
    """Takes the cheapest offer again and again. Units go by whole panels, since kernels would pad a part of one."""

    def offer(each: Sublayer) -> tuple[float, Tensor]:
        surgeon, step = surgeons[each], PANEL if each.groups >= 4 * PANEL else 1
        taken = min(len(surgeon.kept) % step or step, len(surgeon.kept) - 1)
        harms, places = surgeon.harms().topk(taken, largest=False)
        return float(harms.mean()) / each.group_size if taken else torch.inf, surgeon.kept[places]

    offers = {each: offer(each) for each in surgeons}
    while wanted > 0 and len(offers[best := min(offers, key=lambda each: offers[each][0])][1]):
        surgeons[best].remove(offers[best][1])
        wanted -= len(offers[best][1]) * best.count // best.groups
        offers[best] = offer(best)


def _with_only(parts: Parts, sublayer: Sublayer, kept: Tensor, weight: Tensor, bias: Tensor | None) -> Parts:
    """`weight`, and `bias` if it has changed, are those of the matrix that reads the kept groups."""
    part, tensors = sublayer.part, dict(parts.tensors)
    stack: spec.Stack = getattr(parts.spec, sublayer.stack)
    if isinstance(part, spec.Attention):
        heads = columns_of(kept, part.heads // sublayer.groups).flatten()
        keys = kept if part.key_heads > 1 else torch.tensor([0])
        pairs = torch.cat([keys, part.key_heads + keys])
        by_head = {"qkv": torch.cat([heads, part.heads + pairs]), "query": heads, "key_value": pairs}
        rows = {name: columns_of(each, part.head_size).flatten() for name, each in by_head.items()}
        has_table = sublayer.role == "mixer" and any(isinstance(kind, _BY_HEAD) for kind in stack.positions.kinds)
        bias_rows = tuple((part.bias_rows or range(part.heads))[head] for head in heads) if has_table else None
        part = replace(part, heads=len(heads), kv_heads=part.kv_heads and len(keys), bias_rows=bias_rows)
    else:
        rows = {"up": torch.cat([kept, part.hidden + kept]) if part.gated else kept}
        part = replace(part, hidden=len(kept))
    for name, wanted in rows.items():
        for key in tensors.keys() & {f"{sublayer.path}.{name}.weight", f"{sublayer.path}.{name}.bias"}:
            tensors[key] = tensors[key][wanted]
    tensors[f"{_writer(sublayer)}.weight"] = weight
    if bias is not None:
        tensors[f"{_writer(sublayer)}.bias"] = bias
    layers = list(stack.layers)
    layers[sublayer.layer] = replace(layers[sublayer.layer], **_field(sublayer.role, part))
    return replace(parts, spec=_with_layers(parts.spec, sublayer.stack, layers), tensors=tensors)


def _with_layers(model: spec.Spec, name: StackName, layers: Sequence[spec.Layer]) -> spec.Spec:
    """A table of biases by head stays whole, so its size has to be said once the first layer no longer shows it."""
    stack: spec.Stack = getattr(model, name)

    def sized(kind: spec.Positions) -> spec.Positions:
        if isinstance(kind, spec.Combined):
            return replace(kind, parts=tuple(map(sized, kind.parts)))
        is_pruned = any(getattr(layer.mixer, "bias_rows", None) for layer in layers)
        if isinstance(kind, _BY_HEAD) and stack.attention and is_pruned:
            return replace(kind, heads=kind.heads or stack.attention.heads)
        return kind

    return replace(model, **_field(name, replace(stack, layers=tuple(layers), positions=sized(stack.positions))))


def _field(name: str, value: object) -> dict[str, Any]:
    return {name: value}
