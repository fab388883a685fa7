"""Sentence embeddings around a peer's bare encoder: tokenise, batch, pad, mean-pool and normalise."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from benchmarks.checkpoints import read_tokenizer
from benchmarks.engines import Job, Outputs, Run
from benchmarks.engines.batching import map_sorted

type Ids = NDArray[np.int64]
type Floats = NDArray[np.float32]


def pad(batch: list[list[int]]) -> tuple[Ids, Ids]:
    """Return token ids padded on the right, and the mask of the real ones."""
    lengths = np.array([len(sequence) for sequence in batch])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(batch)
    return ids, mask.astype(np.int64)


def embedder(job: Job, encode: Callable[[Ids, Ids], Floats]) -> Run:
    """Wrap a function from ids and mask to hidden states."""
    tokenizer = read_tokenizer(job.checkpoint)

    def pool(batch: list[list[int]]) -> Floats:
        ids, mask = pad(batch)
        sums = (mask[:, None, :].astype(np.float32) @ encode(ids, mask))[:, 0]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    def run(texts: list[str], _new_tokens: int) -> Outputs:
        return map_sorted(pool, [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)], job.setting)

    return run
