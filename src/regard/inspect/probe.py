"""Runs the one forward pass on the model's own kernels, watching it and perhaps changing it on the way."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import nn, ops
from regard.engine.engine import Engine
from regard.engine.passes import hidden_states, inputs_of
from regard.errors import RegardError
from regard.inspect.attended import Attended
from regard.inspect.findings import Head
from regard.inspect.sites import HeadName, Place, Sites, attention_layers, check_index, no_matrix
from regard.ops import Prediction, Segments
from regard.ops.cpu import CpuBackend
from regard.ops.dispatch import Backend, plain, using
from regard.ops.tape import Tape
from regard.tasks.runtime import Runtime


class Example(NamedTuple):
    tokens: list[int]  # what the last stack reads, which for an image is a `Signal`
    source: list[int] | None = None  # what an encoder-decoder's encoder reads
    expected: Sequence[int] = ()  # the tokens that follow rows `first_scored` and on
    first_scored: int = 0
    types: list[int] | None = None  # of the tokens of a pair of texts


@dataclass(frozen=True)
class Activation:
    """What a module or a head gave for some tokens. As a patch, it takes the place of what another text gives there."""

    site: str | Head
    values: Tensor  # [positions, width]
    positions: tuple[int, ...] | None = None  # None is all of them. Negative ones count from the end

    def write_into(self, output: Tensor) -> None:
        rows = rows_at(self.positions, len(output))
        if self.values.shape != (len(rows), *output.shape[1:]):
            raise RegardError(
                f"The patch for {self.site} has the shape {list(self.values.shape)}, and this text needs "
                f"{[len(rows), *output.shape[1:]]}. Use texts of as many tokens, or give `positions`."
            )
        output[rows] = self.values.to(output.dtype)


def rows_at(positions: Sequence[int] | None, count: int) -> list[int]:
    if positions is None:
        return list(range(count))
    return [check_index(at + count if -count <= at < 0 else at, count, "position", "this text") for at in positions]


@dataclass(frozen=True)
class Changes:
    off: Collection[Head] = ()
    patches: Sequence[Activation] = ()
    in_turn: Sequence[Head | None] = ()  # where the examples come so many times over: one more off in each copy


@dataclass
class Trace:
    """What one pass over some examples showed."""

    hidden: Tensor = field(init=False)
    segments: Segments = field(init=False)
    attention: dict[Place, list[Attended]] = field(default_factory=dict)  # for each example
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by module path, in the order that they came
    steps: list[Any] = field(default_factory=list)  # each op's result, if the pass is to be resumed


class _Watcher:
    """A backend that hands each op to the real one, so that watching changes no bit of the output."""

    def __init__(self, inner: Backend, threads: int, changes: Changes, resumable: bool, known: Sequence[Any]) -> None:
        self._inner, self._threads, self._changes = inner, threads, changes
        self._resumable, self._known, self.trace = resumable, iter(known), Trace()
        self.place: Place | None = None

    def run(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = next(self._known, NotImplemented)
        if result is NotImplemented:
            result = self._inner.run(name, arguments, keywords)
        if name == "attention" and self.place:
            result = self._attention(result, *arguments, **keywords)
        if self._resumable:
            self.trace.steps.append(result)
        return result

    def _attention(
        self,
        mixed: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: Segments,
        rule: ops.Rule,
        bias: Tensor | None = None,
        dropout: Any = None,
    ) -> Tensor:
        assert self.place
        if mixed is NotImplemented:
            mixed = plain(ops.attention)(queries, keys, values, segments, rule, bias, dropout)
        off = [head.head for head in self._changes.off if head[:2] == self.place]
        patches = [p for p in self._changes.patches if isinstance(p.site, Head) and p.site[:2] == self.place]
        turns = [(at, head.head) for at, head in enumerate(self._changes.in_turn) if head and head[:2] == self.place]
        if off or patches or turns:
            mixed, self._known = mixed.clone(), iter(())  # from here on, the pass is a different one
            mixed[:, off] = 0
            for copy_at, head in turns:
                mixed.unflatten(0, (len(self._changes.in_turn), -1))[copy_at, :, head] = 0
            for patch in patches:
                assert isinstance(patch.site, Head)
                patch.write_into(mixed[:, patch.site.head])
        self.trace.attention[self.place] = [
            Attended(queries[q : q + rows], keys[k : k + count], mixed[q : q + rows], rule, bias, self._threads)
            for q, rows, k, count in segments.table.tolist()
        ]
        result: Tensor = mixed
        return result

    def enter(self, place: Place | None, *_: object) -> None:
        self.place = place

    def leave(self, path: str, _module: object, _inputs: object, output: object) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        for patch in self._changes.patches:
            if patch.site == path:
                output, self._known = output.clone(), iter(())
                patch.write_into(output)
        self.trace.outputs[path] = output
        return output


def is_signal(runtime: Runtime, item: object) -> bool:
    """Whether the model would read this as an image or as vectors, and not as text."""
    return not runtime.reads_text or (runtime.spec.partner is not None and not isinstance(item, str | Sequence))


def read(module: nn.Transformer, examples: Sequence[Example]) -> tuple[Tensor, Segments]:
    """The last stack's hidden states, and where each example lies among them."""
    sources = [example.source for example in examples if example.source]
    types = [example.types or [0] * len(example.tokens) for example in examples]
    inputs = list(map(torch.from_numpy, inputs_of([example.tokens for example in examples], sources or None, types)))
    return hidden_states(module, *inputs), Segments(inputs[3])


def judged(module: nn.Transformer, pooling: str, examples: Sequence[Example], hidden: Tensor, own: Segments) -> Tensor:
    """What a model is judged by: the states that predict the expected tokens, or else its logits or its vectors."""
    if module.spec.writes:
        firsts = (first + each.first_scored for first, each in zip(own.table[:, 0].tolist(), examples, strict=True))
        rows = [first + at for first, each in zip(firsts, examples, strict=True) for at in range(len(each.expected))]
        return ops.lookup(hidden, torch.tensor(rows, dtype=torch.int64))
    top = module.classifier or module.projection
    outputs: Tensor = top(hidden, own) if top else nn.pooled(hidden, own, pooling)
    return outputs


def listed(given: Any) -> list[Any]:
    """One name or patch needs no list around it."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Head | Activation) else [given]


class Probe:
    def __init__(self, runtime: Runtime, item: object = "") -> None:
        """Of a model with two towers, it watches the one that reads such an `item`."""
        whole = runtime.engine.module
        if not runtime.reads_text and runtime.spec.decoder and "transcribe" not in runtime.abilities:
            raise runtime.inability("inspect")
        self.runtime, self.module = runtime, whole.partner if whole.partner and is_signal(runtime, item) else whole
        self.sites = Sites(self.module)

    def changes(self, off: Iterable[HeadName] = (), patches: Iterable[Activation] = ()) -> Changes:
        """A user's changes, checked against this model."""
        patches = listed(patches)
        if not all(isinstance(patch, Activation) for patch in patches):
            raise RegardError("A patch is what `report.activation(site)` gives, perhaps with its values changed.")
        heads = [self.sites.head(name) for name in listed(off)]
        return Changes(heads, [replace(patch, site=self.sites.site(patch.site)) for patch in patches])

    def without(self, heads: Collection[Head]) -> Runtime:
        """What generates with these heads off. Its module is a twin on the same weights, so no other call notices."""
        if not heads or "generate" not in self.runtime.abilities:
            return self.runtime
        with self.runtime.engine.passes(), self.runtime.engine.weights.lock:
            twin = copy.deepcopy(self.module, {id(parameter): parameter for parameter in self.module.parameters()})
        layers = dict(attention_layers(twin))
        for kind, layer, head in heads:
            silence = functools.partial(_silenced, head, self.sites.heads[kind, layer])
            layers[kind, layer].get_submodule("out").register_forward_pre_hook(silence)
        return replace(self.runtime, engine=Engine(twin, self.runtime.engine.weights, prefix_cache=False))

    @contextlib.contextmanager
    def kernels(self) -> Iterator[Backend]:
        """Sole use of the model, with its ops sent to the kernels and its weights as they are deployed."""
        backend = CpuBackend(Tape(self.runtime.engine.weights))
        with self.runtime.engine.passes(), self.runtime.engine.weights.lock, torch.no_grad(), using(backend):
            yield backend

    def run(
        self,
        examples: Sequence[Example],
        changes: Changes | None = None,
        keep: Collection[str] = (),
        resumable: bool = False,
        resume: Trace | None = None,
    ) -> Trace:
        """One pass. `resume` is a resumable trace of the same examples, which serves up to the first change."""
        changes, threads = changes or Changes(), self.runtime.engine.weights.threads
        paths = {*keep, *(patch.site for patch in changes.patches if isinstance(patch.site, str))}
        with self.kernels() as backend:
            watcher = _Watcher(backend, threads, changes, resumable, resume.steps if resume else ())
            trace = watcher.trace
            with self._hooked(watcher, paths), using(watcher):
                trace.hidden, trace.segments = read(self.module, examples)
        for site in (*changes.off, *(patch.site for patch in changes.patches)):
            if isinstance(site, Head) and (site.kind, site.layer) not in trace.attention:
                raise no_matrix((site.kind, site.layer))
            if isinstance(site, str) and site not in trace.outputs:
                raise RegardError(f"{site} gives no tensor of its own, so it cannot be patched. Name one of its parts.")
        return trace

    @contextlib.contextmanager
    def _hooked(self, watcher: _Watcher, paths: Collection[str]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for place, part in (each for each in attention_layers(self.module) if self.sites.heads[each[0]]):
                hooks.enter_context(part.register_forward_pre_hook(_in_this_thread(watcher.enter, place)))
                hooks.enter_context(part.register_forward_hook(_in_this_thread(watcher.enter, None)))
            for path in paths:
                part = self.module.get_submodule(path)
                hooks.enter_context(part.register_forward_hook(_in_this_thread(watcher.leave, path)))
            yield

    def predict(self, hidden: Tensor, expected: Sequence[int], count: int = 1) -> Prediction:
        assert self.module.head
        with self.kernels():
            return self.module.head.predict(hidden, count, torch.tensor(expected, dtype=torch.int64))

    def predictor(self, hidden: Tensor, expected: Sequence[int], count: int) -> Callable[[], Prediction]:
        """`predict`, for later. It has the weights as they are now, since packed ones never change."""
        head, targets = self.module.head, torch.tensor(expected, dtype=torch.int64)
        assert head
        with self.kernels():
            x, weight, bias = head.transform(hidden), head.weight, None if head.bias is None else head.bias.clone()
            self.runtime.engine.weights.matrix(weight)

        def predict() -> Prediction:
            with self.kernels():
                return ops.predict(x, weight, bias, head.scale, count, targets)

        return predict


def _silenced(head: int, heads: int, _module: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    mixed = arguments[0].unflatten(-1, (heads, -1)).clone()
    mixed[..., head, :] = 0
    return mixed.flatten(-2), *arguments[1:]


def _in_this_thread(hook: Callable[..., Any], first: object) -> Callable[..., Any]:
    """A module that has been lent out may be run by other threads, which hold no turn."""
    owner, bound = threading.get_ident(), functools.partial(hook, first)
    return lambda *arguments: bound(*arguments) if threading.get_ident() == owner else None
