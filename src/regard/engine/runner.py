"""The model's side of a step: plain lists of integers in, candidate tokens out."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from regard import nn, ops
from regard.engine.cache import Cache, Form, GpuCache, StateStore
from regard.engine.passes import packed
from regard.engine.search import GREEDY, Candidates, Needs, Search
from regard.ops import Layout, Segments
from regard.ops.cuda.graphs import Graphs
from regard.ops.cuda.weights import GpuWeights
from regard.ops.decoding import foresee
from regard.ops.layout import States, segment_table
from regard.ops.replay import AnyWeights, Array, Replay
from regard.ops.tape import Input

_NEEDS = tuple(Needs)
_BLANKS = {2: -1}  # on a GPU, a step's rows of padding have no slot
_NO_SEGMENTS, _NO_SAMPLING = segment_table([], []), np.empty((0, len(GREEDY)), np.float32)


@dataclass(slots=True)
class Step:
    """The rows of one forward pass. A segment is a run of one sequence's tokens."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    previous: list[int] = field(default_factory=list)  # by token: the slot of the token before it
    queries: list[int] = field(default_factory=list)  # by segment: its tokens in this step
    lengths: list[int] = field(default_factory=list)  # by segment: its tokens in all
    ends: list[int] = field(default_factory=list)  # by segment: its last slot
    states_before: list[int] = field(default_factory=list)  # by segment, if any mixer is recurrent
    states_after: list[int] = field(default_factory=list)
    source_queries: list[int] = field(default_factory=list)  # by request, so that its beams read the source together
    source_lengths: list[int] = field(default_factory=list)
    source_ends: list[int] = field(default_factory=list)
    readers: list[tuple[Search, int, int]] = field(default_factory=list)  # who wants the next token of which rows

    @property
    def wanted(self) -> int:
        """How many candidates serve every reader."""
        return max([1, *(search.wanted + len(search.rules.struck) for search, _, _ in self.readers)])


class Runner:
    def __init__(self, module: nn.Transformer, weights: AnyWeights, rows: int, record: bool) -> None:
        assert module.decoder and module.head
        self._module, self._decoder, self._head = module, module.decoder, module.head
        self._cross = [layer for layer in module.modules() if isinstance(layer, nn.CrossAttention)]
        self._weights, self._rows, self._record = weights, rows, record
        self.gpu_weights = weights if isinstance(weights, GpuWeights) else None
        self._working = self.gpu_weights.working if self.gpu_weights else contextlib.nullcontext
        self._replays: dict[tuple[Any, ...], Replay | Graphs] = {}
        self._make_caches()

    def reset(self) -> None:
        """Gives up the caches' memory, and starts again with small ones."""
        for each in (self._replays, self.cache.layers, self.source_cache.layers, self.states.layers):
            each.clear()
        self._make_caches()

    def _make_caches(self) -> None:
        mixers, weights = [layer for layer in self._decoder.modules() if isinstance(layer, nn.Mixer)], self._weights
        own = [layer for layer in mixers if isinstance(layer, nn.SelfAttention) and layer.cached_numbers]
        with self._working():
            self.cache, self.source_cache = (
                GpuCache(layers, weights.attention_dtype, weights.gpu)
                if isinstance(weights, GpuWeights)
                else Cache({layer: Form.on_cpu(layer, weights.precision, weights.head_bytes) for layer in layers})
                for layers in (own, self._cross)
            )
            self.states = StateStore([layer for layer in mixers if layer.state_size], self.cache.links.device)

    def _replay(self, function: tuple[Any, ...]) -> Replay | Graphs:
        """The record that is kept for a method and its first arguments."""
        if function not in self._replays:
            if len(self._replays) > 12:
                self._replays.clear()  # each holds its own buffers
            bound = functools.partial(function[0], *function[1:])
            if self.gpu_weights and function[0] in (self._decode, self._decode_ahead):
                record = self._record and not self.states.layers  # a state would move on when a graph is tried
                self._replays[function] = Graphs(bound, self.gpu_weights, _BLANKS, record)
            else:
                self._replays[function] = Replay(bound, self._weights, self._rows, self._record)
        return self._replays[function]

    def _run(self, function: tuple[Any, ...], *inputs: Input) -> list[Array]:
        return self._replay(function)(*inputs)

    def encode(self, sources: Sequence[list[int]], slots: Sequence[list[int]], slot_count: int) -> None:
        """Runs the encoder, and caches each layer's cross-attention keys and values in the given slots."""
        flat = np.concatenate(slots)
        with self._working():
            if self.source_cache.reserve(slot_count, 0):
                self._replays.clear()
            self.source_cache.link(flat[1:], flat[:-1])
        self._run((self._encode,), *packed(sources), flat)

    def _encode(self, tokens: Tensor, positions: Tensor, types: Tensor, table: Tensor, slots: Tensor) -> tuple[()]:
        assert self._module.encoder
        source = self._module.encoder(tokens, Layout(positions, Segments(table)), types=types)
        for layer in self._cross:
            ops.remember(self.source_cache.layers[layer], slots, *layer.read(source))
        return ()

    def prepare(self, step: Step, slot_count: int, ahead: int = 0) -> None:
        """Makes room for a step, and for so many more that each add a token to every segment."""
        grew = self.cache.reserve(slot_count, sum(step.lengths) + ahead * len(step.lengths))
        if self.source_cache.reserve(0, sum(step.source_lengths)) or grew:
            self._replays.clear()
        self.cache.link(step.slots, step.previous)
        self.states.reserve(max(step.states_after, default=0) + 1)

    def decode(self, step: Step, slot_count: int) -> Iterator[Candidates]:
        """The candidates for each of the step's readers. Made one at a time, they give the collector little to do."""
        with self._working():
            self.prepare(step, slot_count)
        groups: tuple[list[int], ...] = [], [], [], []  # the rows to predict from, by what their searches need
        wanted = step.wanted
        for search, first, end in step.readers:
            groups[search.needs].extend(range(first, end))
        needy = [(search, end - first) for search, first, end in step.readers if search.needs is Needs.LOGITS]
        sampling = first_sampling = _NO_SAMPLING
        if needy:
            sampling = np.array([search.sampling() for search, rows in needy for _ in range(rows)], np.float32)
            edited = np.repeat([search.edits for search, _ in needy], [rows for _, rows in needy])
            first_sampling = np.where(edited[:, None], np.array(GREEDY, np.float32), sampling)
        draws = [search.sampling() for search, _, _ in step.readers if search.needs is Needs.DRAW]
        settings = np.array(draws, np.float32) if draws else _NO_SAMPLING, first_sampling
        needs = tuple(need for need in _NEEDS if groups[need])
        whole = any(search.reads_rows for search, _ in needy)
        inputs = step.tokens, step.positions, step.slots, segment_table(step.queries, step.lengths), step.ends
        outputs = self._run((self._decode, wanted, needs, whole), *inputs, *self._context(step), *settings, *groups)
        chosen = [output[: len(sampling)] for output in outputs[-3 - whole :]] if needy else []
        others, done = iter(self._choose(needy, sampling, wanted, *chosen) if needy else ()), [0, 0, 0]
        lists = {
            need: [each.tolist() for each in outputs[2 * at : 2 * at + 2]]
            for at, need in enumerate(needs)
            if need < Needs.LOGITS
        }
        for search, first, end in step.readers:
            if (need := search.needs) in lists:
                rows, (tokens, logprobs) = slice(done[need], done[need] + end - first), lists[need]
                done[need], found = rows.stop, Candidates(tokens[rows], scores := logprobs[rows], scores)
            else:
                found = next(others)
            yield amended(found, search) if search.rules.amends else found

    def _context(self, step: Step) -> tuple[Input, ...]:
        source_table = segment_table(step.source_queries, step.source_lengths) if self._cross else _NO_SEGMENTS
        return step.states_before, step.states_after, source_table, step.source_ends

    def start_ahead(
        self,
        settings: tuple[int, Needs, int],
        step: Step,
        ahead: int,
        fed: Tensor,
        slots: Array,
        sampling: Array | None,
        *guidance: Array | Tensor,
    ) -> Sequence[Tensor]:
        """Queues the step so many after this one on a GPU. It gives what `foresee` does, and then the candidates."""
        graphs = self._replay((self._decode_ahead, *settings))
        assert isinstance(graphs, Graphs)
        positions, table = np.add(step.positions, ahead), segment_table(step.queries, np.add(step.lengths, ahead))
        rest = *self._context(step), _NO_SAMPLING if sampling is None else sampling, np.arange(len(slots))
        return graphs.start(fed, positions, slots, table, slots, *rest, *guidance)

    def _decode_ahead(self, wanted: int, need: Needs, most_rows: int, *inputs: Tensor) -> list[Tensor]:
        *shared, sampling, rows, costs, barred, places = inputs
        found = self._decode(wanted, (need,), False, *shared, sampling, sampling, *[rows] * len(Needs))
        tokens, values, *normalisers = found
        return [*foresee(tokens, values, next(iter(normalisers), None), costs, barred, places, most_rows), *found]

    def _decode(
        self,
        wanted: int,
        needs: tuple[Needs, ...],
        whole: bool,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        table: Tensor,
        ends: Tensor,
        states_before: Tensor,
        states_after: Tensor,
        source_table: Tensor,
        source_ends: Tensor,
        draws: Tensor,
        sampling: Tensor,
        *groups: Tensor,
    ) -> list[Tensor]:
        source = self.source_cache.segments(source_table, source_ends) if self._cross else None
        caches, outputs = self.cache.layers | self.source_cache.layers | self.states.layers, list[Tensor]()
        own, carried = self.cache.segments(table, ends), States(states_before, states_after)
        hidden = self._decoder(tokens, Layout(positions, own, source, caches, slots, carried))
        for need in needs:
            states = ops.lookup(hidden, groups[need])
            if need is Needs.LOGITS:
                logits = self._head(states)
                outputs += *ops.choose(logits, sampling, wanted), *[logits] * whole
            elif need is Needs.DRAW:
                outputs += self._head.sample(states, draws)
            else:
                outputs += self._head.predict(states, wanted, rough=need is Needs.ORDER)[:2]
        return outputs

    def _choose(
        self,
        searches: Sequence[tuple[Search, int]],
        sampling: Array,
        wanted: int,
        tokens: Array,
        values: Array,
        normalisers: Array,
        logits: Array | None = None,
    ) -> list[Candidates]:
        """Candidates for the searches that need whole rows of logits. Those with rules choose a second time."""
        results, ends = [], np.cumsum([rows for _, rows in searches]).tolist()
        spans = [slice(end - rows, end) for (_, rows), end in zip(searches, ends, strict=True)]
        if logits is None:
            listed, scores = tokens.tolist(), (values - normalisers[:, None]).tolist()
            return [Candidates(listed[span], scores[span], scores[span]) for span in spans]
        ruled = logits.copy() if any(search.edits for search, _ in searches) else logits
        for (search, _), span in zip(searches, spans, strict=True):
            if search.edits:
                search.edit(ruled[span], normalisers[span])
        if ruled is not logits:
            tokens, values, _ = self._run((_choose_again, wanted), ruled, sampling)
        logprobs = np.take_along_axis(logits, tokens, 1) - normalisers[:, None]
        columns = tokens.tolist(), (values - normalisers[:, None]).tolist(), logprobs.tolist()
        for span in spans:
            rate = functools.partial(_rate, ruled[span], logits[span], normalisers[span].tolist())
            results.append(Candidates(columns[0][span], columns[1][span], columns[2][span], rate))
        return results


def amended(candidates: Candidates, search: Search) -> Candidates:
    """The candidates without the struck tokens. A forced token takes the place of all others, and counts as certain."""
    rules, drafts = search.rules, search.parents is None  # the rows are one after another, or else beams
    for row, tokens in enumerate(candidates.tokens):
        if (forced := rules.forced(search.written + row * drafts, search.request.max_tokens)) is not None:
            candidates = candidates._replace(rate=None)
            candidates.tokens[row], candidates.scores[row], candidates.logprobs[row] = [forced], [0.0], [0.0]
        elif not rules.struck.isdisjoint(tokens):
            kept = [place for place, token in enumerate(tokens) if token not in rules.struck]
            columns: list[Any] = [[column[row][place] for place in kept] for column in candidates[:3]]
            candidates.tokens[row], candidates.scores[row], candidates.logprobs[row] = columns
    return candidates


def _choose_again(wanted: int, logits: Tensor, sampling: Tensor) -> tuple[Tensor, ...]:
    return ops.choose(logits, sampling, wanted)


def _rate(ruled: Array, logits: Array, normalisers: list[float], row: int, token: int) -> tuple[float, float]:
    return ruled.item(row, token) - normalisers[row], logits.item(row, token) - normalisers[row]
