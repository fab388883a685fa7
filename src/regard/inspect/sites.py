"""The places in a model that can be watched or changed, and the checks on a user's names for them."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch

from regard import nn
from regard.errors import RegardError
from regard.inspect.findings import Head, Kind
from regard.nn.attention import Attention

Place = tuple[Kind, int]  # a layer's attention
HeadName = str | Sequence[str | int]  # "4.11", "cross.4.7", (4, 11) or ("cross", 4, 7)


def attention_layers(module: nn.Transformer) -> Iterator[tuple[Place, torch.nn.Module]]:
    stacks: dict[Kind, nn.Stack | None] = {"encoder": module.encoder, "self": module.decoder}
    for kind, stack in stacks.items():
        for layer, block in enumerate(stack.blocks if stack else ()):
            assert isinstance(block, nn.Block)
            yield (kind, layer), block.mixer
            if block.cross:
                yield ("cross", layer), block.cross


def check_index(index: object, count: int, what: str, where: str) -> int:
    if isinstance(index, bool) or not isinstance(index, int | np.integer) or not 0 <= index < count:
        raise RegardError(f"There is no {what} {index!r} in {where}. The range is 0 to {count - 1}.")
    return int(index)


class Sites:
    """A model's attention layers and module paths."""

    def __init__(self, module: nn.Transformer) -> None:
        self.heads = {place: _heads_of(part) for place, part in attention_layers(module)}
        self.kinds = list(dict.fromkeys(kind for kind, _ in self.heads))
        self.paths = [path for path, _ in module.named_modules() if path.startswith(("encoder", "decoder"))]
        self.blocks = [path for path, part in module.named_modules() if isinstance(part, nn.Block)]

    def kind(self, kind: str) -> Kind:
        if kind == "self" and self.kinds == ["encoder"]:
            return "encoder"
        if kind not in self.kinds:
            raise RegardError(f"This model has no {kind!r} attention. It has: {', '.join(self.kinds)}.")
        return kind

    def layers(self, kind: Kind) -> list[int]:
        return [layer for other, layer in self.heads if other == kind]

    def place(self, kind: str, layer: object) -> Place:
        known = self.kind(kind)
        layers = self.layers(known)
        place = known, check_index(layer, layers[-1] + 1, "layer", f"this model's {kind} attention")
        if place not in self.heads:
            raise RegardError(f"Layer {layer} has no {kind} attention. These have: {', '.join(map(str, layers))}.")
        return place

    def head(self, name: HeadName) -> Head:
        parts: Any = name
        if isinstance(name, str):
            parts = [int(part) if part.isdecimal() else part for part in name.split(".")]
        if not isinstance(parts, Sequence) or len(parts) not in (2, 3):
            raise RegardError(f"{name!r} names no head. Write layer.head, as in '4.11', or 'cross.4.7' with its kind.")
        place = self.place(cast(str, parts[0]) if len(parts) == 3 else "self", parts[-2])
        if not self.heads[place]:
            raise no_matrix(place)
        return Head(*place, check_index(parts[-1], self.heads[place], "head", f"layer {place[1]}"))

    def site(self, name: HeadName) -> str | Head:
        """A module path or a head."""
        is_path = isinstance(name, str) and not re.fullmatch(r"(\w+\.)?\d+\.\d+", name)
        return self.path(str(name)) if is_path else self.head(name)

    def path(self, name: str) -> str:
        if not isinstance(name, str) or name not in self.paths:
            raise RegardError(f"There is no module {name!r}. {_hint(str(name), self.paths)}{self._block_ranges()}.")
        return name

    def _block_ranges(self) -> str:
        last = {path.rpartition(".")[0]: path for path in self.blocks}
        return "The blocks are " + " and ".join(f"{stack}.0 to {path}" for stack, path in last.items())


def _heads_of(mixer: torch.nn.Module) -> int:
    return mixer.heads if isinstance(mixer, Attention) and mixer.has_matrix else 0


def _hint(name: str, names: Collection[str]) -> str:
    return "".join(f"Did you mean {near!r}? " for near in difflib.get_close_matches(str(name), names, 1))


def no_matrix(place: Place) -> RegardError:
    return RegardError(
        f"Layer {place[1]}'s {place[0]} mixer has no attention matrix: it is a variant that mixes tokens another way."
    )
