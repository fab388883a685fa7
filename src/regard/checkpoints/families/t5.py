"""T5, T5 1.1 and Flan-T5."""

from regard.checkpoints.families import bart
from regard.checkpoints.family import Family, Settings
from regard.checkpoints.folder import Config
from regard.checkpoints.layers import ACTIVATIONS, Depth, first_layer, vocabulary_settings
from regard.checkpoints.sources import Names
from regard.spec import Activation, Attention, FeedForward, Head, Layer, Norm, Relative, Spec, Stack
from regard.spec.part import Count

_FEED_FORWARDS = {
    **{name: (activation, False) for name, activation in ACTIVATIONS.items()},
    **{f"gated-{name}": (activation, True) for name, activation in ACTIVATIONS.items()},
    "gated-gelu": ("gelu_tanh", True),
}


def _feed_forward(config: Config) -> tuple[Activation, bool]:
    """transformers derives two settings from `feed_forward_proj`, and saves them. They then outrank it."""
    activation, gated = config.choice("feed_forward_proj", _FEED_FORWARDS)
    return config.choice("dense_act_fn", {**ACTIVATIONS, None: activation}), config.get("is_gated_act", bool, gated)


def describe(config: Config) -> Spec:
    width, depth = config.get("d_model", Count, 512), config.get("num_layers", Depth)
    attention = Attention(config.get("num_heads", Count), config.get("d_kv", Count, 64), scale=1.0, bias=False)
    activation, gated = _feed_forward(config)
    feed_forward = FeedForward(config.get("d_ff", Count), activation, gated, bias=False)
    positions = Relative(
        config.get("relative_attention_num_buckets", Count, 32),
        config.get("relative_attention_max_distance", Count, 128),
    )
    norm = Norm("rms", config.get("layer_norm_epsilon", float, 1e-6))
    encoder = Stack((Layer(attention, feed_forward),) * depth, positions, norm)
    decoder_depth = config.get("num_decoder_layers", Depth, depth)
    decoder = Stack((Layer(attention, feed_forward, attention),) * decoder_depth, positions, norm)
    # Older configs use one flag for two facts: that the output matrix is the embedding, and that it is scaled.
    tied = config.get("tie_word_embeddings", bool, True)
    head = Head(tied, scale=width**-0.5 if config.get("scale_decoder_outputs", bool, tied) else 1.0)
    return Spec(config.get("vocab_size", Count), width, encoder, decoder, head)


def configure(spec: Spec) -> Settings:
    assert spec.encoder
    stack, (attention, feed_forward) = spec.last_stack, first_layer(spec.last_stack)
    kinds = (name for name, kind in _FEED_FORWARDS.items() if kind == (feed_forward.activation, feed_forward.gated))
    positions = stack.positions if isinstance(stack.positions, Relative) else Relative()
    return {
        **vocabulary_settings(spec),
        "d_model": spec.width,
        "d_kv": attention.head_size,
        "d_ff": feed_forward.hidden,
        "num_heads": attention.heads,
        "num_layers": len(spec.encoder.layers),
        "num_decoder_layers": len(stack.layers),
        "feed_forward_proj": next(kinds, "gated-gelu"),
        "relative_attention_num_buckets": positions.buckets,
        "relative_attention_max_distance": positions.max_distance,
        "layer_norm_epsilon": stack.norm.eps,
        "scale_decoder_outputs": spec.head is not None and spec.head.scale != 1,
    }


def names(config: Config) -> Names:
    table: Names = {"embedding": "shared", "head": "lm_head"}
    up = ("wi_0", "wi_1") if _feed_forward(config)[1] else ("wi",)
    for stack, last in (("encoder", 1), ("decoder", 2)):
        ours, stored = f"{stack}.blocks.{{}}", f"{stack}.block.{{}}.layer"
        table |= {
            f"{stack}.positions": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
            f"{ours}.mixer_norm": f"{stored}.0.layer_norm",
            f"{ours}.mixer.qkv": tuple(f"{stored}.0.SelfAttention.{part}" for part in "qkv"),
            f"{ours}.mixer.out": f"{stored}.0.SelfAttention.o",
            f"{ours}.cross_norm": f"{stored}.1.layer_norm",
            f"{ours}.cross.query": f"{stored}.1.EncDecAttention.q",
            f"{ours}.cross.key_value": tuple(f"{stored}.1.EncDecAttention.{part}" for part in "kv"),
            f"{ours}.cross.out": f"{stored}.1.EncDecAttention.o",
            f"{ours}.feed_forward_norm": f"{stored}.{last}.layer_norm",
            f"{ours}.feed_forward.up": tuple(f"{stored}.{last}.DenseReluDense.{part}" for part in up),
            f"{ours}.feed_forward.down": f"{stored}.{last}.DenseReluDense.wo",
            f"{stack}.final_norm": f"{stack}.final_layer_norm",
        }
    return table


FAMILY = Family(
    "T5",
    describe,
    configure,
    names,
    {"vocab_size": 32_128, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "feed_forward_proj": "relu"}
    | {"pad_token_id": 0, "eos_token_id": 1},
    prefix="transformer.",
    head_class="ForConditionalGeneration",
    head_class_has_prefix=False,
    labellers=(bart.LABELLER,),
    copies=bart.COPIES,
    ignored=(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",),  # never used
    tokenizer_class="T5Tokenizer",
)
