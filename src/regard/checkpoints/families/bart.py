"""BART, and the layout that Marian, M2M100 and Whisper share with it."""

from dataclasses import replace

from regard.checkpoints.family import Family, Labeller, Settings
from regard.checkpoints.folder import Config
from regard.checkpoints.layers import Sizes, table_length, vocabulary_settings
from regard.checkpoints.sources import Names, Offset, Shaped
from regard.spec import Head, Learned, Spec, Stack
from regard.spec.part import Count

ENCODER, DECODER = (
    Sizes("d_model", f"{side}_attention_heads", f"{side}_ffn_dim", f"{side}_layers", "activation_function")
    for side in ("encoder", "decoder")
)
DEFAULTS = {
    **ENCODER.defaults(1024, 16, 4096, 12),
    **DECODER.defaults(1024, 16, 4096, 12),
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}
COPIES = (("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),)
LABELLER = Labeller(
    "ForSequenceClassification", "last", "classification_head.out_proj", "classification_head.dense", "tanh"
)


def encoder_decoder(config: Config, encoder: Stack, logit_bias: bool) -> Spec:
    """A model whose decoder is like its encoder in all but its layers."""
    width = config.get("d_model", Count)
    encoder = replace(encoder, embedding_scale=width**0.5 if config.get("scale_embedding", bool, False) else 1.0)
    decoder = replace(encoder, layers=DECODER.layers(config, cross=True))
    head = Head(config.get("tie_word_embeddings", bool, True), bias=logit_bias)
    return Spec(config.get("vocab_size", Count), width, encoder, decoder, head)


def describe(config: Config) -> Spec:
    config.expect({"normalize_before": False, "add_final_layer_norm": False, "static_position_embeddings": False})
    positions = Learned(config.get("max_position_embeddings", Count))
    encoder = Stack(ENCODER.layers(config), positions, norm_placement="after", embedding_norm=True)
    return encoder_decoder(config, encoder, logit_bias=True)


def sizes(spec: Spec) -> Settings:
    return ENCODER.settings(spec, spec.encoder) | DECODER.settings(spec) | vocabulary_settings(spec)


def configure(spec: Spec) -> Settings:
    stack = spec.last_stack
    return sizes(spec) | {"max_position_embeddings": table_length(stack), "scale_embedding": stack.embedding_scale != 1}


def names(config: Config) -> Names:
    table: Names = {
        "embedding": "shared",
        "head.weight": "lm_head.weight",
        "head.bias": Shaped("final_logits_bias", (1, config.get("vocab_size", Count)), optional=True),
    }
    for stack in ("encoder", "decoder"):
        ours, stored = f"{stack}.blocks.{{}}", f"{stack}.layers.{{}}"
        table |= {
            f"{stack}.positions.table": Offset(f"{stack}.embed_positions", 2),
            f"{stack}.embedding_norm": f"{stack}.layernorm_embedding",
            f"{ours}.mixer.qkv": tuple(f"{stored}.self_attn.{part}_proj" for part in "qkv"),
            f"{ours}.mixer.out": f"{stored}.self_attn.out_proj",
            f"{ours}.mixer_norm": f"{stored}.self_attn_layer_norm",
            f"{ours}.cross.query": f"{stored}.encoder_attn.q_proj",
            f"{ours}.cross.key_value": tuple(f"{stored}.encoder_attn.{part}_proj" for part in "kv"),
            f"{ours}.cross.out": f"{stored}.encoder_attn.out_proj",
            f"{ours}.cross_norm": f"{stored}.encoder_attn_layer_norm",
            f"{ours}.feed_forward.up": f"{stored}.fc1",
            f"{ours}.feed_forward.down": f"{stored}.fc2",
            f"{ours}.feed_forward_norm": f"{stored}.final_layer_norm",
            f"{stack}.final_norm": f"{stack}.layer_norm",
        }
    return table


FAMILY = Family(
    "Bart",
    describe,
    configure,
    names,
    DEFAULTS | {"vocab_size": 50_265},
    prefix="model.",
    head_class="ForConditionalGeneration",
    labellers=(LABELLER,),
    copies=COPIES,
    ignored=(r"(en|de)coder\.version",),
    tokenizer_class="BartTokenizer",
)
