"""What is timed: each row's shape, its work and its targets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Row:
    kind: str  # a class of transformers
    config: dict[str, Any]
    sequences: int
    lengths: tuple[int, int]  # the least and the most tokens of a prompt, a source or a text to train on
    new_tokens: int = 0  # or none, to train
    beams: int = 1
    ratio: float | None = None  # the target, over transformers at its best
    ceiling: str | None = None  # "bytes" or "operations"
    share: float | None = None  # the target, of that ceiling

    def texts(self, seed: int) -> list[list[int]]:
        draws = np.random.default_rng(seed)
        lengths = draws.integers(*self.lengths, self.sequences, endpoint=True)
        return [draws.integers(4, self.config["vocab_size"], length).tolist() for length in lengths]

    def tiny(self) -> Row:
        config = self.config | {name: size for name, size in _TINY.items() if name in self.config}
        return replace(
            self, config=config, sequences=min(self.sequences, 3), lengths=(5, 8), new_tokens=min(self.new_tokens, 4)
        )


def _translator(vocabulary: int, layers: int, width: int, heads: int) -> dict[str, Any]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return sides | {"vocab_size": vocabulary, "d_model": width}


def _llama(vocabulary: int, layers: int, width: int, heads: int, kv_heads: int, hidden: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": hidden,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }


_T5 = {"vocab_size": 32_128, "num_layers": 6, "d_model": 512, "num_heads": 8, "d_ff": 2048, "decoder_start_token_id": 0}
_BASE = _translator(37_000, 6, 512, 8) | {"activation_function": "relu", "scale_embedding": True}
_BASE |= {"pad_token_id": 1, "decoder_start_token_id": 1}
_GPT2 = {"vocab_size": 50_257, "n_layer": 12, "n_embd": 768, "n_head": 12, "bos_token_id": 2, "eos_token_id": 2}
_GPT2 |= {"activation_function": "gelu_pytorch_tanh", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_TINY = _translator(100, 1, 32, 2) | _llama(100, 1, 32, 2, 1, 48)
_TINY |= {"num_layers": 1, "num_heads": 2, "d_ff": 48, "n_layer": 1, "n_embd": 32, "n_head": 2}

ROWS = {
    "t5-small": Row("T5ForConditionalGeneration", _T5, 64, (24, 40), 32, beams=4, ratio=5),
    "bart-large": Row(
        "BartForConditionalGeneration", _translator(50_265, 12, 1024, 16), 32, (112, 144), 64, 4, ratio=5
    ),
    "llama-135m": Row("LlamaForCausalLM", _llama(49_152, 30, 576, 9, 3, 1536), 1, (16, 16), 256, ratio=2),
    "llama-1b": Row(
        "LlamaForCausalLM",
        _llama(128_256, 16, 2048, 32, 8, 8192),
        1,
        (16, 16),
        256,
        ratio=2,
        ceiling="bytes",
        share=0.6,
    ),
    "train-base": Row("MarianMTModel", _BASE, 800, (28, 34), ratio=2),  # 25,000 tokens a side, of like length
    "train-gpt2": Row("GPT2LMHeadModel", _GPT2, 16, (1024, 1024), ceiling="operations", share=0.4),
}
