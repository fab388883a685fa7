"""Strict loading: every parameter is filled, and every stored tensor is used or known to be idle."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from regard import nn
from regard.checkpoints import native
from regard.checkpoints.families import family_of
from regard.checkpoints.family import Family
from regard.checkpoints.folder import ADAPTER_SETTINGS, SENTENCE_SETTINGS, Config, holds_weights, locate
from regard.checkpoints.sources import Grid, Shape, Source, all_sources, as_array, part_shapes
from regard.checkpoints.tensors import Stored, Tensors, open_tensors
from regard.checkpoints.usage import read_usage, tokenizer_settings
from regard.checkpoints.vocabularies import TokenizerFile, find_tokenizer
from regard.errors import RegardError
from regard.ops.rounded import Rounded, Rounding
from regard.spec import Spec, Usage


@dataclass
class Checkpoint:
    """A module whose large matrices may still be on disk: inference packs them from there, and holds them once."""

    module: nn.Transformer
    usage: Usage = field(default_factory=Usage)
    tokenizer: TokenizerFile | None = None
    on_disk: dict[Tensor, Callable[[], Tensor]] = field(default_factory=dict)
    rounded: dict[Tensor, Callable[[], Rounded | None]] = field(default_factory=dict)  # None once it has changed
    rounding: Rounding | None = None  # the precision that a rounded model runs in by default
    # Stored values for parameters that a new classifier would have, by their names: the pooler of a bare BERT.
    spare: Tensors = field(default_factory=dict)

    def read(self, parameter: Tensor) -> Tensor:
        """A parameter's values, in the format that they are stored in."""
        return self.on_disk[parameter]() if parameter in self.on_disk else parameter.detach()

    def tensors(self) -> dict[str, Tensor]:
        """All values, by name, to be written."""
        tensors = {name: self.read(each).cpu().contiguous() for name, each in self.module.named_parameters()}
        expected = {name: each.shape for name, each in empty_module(self.module.spec).named_parameters()}
        if expected != {name: tensor.shape for name, tensor in tensors.items()}:
            raise RegardError("The module's parameters no longer match its spec, so the folder could not be loaded.")
        return tensors

    def materialise(self, parameters: Iterable[Tensor]) -> None:
        for parameter in list(parameters):
            if parameter in self.on_disk:
                torch.utils.swap_tensors(parameter, Parameter(self.read(parameter).float().contiguous().clone()))
                del self.on_disk[parameter]
                if parameter in self.rounded:
                    self.rounded[parameter] = functools.partial(_if_unchanged, self.rounded[parameter], parameter)


def _if_unchanged(read: Callable[[], Rounded | None], parameter: Tensor) -> Rounded | None:
    rounded = read()
    return rounded if rounded and torch.equal(rounded.values(), parameter) else None


def read_outline(name: str | os.PathLike[str]) -> Checkpoint | Spec:
    """The checkpoint if its weights are at hand, and else only the spec that its settings give. None are downloaded."""
    folder = locate(name, weights=False)
    if holds_weights(folder):
        return read_checkpoint(folder)
    if native.holds_model(folder):
        return native.read(folder)[0]
    family, config = _config(folder)
    return family.model(config, family.claimed(config))[0]


def read_checkpoint(name: str | os.PathLike[str]) -> Checkpoint:
    folder, rounded, rounding, spare = locate(name), dict[str, Callable[[], Rounded]](), None, Tensors()
    if native.holds_model(folder):
        spec, usage = native.read(folder)
        module, settings = empty_module(spec), Config({}, "")
        wanted: dict[str, tuple[Source, ...]] = {name: (Source(name),) for name, _ in module.named_parameters()}
        tensors, rounded, rounding = native.open_weights(folder)
        readers, tokenizer = _match(module, wanted, tensors), find_tokenizer(folder, settings, "")
    else:
        family, config = _config(folder)
        spec, names, tensors = family.read(config, open_tensors(folder))
        module, settings = empty_module(spec), tokenizer_settings(folder)
        wanted = {
            name: tuple(replace(source, name=source.name.removeprefix(family.prefix)) for source in sources)
            for name, sources in all_sources(module, names).items()
        }
        readers, spare = _match(module, wanted, tensors, family.ignored), family.pooler(tensors, spec.width)
        usage = family.read_usage(read_usage(folder, config, spec), folder, config)
        tokenizer = find_tokenizer(folder, settings, config.get("tokenizer_class", str, family.tokenizer_class))
    checkpoint = Checkpoint(module, usage, tokenizer, readers, rounding=rounding, spare=spare)
    checkpoint.rounded = {module.get_parameter(name): read for name, read in rounded.items()}
    large = {part.weight for part in module.modules() if isinstance(part, nn.Linear | nn.Embedding | nn.Head)}
    checkpoint.materialise(parameter for parameter in module.parameters() if parameter not in large)
    return checkpoint


def empty_module(spec: Spec) -> nn.Transformer:
    with torch.device("meta"):
        return nn.Transformer(spec).eval()


def _config(folder: Path) -> tuple[Family, Config]:
    if (folder / ADAPTER_SETTINGS).exists():
        raise RegardError(
            f"{folder} holds a PEFT adapter, which Regard would leave out. Merge it into its base with "
            f"`merge_and_unload`, and save that. If these weights have it already, remove {ADAPTER_SETTINGS}."
        )
    if not (folder / "config.json").exists():
        raise RegardError(f"{folder} is not a model: it has no config.json or {native.MANIFEST}.")
    config = Config.read(folder / "config.json")
    if config.values.get("quantization_config"):
        raise RegardError("This checkpoint is quantised for another library. Load the original with precision int8.")
    if activation := Config.read(folder / SENTENCE_SETTINGS).get("activation_fn", str):  # a reranker's
        config = config.fixed({"sentence_transformers": {"activation_fn": activation}})
    family = family_of(config.get("model_type", str, ""))
    return family, config.with_defaults(family.defaults)


def _match(
    module: nn.Transformer, wanted: Mapping[str, Sequence[Source]], tensors: Tensors, ignored: Sequence[str] = ()
) -> dict[Tensor, Callable[[], Tensor]]:
    """For each parameter, a function that reads it."""
    sources = [source for parts in wanted.values() for source in parts]
    if missing := [source.name for source in sources if source.name not in tensors and not source.optional]:
        raise RegardError(f"The weights lack {_some(missing)}. They are incomplete, or belong to another config.")
    spare = sorted(tensors.keys() - {source.name for source in sources})
    if unused := [name for name in spare if not any(re.fullmatch(pattern, name) for pattern in ignored)]:
        raise RegardError(
            f"The weights hold {_some(unused)}, for which this model has no place. They belong to another config, "
            "or to a kind of head that is not supported."
        )
    readers: dict[Tensor, Callable[[], Tensor]] = {}
    for name, sources_of_one in wanted.items():
        shapes = part_shapes(module, name, len(sources_of_one))
        parts = [(source, tensors.get(source.name), ours) for source, ours in zip(sources_of_one, shapes, strict=True)]
        for source, stored, ours in parts:
            if stored and not source.fits(stored.shape, ours):
                raise RegardError(
                    f"{stored.name} is stored as {stored.shape}, but the config calls for {source.shape(ours)}. "
                    "The two do not belong together."
                )
        readers[module.get_parameter(name)] = functools.partial(_assemble, parts)
    return readers


def _assemble(parts: Sequence[tuple[Source, Stored | None, Shape]]) -> Tensor:
    """Copies with NumPy: this may first run in a forked child, where PyTorch's thread pool would hang."""
    values = [stored.read() if stored else torch.zeros(source.shape(ours)) for source, stored, ours in parts]
    for (source, _, _), part in zip(parts, values, strict=True):
        if not part.is_floating_point() or part.element_size() == 1:
            raise RegardError(f"{source.name} is stored as {part.dtype}. Use the model's unquantised weights.")
    if len({part.dtype for part in values}) > 1 or isinstance(parts[0][0], Grid):
        values = [part.float() for part in values]
    arrays = [source.read(as_array(part), ours) for (source, _, ours), part in zip(parts, values, strict=True)]
    whole = np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))
    return torch.from_numpy(whole).view(values[0].dtype)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
