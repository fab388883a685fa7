"""One vector for each text, image or sequence of vectors, pooled as the checkpoint says."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from regard.data.words import check_text
from regard.errors import RegardError
from regard.tasks.runtime import Runtime
from regard.tasks.shapes import accepted
from regard.tasks.windows import Reader, Vectors, Window, averaged


def embed(runtime: Runtime, inputs: Iterable[Any], truncate: bool = False) -> Iterator[Vectors]:
    """Blocks of vectors, in order. A text past the model's limit is covered in windows, weighted by their tokens."""
    return map(accepted, _blocks(runtime, inputs, truncate, None))


def embed_each(
    runtime: Runtime, inputs: Iterable[Any], truncate: bool = False, prefix: str | None = None
) -> Iterator[Vectors | RegardError]:
    """The same a vector at a time, with an error in the place of an image that cannot be read."""
    blocks = _blocks(runtime, inputs, truncate, prefix)
    return itertools.chain.from_iterable([block] if isinstance(block, RegardError) else block for block in blocks)


def vector_size(runtime: Runtime) -> int:
    return min(runtime.spec.vector_size, runtime.usage.pooling.dimensions or runtime.spec.vector_size)


def unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def _blocks(
    runtime: Runtime, inputs: Iterable[Any], truncate: bool, prefix: str | None
) -> Iterator[Vectors | RegardError]:
    runtime.require("embed")
    pooling = runtime.usage.pooling
    prefix = pooling.prefix if prefix is None else check_text(prefix, "The prefix")
    if pooling.lower_case:
        inputs, prefix = (item.lower() if isinstance(item, str) else item for item in inputs), prefix.lower()

    def run(windows: Iterator[Window]) -> Iterator[Vectors]:
        for _, alike in itertools.groupby((window.tokens for window in windows), type):  # each tower has its passes
            yield from runtime.engine.embed(alike, pooling.mode)

    def finished(block: Vectors) -> Vectors:
        return (unit(block) if pooling.normalise else block)[:, : pooling.dimensions]

    blocks = averaged(Reader(runtime, truncate, pooling.max_length, prefix).read(inputs), run)
    return (block if isinstance(block, RegardError) else finished(block) for block in blocks)
