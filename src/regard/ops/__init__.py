"""The operations that a Transformer is made of. Each is defined in plain PyTorch, and a backend may run a kernel."""

from regard.ops.decoding import Prediction, choose, predict, sample, trace
from regard.ops.dropout import Dropout
from regard.ops.layers import (
    activate,
    attention,
    attention_weights,
    constant,
    cross_entropy,
    linear,
    lookup,
    norm,
    pick,
    pool,
    remember,
    rotate,
    scan,
    split_heads,
    waves,
    windows,
)
from regard.ops.layout import Layout, Segments
from regard.ops.rule import Rule

__all__ = [
    "Dropout",
    "Layout",
    "Prediction",
    "Rule",
    "Segments",
    "activate",
    "attention",
    "attention_weights",
    "choose",
    "constant",
    "cross_entropy",
    "linear",
    "lookup",
    "norm",
    "pick",
    "pool",
    "predict",
    "remember",
    "rotate",
    "sample",
    "scan",
    "split_heads",
    "trace",
    "waves",
    "windows",
]
