"""Llama, and the many models that share its layout."""

from regard.checkpoints.family import Family, Labeller, Settings
from regard.checkpoints.folder import Config
from regard.checkpoints.layers import ACTIVATIONS, Depth, Sizes, first_layer, head_size, vocabulary_settings
from regard.checkpoints.rotary import read_rotary, rotary_settings
from regard.checkpoints.sources import Names
from regard.spec import Attention, FeedForward, Head, Layer, Norm, Spec, Stack
from regard.spec.part import Count


def attention_of(config: Config) -> Attention:
    heads = config.get("num_attention_heads", Count)
    size = config.get("head_dim", Count) or head_size(config.get("hidden_size", Count), heads)
    return Attention(
        heads, size, config.get("num_key_value_heads", Count), bias=config.get("attention_bias", bool, False)
    )


def describe(config: Config, mixers: list[Attention] | None = None) -> Spec:
    """`mixers` are those of each layer, for a family that has its own."""
    hidden, activation = config.get("intermediate_size", Count), config.choice("hidden_act", ACTIVATIONS)
    feed_forward = FeedForward(hidden, activation, gated=True, bias=config.get("mlp_bias", bool, False))
    mixers = mixers or [attention_of(config)] * config.get("num_hidden_layers", Depth)
    context = config.get("max_position_embeddings", Count)
    decoder = Stack(
        layers=tuple(Layer(mixer, feed_forward) for mixer in mixers),
        positions=read_rotary(config, context),
        norm=Norm("rms", config.get("rms_norm_eps", float, 1e-6)),
        max_length=context,
    )
    head = Head(tied=config.get("tie_word_embeddings", bool, False))
    return Spec(config.get("vocab_size", Count), config.get("hidden_size", Count), decoder=decoder, head=head)


def sizes(spec: Spec) -> Settings:
    stack, attention = spec.last_stack, first_layer(spec.last_stack)[0]
    return {
        **Sizes().settings(spec),
        **vocabulary_settings(spec),
        **rotary_settings(stack),
        "head_dim": attention.head_size,
        "num_key_value_heads": attention.key_heads,
        "rms_norm_eps": stack.norm.eps,
    }


def configure(spec: Spec) -> Settings:
    attention, feed_forward = first_layer(spec.last_stack)
    settings: Settings = {"attention_bias": attention.bias or attention.has_out_bias, "mlp_bias": feed_forward.bias}
    if spec.width % attention.heads:  # which transformers refuses in this family, whatever the size of a head
        settings["head_dim"] = None
    return sizes(spec) | settings


NAMES: Names = {
    "embedding": "embed_tokens",
    "decoder.blocks.{}.mixer_norm": "layers.{}.input_layernorm",
    "decoder.blocks.{}.mixer.qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "decoder.blocks.{}.mixer.out": "layers.{}.self_attn.o_proj",
    "decoder.blocks.{}.feed_forward_norm": "layers.{}.post_attention_layernorm",
    "decoder.blocks.{}.feed_forward.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    "decoder.blocks.{}.feed_forward.down": "layers.{}.mlp.down_proj",
    "decoder.final_norm": "norm",
    "head": "lm_head",
}

FAMILY = Family(
    "Llama",
    describe,
    configure,
    lambda _: NAMES,
    Sizes().defaults(4096, 32, 11_008, 32, "silu") | {"vocab_size": 32_000, "max_position_embeddings": 2048},
    prefix="model.",
    head_class="ForCausalLM",
    labellers=(Labeller("ForSequenceClassification", "last", "score", bias=False),),
    ignored=(r".*rotary_emb\.inv_freq",),
)
