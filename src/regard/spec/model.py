"""The description of a whole Transformer."""

from typing import Annotated, Literal

from pydantic import Field

from regard.errors import RegardError
from regard.spec.inputs import Inputs, Patches
from regard.spec.part import MAX_SIZE, Count, Index, Number, Part, Positive, Size
from regard.spec.positions import Alibi, Positions, Relative, Rotary, Sinusoidal

Activation = Literal["relu", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "tanh"]
Role = Literal["encoder", "decoder", "cross"]

MAX_LAYERS, MAX_VOCABULARY = 4096, 1 << 24
DEFAULT_CONTEXT = 32_768  # for a stack whose positions set no limit of their own


class Norm(Part):
    kind: Literal["layer", "rms"] = "layer"
    eps: Positive = 1e-5


class Mixer(Part):
    """What moves information between a sequence's tokens, and the base of every kind."""

    @property
    def longest(self) -> int | None:
        """The most tokens that it takes, if there is a limit."""
        return None

    def check_role(self, role: Role) -> None:
        """Refuses a place where it cannot work."""


class Pattern(Part):
    """How attention departs from weighing every pair, and the base of every kind."""

    @property
    def longest(self) -> int | None:
        return None

    @property
    def takes_bias(self) -> bool:
        """Whether it has scores of pairs, to which a bias for their distance can be added."""
        return True

    def check_role(self, role: Role) -> None:
        if role == "cross":
            raise RegardError(f"{type(self).__name__} is a pattern for self-attention, and not for cross-attention.")


class Attention(Mixer):
    heads: Size
    head_size: Size
    kv_heads: Size | None = None  # fewer than `heads` for grouped attention
    scale: Positive | None = None  # of the scores, in place of the one that `score` implies
    bias: bool = True
    out_bias: bool | None = None  # of the last projection, if it differs from `bias`
    norm: Norm | None = None  # of each head's queries and keys, before they are rotated
    score: Literal["scaled_dot", "dot", "cosine", "euclidean"] = "scaled_dot"
    pattern: Pattern | None = None
    bias_rows: tuple[Index, ...] | None = None  # which of the stack's relative biases its heads have, once pruned

    @property
    def score_scale(self) -> float:
        """What multiplies the dot product, the cosine or the negative squared distance."""
        root: float = self.head_size**0.5
        return (
            self.scale
            or {"scaled_dot": self.head_size**-0.5, "dot": 1, "cosine": root, "euclidean": 0.5 / root}[self.score]
        )

    @property
    def longest(self) -> int | None:
        return self.pattern.longest if self.pattern else None

    @property
    def has_out_bias(self) -> bool:
        return self.bias if self.out_bias is None else self.out_bias

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    def check(self) -> None:
        if self.heads * self.head_size > MAX_SIZE:
            raise RegardError(
                f"{self.heads:,} heads of {self.head_size:,} are over the limit of {MAX_SIZE:,} channels."
            )
        if self.heads % self.key_heads:
            raise RegardError(f"{self.heads} heads cannot share {self.key_heads} key-value heads evenly.")
        if self.norm and self.norm.kind != "rms":
            raise RegardError("The norm of queries and keys can only be of the kind 'rms'.")
        if self.bias_rows is not None and len(self.bias_rows) != self.heads:
            raise RegardError(f"bias_rows needs one row for each of the {self.heads} heads.")

    def check_role(self, role: Role) -> None:
        if self.pattern:
            self.pattern.check_role(role)


class FeedForward(Part):
    hidden: Size
    activation: Activation = "relu"
    gated: bool = False
    bias: bool = True


class Experts(Part):
    """`count` feed-forwards, of which each token goes through `top` (Shazeer et al., 2017)."""

    expert: FeedForward
    count: Annotated[Count, Field(le=4096)]
    top: Count = 2
    balance: Annotated[Number, Field(ge=0)] = 0.01  # the weight of the loss that evens their use

    def check(self) -> None:
        if self.top > self.count:
            raise RegardError(f"A token cannot go through {self.top} of {self.count} experts.")


class Layer(Part):
    mixer: Mixer
    feed_forward: FeedForward | Experts | None
    cross: Attention | None = None  # attention to the encoder's output
    parallel: bool = False  # the feed-forward reads the layer's input, beside the mixer

    def check(self) -> None:
        if self.cross and (self.parallel or self.cross.norm):
            raise RegardError("Cross-attention goes with neither a parallel layer nor a norm of its queries and keys.")
        if self.cross:
            self.cross.check_role("cross")


class Stack(Part):
    layers: Annotated[tuple[Layer, ...], Field(max_length=MAX_LAYERS)]
    positions: Positions
    norm: Norm = Norm()
    norm_placement: Literal["before", "after"] = "before"  # "before" also ends the stack with a norm
    embedding_scale: Positive = 1.0
    embedding_norm: bool = False
    token_types: Annotated[Index, Field(le=MAX_SIZE)] = 0
    max_length: Count | None = None
    inputs: Inputs | None = None  # what an encoder reads, if not token ids
    residual: bool = True  # without, each sublayer's output replaces its input

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that are attention."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def attention(self) -> Attention | None:
        """The first, whose heads the positions are made for."""
        return next(iter(self.attentions), None)

    @property
    def context(self) -> int:
        """The most tokens that one sequence may have."""
        limits = [kind.longest for kind in self.positions.kinds] + [layer.mixer.longest for layer in self.layers]
        return min(filter(None, (self.max_length, *limits)), default=DEFAULT_CONTEXT)

    def check_length(self, tokens: int, what: str) -> None:
        if tokens > self.context:
            raise RegardError(
                f"{what} has {tokens:,} tokens, and this model takes at most {self.context:,}. Shorten or split it."
            )

    def check(self) -> None:
        if not self.layers:
            raise RegardError("A stack needs at least one layer.")
        if (self.norm_placement == "after" or not self.residual) and any(layer.parallel for layer in self.layers):
            raise RegardError("A parallel layer needs its norms before it, and a residual connection.")
        if isinstance(self.inputs, Patches):
            self.check_length(self.inputs.length, "An image")
        for kind in self.positions.kinds:
            if isinstance(kind, Rotary | Relative | Alibi) and not self.attention:
                raise RegardError(f"{type(kind).__name__} positions act inside attention, and this stack has none.")
            if isinstance(kind, Rotary):
                self._check_rotary(kind)
            if isinstance(kind, Relative | Alibi):
                self._check_bias(kind)

    def _check_rotary(self, kind: Rotary) -> None:
        sizes = {attention.head_size for attention in self.attentions}
        if len(sizes) > 1 or min(sizes) % 2:
            raise RegardError("Rotary positions need one head size in all layers, and an even one.")
        if (kind.channels or 0) > min(sizes):
            raise RegardError(f"A head of {min(sizes)} channels cannot turn {kind.channels} of them.")

    def _check_bias(self, kind: Relative | Alibi) -> None:
        name, rows = type(kind).__name__, kind.heads or self.attentions[0].heads
        for attention in self.attentions:
            if attention.pattern and not attention.pattern.takes_bias:
                pattern = type(attention.pattern).__name__
                raise RegardError(f"{pattern} scores no pair of tokens, so it cannot take {name} positions' bias.")
            if max(attention.bias_rows) >= rows if attention.bias_rows else attention.heads != rows:
                raise RegardError(
                    f"{name} positions share one table, so each layer needs {rows} heads, or bias_rows under {rows}."
                )


class Head(Part):
    """From hidden states to logits."""

    tied: bool = True  # to the embedding
    scale: Positive = 1.0
    bias: bool = False
    transform: Activation | None = None  # first a dense layer with this activation, and a norm


class Classifier(Part):
    """From hidden states to a logit for each label."""

    labels: tuple[str, ...]
    reads: Literal["first", "last", "mean", "tokens"] = "first"  # of a sequence; "tokens" labels each by itself
    transform: Activation | None = None  # first a dense layer with this activation
    scores: Literal["softmax", "sigmoid", "raw"] = "softmax"  # one label holds, any number do, or it is a regression

    def check(self) -> None:
        if not self.labels:
            raise RegardError("A classifier needs at least one label.")


class Projection(Part):
    """From hidden states to one vector for each sequence."""

    size: Size
    reads: Literal["first", "last", "mean"] = "first"


class Spec(Part):
    """An encoder, a decoder or both, over one vocabulary. A decoder is causal, and an encoder is not."""

    vocabulary: Annotated[Index, Field(le=MAX_VOCABULARY)]  # 0 if no stack reads token ids
    width: Size
    encoder: Stack | None = None
    decoder: Stack | None = None
    head: Head | None = None
    classifier: Classifier | None = None
    projection: Projection | None = None
    partner: Spec | None = None  # a second tower, whose vectors lie in the same space (Radford et al., 2021)

    @property
    def inputs(self) -> Inputs | None:
        """What the model, or its partner, reads beside or in place of token ids."""
        tower = self.partner or self
        return tower.encoder.inputs if tower.encoder else None

    @property
    def vector_size(self) -> int:
        """Of an embedding."""
        return self.projection.size if self.projection else self.width

    @property
    def kind(self) -> str:
        if self.partner:
            return "two-tower"
        return "encoder-only" if not self.decoder else "encoder-decoder" if self.encoder else "decoder-only"

    @property
    def writes(self) -> bool:
        """Whether it predicts text token by token, whatever it reads."""
        return bool(self.head and self.decoder)

    @property
    def last_stack(self) -> Stack:
        """The stack whose output the head reads."""
        stack = self.decoder or self.encoder
        if stack is None:
            raise RegardError("A model needs an encoder, a decoder or both.")
        return stack

    def check(self) -> None:
        if sum(part is not None for part in (self.head, self.classifier, self.projection)) > 1:
            raise RegardError("A model has a vocabulary head, a classifier or a projection, not two of them.")
        if self.decoder and self.decoder.inputs:
            raise RegardError("A decoder reads token ids. Give `inputs` to the encoder.")
        if not self.vocabulary and (self.head or not self.last_stack.inputs):
            raise RegardError("vocabulary cannot be 0 in a model that reads or writes tokens.")
        if self.partner and not (
            self.projection and self.partner.projection and self.partner.vector_size == self.vector_size
        ):
            raise RegardError("Two towers need a projection each, of one size.")
        if self.partner and (self.partner.kind != "encoder-only" or self.last_stack.inputs or not self.inputs):
            raise RegardError("Of two towers, the first reads token ids, and its partner is an encoder with `inputs`.")
        reads_source = any(layer.cross for layer in self.last_stack.layers)
        if self.encoder and any(layer.cross for layer in self.encoder.layers):
            raise RegardError("An encoder has nothing to cross-attend to. Leave `cross` out of its layers.")
        if reads_source != (self.kind == "encoder-decoder"):
            raise RegardError(
                "A decoder needs cross-attention in some layer if there is an encoder, and not otherwise."
            )
        for stack, role in ((self.encoder, "encoder"), (self.decoder, "decoder")):
            for layer in stack.layers if stack else ():
                layer.mixer.check_role(role)  # type: ignore[arg-type]
        for stack in filter(None, (self.encoder, self.decoder)):
            if any(isinstance(kind, Sinusoidal) for kind in stack.positions.kinds) and self.width % 2:
                raise RegardError(f"Sinusoidal positions need an even width, not {self.width}.")
