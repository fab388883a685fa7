"""Rounds a model's matrices to int8 or int4, for saving.

Given some text, int4 uses GPTQ (Frantar et al., 2022): columns are rounded one at a time, and those that are left move
to cancel the error in the layer's output.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regard import nn
from regard.compress.answers import first_tokens, in_batches
from regard.compress.parts import Parts
from regard.compress.survey import Inputs, surveying
from regard.data.batches import batches
from regard.engine.sensitivity import Sensitivity
from regard.inspect.probe import Example, read
from regard.kernels.cpu import isa
from regard.kernels.cpu.formats import GROUP
from regard.kernels.cpu.nibbles import HIGHEST, LEVEL_GAP, LOWEST
from regard.ops.rounded import Rounded, Rounding, turn
from regard.ops.training import kernels
from regard.ops.weights import Weights

SURVEYED_TOKENS = 16_384
BATCH_TOKENS = 1024
SURVEY_BYTES = 2 << 30  # of statistics at a time. A model that needs more is read several times over
DAMPING = 0.02


def rounded(
    parts: Parts, rounding: Rounding, examples: Sequence[Example], threads: int
) -> Iterator[tuple[str, Rounded]]:
    """The vocabulary's matrices take 8 bits in any case. Small ones, such as a classifier, are left as they are."""
    module = parts.module()

    def nearest(name: str, rounding: Rounding, rectified: bool, typical: NDArray[np.float32] | None = None) -> Rounded:
        return Weights(rounding, isa.chosen(), threads).rounded(parts.tensors[name], rounding, rectified, typical)

    for name in ("embedding.weight", "head.weight"):
        if name in parts.tensors and len(parts.tensors[name]):
            yield name, nearest(name, "int8", False)
    layers = {path: part for path, part in module.named_modules() if isinstance(part, nn.Linear) and ".blocks." in path}
    unrounded = set(Sensitivity.of(module, Tensor.detach, "int8").unrounded)
    layers = {path: part for path, part in layers.items() if part.weight not in unrounded}
    for paths in batches(layers, SURVEY_BYTES, lambda path: 4 * layers[path].weight.shape[1] ** 2):
        inputs = {}
        if rounding == "int4" and examples:
            inputs = {path: Inputs(layers[path].weight.shape[1], None) for path in paths}
            _survey(module, inputs, examples, threads)
        for path in paths:
            name, rectified = f"{path}.weight", layers[path].rectified
            products = inputs.pop(path).products[:-1, :-1].numpy() if inputs else None
            if products is None or not products.any():  # an expert may have seen none of the text
                yield name, nearest(name, rounding, rectified)
            else:
                first = nearest(name, rounding, rectified, np.sqrt(products.diagonal()))
                yield name, _compensated(first, parts.tensors[name], products)


def _survey(module: nn.Transformer, inputs: dict[str, Inputs], examples: Sequence[Example], threads: int) -> None:
    with torch.no_grad(), kernels("float32", threads), surveying(module, inputs):
        for batch in in_batches(first_tokens(examples, SURVEYED_TOKENS), BATCH_TOKENS):
            read(module, batch)


def _compensated(first: Rounded, weight: Tensor, products: NDArray[np.float32]) -> Rounded:
    """Chooses the levels anew, on the same grid."""
    padding = 0, len(first.centre) - first.inputs
    exact = (np.pad(weight.numpy(), ((0, 0), padding)) - first.centre) / first.balance
    products = np.pad(products, padding) * first.balance * first.balance[:, None]
    if not first.rectified:
        exact, products = turn(exact) / GROUP, turn(turn(products).T)
    order = np.argsort(products.diagonal(), kind="stable")  # the most used columns come last, and are rounded first
    moments = torch.from_numpy(products[order][:, order] / products.diagonal().mean())
    factor = torch.linalg.cholesky(moments + DAMPING * torch.eye(len(moments)), upper=True)
    feedback = (factor / factor.diagonal()[:, None]).numpy()
    lines = (exact / (first.scales[:, None] * LEVEL_GAP)).T[order]
    errors, levels = np.zeros_like(lines), np.empty(lines.shape, np.int8)
    for end in range(len(lines), 0, -GROUP):
        block = slice(end - GROUP, end)
        aims = lines[block] + feedback[block, end:] @ errors[end:]
        for line in reversed(range(end - GROUP, end)):
            aim = aims[line - end] + feedback[line, line + 1 : end] @ errors[line + 1 : end]
            level = np.floor(aim).clip(LOWEST, HIGHEST) + 0.5
            errors[line], levels[order[line]] = lines[line] - level, level * LEVEL_GAP
    return first._replace(levels=np.ascontiguousarray(levels.T))
