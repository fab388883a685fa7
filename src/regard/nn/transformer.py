"""Blocks, stacks and the whole model. Every family, and every use of one, runs this forward pass."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from regard import ops, spec
from regard.errors import RegardError
from regard.nn.attention import CrossAttention
from regard.nn.experts import Experts
from regard.nn.inputs import build_inputs
from regard.nn.layers import Embedding, FeedForward, Linear, Norm, random_parameter
from regard.nn.mixer import Mixer, build_mixer
from regard.nn.positions import Placement, build_positions
from regard.ops import Layout, Segments

Sequences = Sequence[Sequence[int] | NDArray[np.number] | Tensor]  # of token ids, or of what a stack's `inputs` say


def build_feed_forward(kind: spec.FeedForward | spec.Experts, width: int) -> nn.Module:
    return Experts(width, kind) if isinstance(kind, spec.Experts) else FeedForward(width, kind)


class Block(nn.Module):
    """A mixer, perhaps cross-attention, and a feed-forward, each with a residual connection and a norm."""

    def __init__(self, width: int, layer: spec.Layer, stack: spec.Stack, causal: bool) -> None:
        super().__init__()
        self.norm_first, self.parallel, self.residual = stack.norm_placement == "before", layer.parallel, stack.residual
        self.mixer_norm, self.mixer = Norm(width, stack.norm), build_mixer(layer.mixer, width, causal)
        self.cross_norm = Norm(width, stack.norm) if layer.cross else None
        self.cross = CrossAttention(width, layer.cross) if layer.cross else None
        self.feed_forward_norm = Norm(width, stack.norm) if layer.feed_forward else None
        self.feed_forward = build_feed_forward(layer.feed_forward, width) if layer.feed_forward else None

    def forward(
        self, x: Tensor, layout: Layout, placement: Placement, source: Tensor | None = None, reads: str = "tokens"
    ) -> Tensor:
        """If only the "first" or "last" row of each sequence is read, the feed-forward is spared the others."""
        y = self._sublayer(self.mixer, self.mixer_norm, x, x, layout, placement)
        if self.cross and self.cross_norm:
            y = self._sublayer(self.cross, self.cross_norm, y, y, layout, source)
        if reads != "tokens":
            x, y = (pooled(rows, layout.own, reads) for rows in (x, y))
        if self.feed_forward and self.feed_forward_norm:
            context = [layout] if isinstance(self.feed_forward, Experts) else []
            y = self._sublayer(self.feed_forward, self.feed_forward_norm, x if self.parallel else y, y, *context)
        return y

    def _sublayer(self, layer: nn.Module, norm: nn.Module, x: Tensor, stream: Tensor, *context: object) -> Tensor:
        """stream + layer(norm(x)), or norm(stream + layer(x)). The layer does the adding, inside its last product."""
        y: Tensor = layer(norm(x) if self.norm_first else x, *context, residual=stream if self.residual else None)
        return y if self.norm_first else norm(y)


class Stack(nn.Module):
    """An encoder, or if `causal` a decoder: from token ids, or the rows of its `inputs`, to hidden states."""

    def __init__(self, embedding: Embedding, width: int, stack: spec.Stack, causal: bool) -> None:
        super().__init__()
        self.embedding, self.embedding_scale, self.dropout = embedding, stack.embedding_scale, 0.0
        self.inputs = build_inputs(stack.inputs, width) if stack.inputs else None
        self.positions = build_positions(stack.positions, width, stack.attention, causal)
        self.types = Embedding(stack.token_types, width) if stack.token_types else None
        self.embedding_norm = Norm(width, stack.norm) if stack.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(width, layer, stack, causal) for layer in stack.layers)
        self.final_norm = Norm(width, stack.norm) if stack.norm_placement == "before" else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        layout: Layout,
        source: Tensor | None = None,
        types: Tensor | None = None,
        reads: str = "tokens",
    ) -> Tensor:
        """A row for each token; or, where `reads` is "first" or "last", only that one of each sequence."""
        placement = self.positions(layout.positions)
        if self.inputs:
            x: Tensor = self.inputs(tokens, layout.positions, residual=placement.added)
        else:
            x = self.embedding(tokens, self.embedding_scale, residual=placement.added)
        if self.types:
            x = self.types(torch.zeros_like(layout.positions) if types is None else types, residual=x)
        x = self.embedding_norm(x)
        if dropout := ops.Dropout.draw(self.training * self.dropout):
            x = ops.activate(x, dropout=dropout)
        for number, block in enumerate(self.blocks, 1):
            x = block(x, layout, placement, source, reads if number == len(self.blocks) else "tokens")
        hidden: Tensor = self.final_norm(x)
        return hidden


class Head(nn.Module):
    """From hidden states to a logit for each token of the vocabulary."""

    def __init__(self, embedding: Embedding, model: spec.Spec, head: spec.Head) -> None:
        super().__init__()
        width, self.scale = model.width, head.scale
        self.transform = nn.Sequential()
        if head.transform:
            self.transform.extend([Linear(width, width, True, head.transform), Norm(width, model.last_stack.norm)])
        self.weight = embedding.weight if head.tied else random_parameter(model.vocabulary, width, width**-0.5)
        self.bias = nn.Parameter(torch.zeros(model.vocabulary)) if head.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(self.transform(x), self.weight, self.bias, scale=self.scale)

    def predict(self, x: Tensor, count: int, targets: Tensor | None = None, rough: bool = False) -> ops.Prediction:
        """The likeliest tokens and the targets' log-probabilities, without holding the logits."""
        return ops.predict(self.transform(x), self.weight, self.bias, self.scale, count, targets, rough)

    def sample(self, x: Tensor, sampling: Tensor) -> tuple[Tensor, Tensor]:
        return ops.sample(self.transform(x), self.weight, self.bias, self.scale, sampling)

    def loss(self, x: Tensor, targets: Tensor, smoothing: float = 0.0, share: float = 1.0) -> Tensor:
        """`share` times the cross-entropy summed over the rows, without holding the logits."""
        return ops.cross_entropy(self.transform(x), self.weight, self.bias, self.scale, targets, smoothing, share)


def pooled(x: Tensor, segments: Segments, mode: str) -> Tensor:
    """One row for each sequence: its "mean", "max", "first" or "last"."""
    return ops.pool(x, segments, mode == "max") if mode in ("mean", "max") else ops.pick(x, segments, mode == "last")


class Classifier(nn.Module):
    """From hidden states to a logit for each label: one row for each sequence, or for each token."""

    def __init__(self, width: int, classifier: spec.Classifier) -> None:
        super().__init__()
        self.reads = classifier.reads
        self.transform = Linear(width, width, True, classifier.transform) if classifier.transform else nn.Identity()
        self.out = Linear(width, len(classifier.labels), True)

    def forward(self, x: Tensor, segments: Segments | None) -> Tensor:
        """Without segments, the rows are those to be read already."""
        logits: Tensor = self.out(self._read(x, segments))
        return logits

    def loss(self, x: Tensor, segments: Segments | None, targets: Tensor, smoothing: float, share: float) -> Tensor:
        """As `Head.loss`."""
        return ops.cross_entropy(
            self._read(x, segments), self.out.weight, self.out.bias, 1.0, targets, smoothing, share
        )

    def _read(self, x: Tensor, segments: Segments | None) -> Tensor:
        rows: Tensor = self.transform(
            x if segments is None or self.reads == "tokens" else pooled(x, segments, self.reads)
        )
        return rows


class Projection(nn.Module):
    """From hidden states to one vector for each sequence."""

    def __init__(self, width: int, projection: spec.Projection) -> None:
        super().__init__()
        self.reads, self.out = projection.reads, Linear(width, projection.size, False)

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        vectors: Tensor = self.out(pooled(x, segments, self.reads))
        return vectors


class Transformer(nn.Module):
    def __init__(self, model: spec.Spec) -> None:
        super().__init__()
        self.spec = model
        self.embedding = Embedding(model.vocabulary, model.width)
        self.encoder = Stack(self.embedding, model.width, model.encoder, causal=False) if model.encoder else None
        self.decoder = Stack(self.embedding, model.width, model.decoder, causal=True) if model.decoder else None
        self.head = Head(self.embedding, model, model.head) if model.head else None
        self.classifier = Classifier(model.width, model.classifier) if model.classifier else None
        self.projection = Projection(model.width, model.projection) if model.projection else None
        self.partner = Transformer(model.partner) if model.partner else None
        self.log_scale = nn.Parameter(torch.full((1,), math.log(1 / 0.07))) if model.partner else None  # of cosines

    @property
    def last_stack(self) -> Stack:
        stack = self.decoder or self.encoder
        assert stack is not None  # the spec has seen to that
        return stack

    @property
    def rows_read(self) -> str:
        """As `Stack.forward`'s `reads`: all that a classifier needs. Experts are balanced over every token."""
        reads = self.classifier.reads if self.classifier else "tokens"
        has_experts = isinstance(self.last_stack.blocks[-1].feed_forward, Experts)
        return reads if reads in ("first", "last") and not has_experts else "tokens"

    def forward(self, sequences: Sequences, sources: Sequences | None = None, types: Sequences | None = None) -> Tensor:
        """The logits of all the tokens, packed; what a classifier or a projection gives; or else hidden states."""
        hidden, layout = self.states(sequences, sources, types)
        top = self.classifier or self.projection
        return self.head(hidden) if self.head else top(hidden, layout.own) if top else hidden

    def states(
        self,
        sequences: Sequences,
        sources: Sequences | None = None,
        types: Sequences | None = None,
        reads: str = "tokens",
    ) -> tuple[Tensor, Layout]:
        """The last stack's hidden states, packed, and where each sequence lies among them."""
        if (sources is not None) != (self.spec.kind == "encoder-decoder"):
            raise RegardError("An encoder-decoder needs `sources`, and other models take none.")
        source, source_lengths, penalties = None, None, list[Tensor]()
        if self.encoder and self.spec.encoder and sources is not None:
            source_tokens, source_lengths = self._pack(sources, self.encoder, self.spec.encoder)
            source = self.encoder(source_tokens, Layout.of(source_lengths, None, source_tokens.device, penalties))
        tokens, lengths = self._pack(sequences, self.last_stack, self.spec.last_stack)
        layout = Layout.of(lengths, source_lengths, tokens.device, penalties)
        return self.last_stack(tokens, layout, source, None if types is None else self._ids(types), reads), layout

    def loss(
        self, hidden: Tensor, segments: Segments, targets: Tensor, scored: Tensor | None, smoothing: float, share: float
    ) -> Tensor:
        """Of the states of the `rows_read`. If not all tokens have targets, `scored` says which do."""
        if self.classifier:
            return self.classifier.loss(
                hidden, segments if self.rows_read == "tokens" else None, targets, smoothing, share
            )
        assert self.head
        return self.head.loss(hidden if scored is None else ops.lookup(hidden, scored), targets, smoothing, share)

    def similarities(self, texts: Sequences, images: Sequences) -> Tensor:
        """`[texts, images]`: the scaled cosines of two towers' vectors, which are a contrastive loss's logits."""
        if self.partner is None or self.log_scale is None:
            raise RegardError("Only a model with two towers has similarities. Give its spec a `partner`.")
        ours, theirs = (nn.functional.normalize(vectors) for vectors in (self(texts), self.partner(images)))
        return ours @ theirs.T * self.log_scale.exp()

    def set_dropout(
        self, embedding: float = 0.0, residual: float = 0.0, attention: float = 0.0, hidden: float = 0.0
    ) -> None:
        """Sets the rates that hold in training mode. `hidden` is inside the feed-forward."""
        for part in self.modules():
            if isinstance(part, Stack):
                part.dropout = embedding
            elif isinstance(part, Mixer):
                part.dropout, part.out.dropout = attention, residual
            elif isinstance(part, FeedForward):
                part.up.dropout, part.down.dropout = hidden, residual
            elif isinstance(part, Classifier) and isinstance(part.transform, Linear):
                part.transform.dropout = residual

    def _pack(self, sequences: Sequences, stack: Stack, limits: spec.Stack) -> tuple[Tensor, list[int]]:
        if stack.inputs:
            weight = self.embedding.weight
            rows = [stack.inputs.rows(torch.as_tensor(x, dtype=weight.dtype, device=weight.device)) for x in sequences]
            tokens, lengths = torch.cat(rows), [len(part) // stack.inputs.stride for part in rows]
        else:
            tokens, lengths = self._ids(sequences), [len(sequence) for sequence in sequences]
        limits.check_length(max(lengths), "A sequence")
        return tokens, lengths

    def _ids(self, sequences: Sequences) -> Tensor:
        ids = np.concatenate([ids.cpu() if isinstance(ids, Tensor) else ids for ids in sequences])
        return torch.as_tensor(ids, dtype=torch.int64, device=self.embedding.weight.device)


def is_hooked(module: nn.Module) -> bool:
    """Whether any hook is watching. It may do anything at all, so no step can be replayed without it."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    is_global = any(getattr(nn.modules.module, f"_global{kind}") for kind in kinds)
    return is_global or any(getattr(part, kind) for part in module.modules() for kind in kinds)


def is_plain(module: nn.Module) -> bool:
    """Whether it has no variant, experts or layer of the user's, which may do tensor work outside the ops."""
    packages = {type(part).__module__.rpartition(".")[0] for part in module.modules()}
    has_experts = any(isinstance(part, Experts) for part in module.modules())
    return packages <= {__package__, "torch.nn.modules"} and not has_experts
