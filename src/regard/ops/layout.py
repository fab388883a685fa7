"""Where the sequences lie among packed tokens. Training, prefill and decoding differ only in this."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Lengths = Sequence[int] | NDArray[np.int64]


def segment_table(queries: Lengths, keys: Lengths) -> NDArray[np.int64]:
    """The table of `Segments` for runs of queries, and of keys, that follow one another."""
    if len(queries) == 1:  # a step leaves NumPy's code cold, and each further call costs one stream 0.2%
        return np.array([[0, queries[0], 0, keys[0]]], np.int64)
    table = np.empty((len(queries), 4), np.int64)
    table[:, 1], table[:, 3] = queries, keys
    counts = table[:, 1::2]
    table[:, ::2] = counts.cumsum(0) - counts
    return table


def positions_in(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each query's position in its own sequence."""
    first_query, queries, _, keys = table.T
    positions: NDArray[np.int64] = np.repeat(keys - queries - first_query, queries)
    return positions + np.arange(len(positions))


class Outline(NamedTuple):
    """What a kernel has to be sure of in a table of segments."""

    is_sound: bool  # nothing is negative, and the runs of queries follow one another, none of them empty
    queries: int
    last_key: int  # past which no segment reads
    has_own_keys: bool  # at least as many as its queries, in each segment
    keys_follow: bool  # as the queries do, none of them empty

    @staticmethod
    def of(table: NDArray[np.int64]) -> Outline:
        return _outline(table.tobytes())


@functools.lru_cache(8)  # every layer asks about the same few
def _outline(stored: bytes) -> Outline:
    table = np.frombuffer(stored, np.int64).reshape(-1, 4)
    _, queries, first_key, keys = table.T
    follows = (table == segment_table(queries, keys)).all(0)
    return Outline(
        bool(table.min(initial=0) >= 0 and queries.all() and follows[0]),
        int(queries.sum()),
        int((first_key + keys).max(initial=0)),
        bool((keys >= queries).all()),
        bool(keys.all() and follows[2]),
    )


@dataclass(frozen=True)
class Segments:
    """Which keys each run of queries may see. In self-attention, a segment's queries are its last tokens."""

    table: Tensor  # [segments, 4]: first query, queries, first key, keys
    key_slots: Tensor | None = None  # where in the cache each key lies, if it lies in one

    def last_keys(self) -> Segments:
        """The same queries, which now see only their segment's last key."""
        first_query, queries, first_key, keys = self.table.T
        return Segments(torch.stack((first_query, queries, first_key + keys - 1, keys.clamp(max=1)), 1), self.key_slots)


class States(NamedTuple):
    """For each segment, where in a recurrent mixer's store its state is read and where it is written."""

    before: Tensor
    after: Tensor


@dataclass(frozen=True)
class Layout:
    positions: Tensor  # [tokens]
    own: Segments  # for self-attention
    source: Segments | None = None  # for cross-attention
    cache: Mapping[torch.nn.Module, Tensor] | None = None  # [slots, 2, kv_heads, head_size], or [slots, state]
    slots: Tensor | None = None  # [tokens]: where each token's key and value are to be cached
    states: States | None = None
    penalties: list[Tensor] = field(default_factory=list)  # to which a layer adds any loss of its own: [segments]

    @staticmethod
    def of(
        lengths: Lengths,
        source_lengths: Lengths | None = None,
        device: torch.device | None = None,
        penalties: list[Tensor] | None = None,
    ) -> Layout:
        """The layout of whole sequences, one after another, with no cache."""

        def tensor(array: NDArray[np.int64]) -> Tensor:
            return torch.as_tensor(array, device=device)

        own = segment_table(lengths, lengths)
        source = None if source_lengths is None else Segments(tensor(segment_table(lengths, source_lengths)))
        return Layout(
            tensor(positions_in(own)), Segments(tensor(own)), source, penalties=[] if penalties is None else penalties
        )
