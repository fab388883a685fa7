"""Published architectures, by name."""

from collections.abc import Callable
from dataclasses import replace

from regard.errors import RegardError
from regard.spec.inputs import Patches
from regard.spec.model import Attention, FeedForward, Head, Layer, Norm, Projection, Spec, Stack
from regard.spec.positions import Learned, Rotary, Sinusoidal


def _translator(vocabulary: int, layers: int, width: int, heads: int, hidden: int) -> Spec:
    """The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""
    attention = Attention(heads, width // heads)
    layer = Layer(attention, FeedForward(hidden))
    encoder = Stack((layer,) * layers, Sinusoidal(), norm_placement="after", embedding_scale=width**0.5)
    decoder = replace(encoder, layers=(replace(layer, cross=attention),) * layers)
    return Spec(vocabulary, width, encoder, decoder, Head())


def _gpt(layers: int, width: int, heads: int, context: int) -> Spec:
    """GPT-2 (Radford et al., 2019), and GPT-3 (Brown et al., 2020) with dense attention in every layer."""
    layer = Layer(Attention(heads, width // heads), FeedForward(4 * width, "gelu_tanh"))
    return Spec(50_257, width, decoder=Stack((layer,) * layers, Learned(context)), head=Head())


def _bert(layers: int, width: int, heads: int) -> Spec:
    """BERT (Devlin et al., 2019), with its masked-token head."""
    layer = Layer(Attention(heads, width // heads), FeedForward(4 * width, "gelu"))
    encoder = Stack((layer,) * layers, Learned(512), Norm(eps=1e-12), "after", embedding_norm=True, token_types=2)
    return Spec(30_522, width, encoder, head=Head(bias=True, transform="gelu"))


def _tiny() -> Spec:
    """The shape of Transformer-Tiny, with rotary positions and norms first, which learn sooner."""
    paper = _translator(10_000, layers=4, width=128, heads=4, hidden=256)
    encoder, decoder = (
        stack and replace(stack, positions=Rotary(), norm_placement="before")
        for stack in (paper.encoder, paper.decoder)
    )
    return replace(paper, encoder=encoder, decoder=decoder)


def _small_stack(layers: int, width: int, heads: int) -> Stack:
    """What learns fastest at a size that trains in minutes: rotary positions, RMSNorm first, and no biases."""
    layer = Layer(Attention(heads, width // heads, bias=False), FeedForward(5 * width // 2, "silu", True, False))
    return Stack((layer,) * layers, Rotary(), Norm("rms"), max_length=512)


def _vit(layers: int, width: int, heads: int, hidden: int, patches: Patches) -> Spec:
    """The Vision Transformer (Dosovitskiy et al., 2021), before it is given a classifier."""
    layer = Layer(Attention(heads, width // heads), FeedForward(hidden, "gelu"))
    return Spec(0, width, Stack((layer,) * layers, Learned(patches.length), Norm(eps=1e-12), inputs=patches))


def _tiny_vit() -> Spec:
    return _vit(layers=4, width=128, heads=4, hidden=256, patches=Patches(side=32, patch=4))


def _two_towers() -> Spec:
    """One for captions and one for images, as in CLIP (Radford et al., 2021)."""
    images = replace(_tiny_vit(), projection=Projection(128))
    captions = _small_stack(layers=2, width=128, heads=4)
    return Spec(4_000, 128, captions, projection=Projection(128, "mean"), partner=images)


PRESETS: dict[str, Callable[[], Spec]] = {
    "tiny": _tiny,
    "base": lambda: _translator(37_000, layers=6, width=512, heads=8, hidden=2048),
    "big": lambda: _translator(37_000, layers=6, width=1024, heads=16, hidden=4096),
    "tiny-decoder": lambda: Spec(4_000, 128, decoder=_small_stack(layers=4, width=128, heads=4), head=Head()),
    "tiny-encoder": lambda: Spec(4_000, 128, encoder=_small_stack(layers=4, width=128, heads=4), head=Head()),
    "tiny-vit": _tiny_vit,
    "tiny-two-tower": _two_towers,
    "gpt2-small": lambda: _gpt(layers=12, width=768, heads=12, context=1024),
    "gpt3": lambda: _gpt(layers=96, width=12_288, heads=96, context=2048),
    "bert-base": lambda: _bert(layers=12, width=768, heads=12),
    "vit-base": lambda: _vit(layers=12, width=768, heads=12, hidden=3072, patches=Patches(side=224, patch=16)),
}


def preset(name: str) -> Spec:
    if not isinstance(name, str) or name not in PRESETS:
        raise RegardError(f"No preset is called {name!r}. The presets are: {', '.join(PRESETS)}.")
    return PRESETS[name]()
