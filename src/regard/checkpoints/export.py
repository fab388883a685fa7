"""Writes a model as a folder that transformers loads, in a family that expresses it exactly."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from regard.checkpoints.fitting import Fit, exact_fit
from regard.checkpoints.load import Checkpoint, empty_module
from regard.checkpoints.side_files import side_files
from regard.checkpoints.sources import Zeros, all_sources, as_array, part_shapes
from regard.checkpoints.writing import is_unused, write_folder
from regard.errors import RegardError
from regard.spec import Sinusoidal, Spec


def export(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> str:
    """Returns the name of the class that loads the folder. That must be new or empty, and is left so on failure."""
    folder = Path(folder).expanduser()
    check_unused(folder)
    spec, values = _with_sines_first(checkpoint.module.spec, checkpoint.tensors())
    fit = exact_fit(spec, checkpoint.usage)
    tokenizer = checkpoint.tokenizer.read_text("utf-8") if checkpoint.tokenizer else None
    files = side_files(fit.family, fit.config, fit.spec, checkpoint.usage, tokenizer)
    write_folder(folder, "config.json", files, _stored(fit, _narrowed(values)))
    return str(fit.config["architectures"][0])


def check_unused(folder: Path) -> None:
    if not is_unused(folder):
        raise RegardError(f"{folder} is not empty, and export replaces nothing. Choose a new or empty folder.")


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

    spec = replace(spec, encoder=replace(spec.encoder, positions=waves), decoder=replace(spec.decoder, positions=waves))
    return spec, {name: reordered(name, value) for name, value in values.items()}


def _narrowed(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """In 16 bits, if the weights came so and still lose nothing by it."""
    for dtype in {value.dtype for value in values.values()} & {torch.bfloat16, torch.float16}:
        if all(
            value.dtype == dtype or torch.equal(value.to(dtype).float(), value.float()) for value in values.values()
        ):
            return {name: value.to(dtype) for name, value in values.items()}
    return {name: value.float() for name, value in values.items()}


def _stored(fit: Fit, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the family's names and in its shapes."""
    family, module, tensors = fit.family, empty_module(fit.spec), dict[str, Tensor]()
    is_wrapped = fit.spec.classifier or (fit.spec.head and family.head_class_has_prefix)
    dtype, prefix = values["embedding.weight"].dtype, family.prefix if is_wrapped else ""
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
            array = np.asarray(source.write(as_array(part)), order="C")
            for number, copy in enumerate(copies):
                whole = copy if name.startswith(("head.", "classifier.")) else prefix + copy
                tensors[whole] = torch.from_numpy(array.copy() if number else array).view(dtype)
    return tensors
