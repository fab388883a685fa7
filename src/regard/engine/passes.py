"""Whole sequences through the model in one pass, with no cache: for embeddings, labels, scores and logits."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from regard import nn, ops
from regard.engine.search import NOT_NUMBERS
from regard.errors import RegardError
from regard.ops import Layout, Segments
from regard.ops.layout import positions_in, segment_table
from regard.ops.replay import AnyWeights, Array, Replay, run_eagerly

Sequences = Sequence[Sequence[int] | Array]


class Signal(list[int]):
    """The rows of an input that is not text. It stands where token ids do, as a zero for each position it fills."""

    def __init__(self, inputs: nn.Inputs, values: Array) -> None:
        self.rows = inputs.rows(values.astype(np.float32, copy=False))
        super().__init__([0] * (len(self.rows) // inputs.stride))


def packed(sequences: Sequences, types: Sequences | None = None) -> list[Array]:
    """Tokens or the rows of signals, positions, token types and the table of segments."""
    lengths = [len(sequence) for sequence in sequences]
    table, tokens = segment_table(lengths, lengths), _joined(sequences)
    kinds = np.zeros_like(tokens) if types is None else _joined(types)
    rows = [sequence.rows for sequence in sequences if isinstance(sequence, Signal)]
    return [np.concatenate(rows) if rows else tokens, positions_in(table), kinds, table]


def _joined(sequences: Sequences) -> Array:
    if sequences and isinstance(sequences[0], np.ndarray):
        return np.concatenate(sequences, dtype=np.int64)
    return np.fromiter(itertools.chain.from_iterable(sequences), np.int64)


def inputs_of(sequences: Sequences, sources: Sequences | None, types: Sequences | None = None) -> list[Array]:
    """What `hidden_states` takes."""
    inputs = packed(sequences, types)
    if sources is not None:
        inputs += [segment_table(inputs[-1][:, 1], [len(source) for source in sources]), *packed(sources)]
    return inputs


def hidden_states(module: nn.Transformer, *inputs: Tensor, reads: str = "tokens") -> Tensor:
    (tokens, positions, types, table, *sourced), source, source_segments = inputs, None, None
    if sourced and module.encoder:
        cross_table, source_tokens, source_positions, source_types, source_table = sourced
        source = module.encoder(source_tokens, Layout(source_positions, Segments(source_table)), types=source_types)
        source_segments = Segments(cross_table)
    hidden: Tensor = module.last_stack(
        tokens, Layout(positions, Segments(table), source_segments), source, types, reads
    )
    return hidden


def _check_numbers(values: Array) -> None:
    if not np.isfinite(values).all():
        raise RegardError(NOT_NUMBERS)


class Passes:
    def __init__(self, module: nn.Transformer, weights: AnyWeights, rows: int, record: bool) -> None:
        self._module, self._weights, self._is_hooked = module, weights, not record
        self._replay = functools.partial(Replay, weights=weights, rows=rows, record=record)
        self._replays: dict[tuple[Any, ...], Replay] = {}

    def _run(self, method: Callable[..., list[Tensor]], settings: tuple[Any, ...], *inputs: Array) -> list[Array]:
        """Calls a method through the record that is kept for its first arguments."""
        if (key := (method.__name__, *settings)) not in self._replays:
            self._replays[key] = self._replay(functools.partial(method, *settings))
        outputs = self._replays[key](*inputs)
        _check_numbers(outputs[-1])
        return [output.copy() for output in outputs]

    def embed(self, sequences: Sequences, mode: str) -> Array:
        """A vector for each sequence. Signals go to the second tower, if there is one."""
        tower = self._module.partner if self._module.partner and isinstance(sequences[0], Signal) else self._module
        return self._run(self._pool, (tower, mode), *packed(sequences))[0]

    def _pool(
        self, tower: nn.Transformer, mode: str, tokens: Tensor, positions: Tensor, types: Tensor, table: Tensor
    ) -> list[Tensor]:
        segments = Segments(table)
        hidden = (tower.encoder or tower.last_stack)(tokens, Layout(positions, segments), types=types)
        return [tower.projection(hidden, segments) if tower.projection else nn.pooled(hidden, segments, mode)]

    def classify(self, sequences: Sequences, types: Sequences | None = None, sources: Sequences | None = None) -> Array:
        """The classifier's logits: a row for each sequence, or for each token."""
        return self._run(self._classify, (), *inputs_of(sequences, sources, types))[0]

    def _classify(self, *inputs: Tensor) -> list[Tensor]:
        classifier = self._module.classifier
        assert classifier
        reads = "tokens" if self._is_hooked else self._module.rows_read  # a hook expects a row for each token
        hidden = hidden_states(self._module, *inputs, reads=reads)
        return [classifier(hidden, Segments(inputs[3]) if reads == "tokens" else None)]

    def predict(self, sequences: Sequences, token: int, count: int) -> list[Array]:
        """Wherever the token stands: the likeliest `count` tokens for that place, and their log-probabilities."""
        inputs, rounded = packed(sequences), 1 << (count - 1).bit_length()  # so that few records are kept
        outputs = self._run(self._predict, (rounded,), np.flatnonzero(inputs[0] == token), *inputs)
        return [output[:, :count] for output in outputs]

    def _predict(self, count: int, rows: Tensor, *inputs: Tensor) -> list[Tensor]:
        assert self._module.head
        return list(self._module.head.predict(ops.lookup(hidden_states(self._module, *inputs), rows), count)[:2])

    def score(self, sequences: Sequences, sources: Sequences | None) -> list[Array]:
        """The log-probability of each sequence's tokens after its first."""
        inputs = [sequence[:-1] for sequence in sequences]
        targets = np.concatenate([sequence[1:] for sequence in sequences])
        (scores,) = self._run(self._score, (), targets, *inputs_of(inputs, sources))
        return np.split(scores, np.cumsum([len(sequence) for sequence in inputs[:-1]], dtype=np.int64))

    def _score(self, targets: Tensor, *inputs: Tensor) -> list[Tensor]:
        assert self._module.head
        return [self._module.head.predict(hidden_states(self._module, *inputs), 1, targets).target_logprobs]

    def logits(self, sequence: Sequence[int], source: Sequence[int] | None) -> Array:
        head, inputs = self._module.head, inputs_of([sequence], None if source is None else [source])
        assert head
        return run_eagerly(lambda *tensors: [head(hidden_states(self._module, *tensors))], self._weights, inputs)[0]
