"""What the families' configs have in common."""

from dataclasses import replace
from typing import Annotated, NamedTuple

from pydantic import Field

from regard.checkpoints.family import Settings
from regard.checkpoints.folder import Config
from regard.errors import RegardError
from regard.spec import Attention, FeedForward, Layer, Learned, Patches, Spec, Stack, Window
from regard.spec.model import MAX_LAYERS
from regard.spec.part import Count

ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "silu", "tanh")},
    "swish": "silu",
    "quick_gelu": "gelu_sigmoid",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
Depth = Annotated[int, Field(ge=1, le=MAX_LAYERS)]


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise RegardError(f"The config's width ({width}) is not a multiple of its number of heads ({heads}).")
    return width // heads


def first_layer(stack: Stack) -> tuple[Attention, FeedForward]:
    """A config has one set of sizes for all layers. Export takes the first layer's."""
    mixer, feed_forward = stack.layers[0].mixer, stack.layers[0].feed_forward
    assert isinstance(mixer, Attention) and isinstance(feed_forward, FeedForward)  # export has seen to that
    return mixer, feed_forward


def activation_name(stack: Stack) -> str:
    return next((name for name, ours in ACTIVATIONS.items() if ours == first_layer(stack)[1].activation), "gelu")


def table_length(stack: Stack) -> int:
    """How many positions to export. transformers works its sinusoids out in advance, so they need a limit too."""
    tables = [kind.length for kind in stack.positions.kinds if isinstance(kind, Learned)]
    return tables[0] if tables else stack.max_length or 1024


class Sizes(NamedTuple):
    """What a config calls the sizes of a stack of plain layers."""

    width: str = "hidden_size"
    heads: str = "num_attention_heads"
    hidden: str = "intermediate_size"
    depth: str = "num_hidden_layers"
    activation: str = "hidden_act"

    def defaults(self, width: int, heads: int, hidden: int, depth: int, activation: str = "gelu") -> Settings:
        return dict(zip(self, (width, heads, hidden, depth, activation), strict=True))

    def layers(self, config: Config, cross: bool = False, bias: bool = True) -> tuple[Layer, ...]:
        """`bias` is that of the queries, keys and values."""
        heads = config.get(self.heads, Count)
        size = head_size(config.get(self.width, Count), heads)
        attention = Attention(heads, size, bias=bias, out_bias=None if bias else True)
        feed_forward = FeedForward(config.get(self.hidden, Count), config.choice(self.activation, ACTIVATIONS))
        depth: int = config.get(self.depth, Depth)
        return (Layer(attention, feed_forward, attention if cross else None),) * depth

    def settings(self, spec: Spec, stack: Stack | None = None) -> Settings:
        stack = stack or spec.last_stack
        attention, feed_forward = first_layer(stack)
        sizes = spec.width, attention.heads, feed_forward.hidden, len(stack.layers), activation_name(stack)
        return dict(zip(self, sizes, strict=True))


def patches(config: Config, bias: bool) -> Patches:
    side, patch, channels = (config.get(key, Count) for key in ("image_size", "patch_size", "num_channels"))
    return Patches(side, patch, channels, bias)


def patch_settings(spec: Spec) -> Settings:
    assert isinstance(spec.inputs, Patches)
    return {"image_size": spec.inputs.side, "patch_size": spec.inputs.patch, "num_channels": spec.inputs.channels}


def vocabulary_settings(spec: Spec) -> Settings:
    return {"vocab_size": spec.vocabulary, "tie_word_embeddings": spec.head is None or spec.head.tied}


def windowed(attention: Attention, window: int | None) -> Attention:
    return replace(attention, pattern=Window(window)) if window else attention


def window_of(layer: Layer) -> int | None:
    pattern = getattr(layer.mixer, "pattern", None)
    return pattern.size if isinstance(pattern, Window) else None
