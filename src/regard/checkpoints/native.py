"""Regard's own format: regard.json with the spec and usage, model.safetensors under our names, and tokenizer.json.

A rounded matrix is stored as its levels, with three vectors beside it, and regard.json lists it under "rounded".
"""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from regard.checkpoints.folder import Config
from regard.checkpoints.tensors import Stored, Tensors, open_tensors
from regard.checkpoints.writing import is_unused, write_folder
from regard.errors import RegardError
from regard.kernels.cpu.formats import GROUP
from regard.ops.rounded import Rounded, Rounding, levels_of, nibbles_of
from regard.spec import Part, Spec, Usage
from regard.spec.part import Count

FORMAT_VERSION = 1
MANIFEST = "regard.json"

_VECTORS = "scales", "centre", "balance"


class RoundedMatrix(Part):
    rounding: Rounding
    inputs: Count
    rectified: bool


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read(folder: Path) -> tuple[Spec, Usage]:
    manifest = Config.read(folder / MANIFEST)
    version = manifest.get("format_version", int)
    if version != FORMAT_VERSION:
        raise RegardError(
            f"{folder} is in format {version}, and this Regard reads format {FORMAT_VERSION}. Upgrade it."
        )
    return Spec.from_json(manifest.values.get("spec")), Usage.from_json(manifest.values.get("usage"))


def open_weights(folder: Path) -> tuple[Tensors, dict[str, Callable[[], Rounded]], Rounding | None]:
    """The tensors, all of which read as floats; readers for those that are rounded; and the coarsest rounding."""
    tensors, readers, roundings = open_tensors(folder), dict[str, Callable[[], Rounded]](), set[Rounding]()
    for name, entry in Config.read(folder / MANIFEST).section("rounded").values.items():
        matrix, names = RoundedMatrix.from_json(entry), [name, *(f"{name}.{vector}" for vector in _VECTORS)]
        stored = [tensors.pop(each) for each in names if each in tensors]
        rows, padded = stored[0].shape[:1] if stored else (), matrix.inputs + -matrix.inputs % GROUP
        shapes = [(*rows, padded // 2 if matrix.rounding == "int4" else padded), rows, (padded,), (padded,)]
        if [each.shape for each in stored] != shapes:
            raise RegardError(f"The rounded matrix {name} in {folder} is incomplete. Restore it or compress again.")
        readers[name] = read = functools.partial(_read_rounded, matrix, stored)
        tensors[name] = Stored(name, (*rows, matrix.inputs), functools.partial(lambda read: read().values(), read))
        roundings.add(matrix.rounding)
    return tensors, readers, min(roundings, default=None)


def _read_rounded(matrix: RoundedMatrix, stored: list[Stored]) -> Rounded:
    levels, *vectors = (each.read() for each in stored)
    is_int4 = matrix.rounding == "int4"
    if levels.dtype != (torch.uint8 if is_int4 else torch.int8) or any(x.dtype != torch.float32 for x in vectors):
        raise RegardError(f"{stored[0].name} is not stored as {matrix.rounding}. Restore it or compress again.")
    values = levels_of(levels.numpy()) if is_int4 else levels.numpy()
    return Rounded(matrix.rounding, matrix.inputs, matrix.rectified, values, *(x.numpy() for x in vectors))


def _stored(name: str, weight: Tensor | Rounded) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    levels = nibbles_of(weight.levels) if weight.rounding == "int4" else weight.levels
    vectors = {f"{name}.{vector}": torch.tensor(getattr(weight, vector)) for vector in _VECTORS}
    return {name: torch.from_numpy(levels).contiguous(), **vectors}


def write(
    folder: Path, spec: Spec, usage: Usage, weights: Mapping[str, Tensor | Rounded], tokenizer: str | None
) -> None:
    """Other files in the folder are kept."""
    folder = folder.expanduser().resolve()
    if not (is_unused(folder) or holds_model(folder)):
        raise RegardError(f"{folder} holds something other than a Regard model. Choose a new or empty folder.")
    manifest = {"format_version": FORMAT_VERSION, "spec": spec.to_json(), "usage": usage.to_json()}
    if rounded := {name: each for name, each in weights.items() if isinstance(each, Rounded)}:
        manifest["rounded"] = {name: RoundedMatrix(*each[:3]).to_json() for name, each in rounded.items()}
    tensors = {key: tensor for name, weight in weights.items() for key, tensor in _stored(name, weight).items()}
    files = {MANIFEST: json.dumps(manifest, indent=1)} | ({} if tokenizer is None else {"tokenizer.json": tokenizer})
    write_folder(folder, MANIFEST, {name: text.encode() for name, text in files.items()}, tensors)
    if tokenizer is None:
        (folder / "tokenizer.json").unlink(missing_ok=True)
