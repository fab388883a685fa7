"""EuroBERT: Llama's layers as an encoder, with a masked-token head or a classifier. `tiny-encoder` exports as one."""

from dataclasses import replace

from regard.checkpoints.families import llama
from regard.checkpoints.family import TOKEN_LABELLER, Labeller
from regard.checkpoints.folder import Config
from regard.checkpoints.layers import Sizes
from regard.spec import Spec


def describe(config: Config) -> Spec:
    spec = llama.describe(config)
    head = spec.head and replace(spec.head, bias=config.get("mlp_bias", bool, False))
    return replace(spec, encoder=spec.decoder, decoder=None, head=head)


FAMILY = replace(
    llama.FAMILY,
    stem="EuroBert",
    describe=describe,
    names=lambda _: {ours.replace("decoder.", "encoder."): stored for ours, stored in llama.NAMES.items()},
    defaults=Sizes().defaults(768, 12, 3072, 12, "silu")
    | {"vocab_size": 128_256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "classifier_pooling": "late"},
    head_class="ForMaskedLM",
    labellers=(
        Labeller(
            "ForSequenceClassification", "mean", "classifier", "dense", "gelu", settings={"classifier_pooling": "mean"}
        ),
        TOKEN_LABELLER,
    ),
)
