"""A model's shapes and costs, worked out with no matrix read or allocated."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from regard import nn
from regard.checkpoints.load import Checkpoint, empty_module
from regard.engine.cache import Form
from regard.engine.sensitivity import Sensitivity
from regard.nn.attention import Attention
from regard.nn.variants.recurrent import Cell
from regard.ops.weights import Precision
from regard.spec import Experts, FeedForward, Layer, Spec, Stack
from regard.spec.model import Attention as AttentionSpec


def describe(model: Spec | Checkpoint, precision: Precision = "float32") -> dict[str, Any]:
    """FLOPs count the matrix products of a forward pass, at two for each multiply and add.

    How wide a rounded cache is depends on the weights. Given only a spec, the facts have the wider one too.
    """
    if isinstance(model, Spec):
        module = empty_module(model)
        head_bytes, most_bytes = (_head_bytes(module, precision, bias) for bias in (0.0, math.inf))
    else:
        module = model.module
        head_bytes = most_bytes = Sensitivity.of(module, model.read, precision).head_bytes
    spec = module.spec
    facts: dict[str, Any] = {
        "kind": spec.kind,
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "vocabulary": spec.vocabulary,
        "width": spec.width,
    }
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        if stack:
            facts[name] = _shapes(stack)
    # Cross-attention's keys and values are made once for each source token, so they count on that side.
    reading = [layer for layer in module.modules() if isinstance(layer, nn.CrossAttention)]
    reading_flops = sum(_flops(layer.key_value) for layer in reading)
    head_flops = _flops(module.head) + 2 * spec.vocabulary * spec.width if module.head else 0
    facts["flops"] = {"per token": _flops(module.last_stack) - reading_flops + head_flops}
    if module.encoder and module.decoder:
        facts["flops"]["per source token"] = _flops(module.encoder) + reading_flops
    attending = [layer for layer in module.last_stack.modules() if isinstance(layer, nn.SelfAttention)]
    facts["flops"]["more per key attended to"] = sum(
        4 * layer.heads * layer.head_size for layer in attending if layer.cached_numbers
    )
    if spec.decoder:
        per_token, context = _cached(attending, precision, head_bytes), spec.decoder.context
        kept = min(context, max((layer.span or context for layer in attending if layer.cached_numbers), default=0))
        facts["cache bytes"] = {"per token": per_token, "full context": per_token * kept}
        if state := sum(part.state_size for part in module.last_stack.modules() if isinstance(part, nn.Mixer)):
            facts["cache bytes"]["state per sequence"] = 4 * state
        if reading:
            facts["cache bytes"]["per source token"] = _cached(reading, precision, head_bytes)
        if (most := _cached(attending, precision, most_bytes)) > per_token:
            facts["cache bytes"]["per token at most"] = most
    return facts


def _flops(module: torch.nn.Module) -> int:
    if isinstance(module, nn.Experts):
        return _flops(module.router) + module.top * _flops(module.experts[0])
    if isinstance(module, nn.Linear | Cell):
        return sum(2 * weight.numel() for weight in module.parameters() if weight.dim() == 2)
    return sum(map(_flops, module.children()))


def _head_bytes(module: nn.Transformer, precision: Precision, bias: float) -> int:
    return Sensitivity.of(module, lambda biases: torch.full(biases.shape, bias), precision).head_bytes


def _cached(layers: Sequence[Attention], precision: Precision, head_bytes: int) -> int:
    return sum(Form.on_cpu(layer, precision, head_bytes).size for layer in layers if layer.cached_numbers)


def _shapes(stack: Stack) -> dict[str, Any]:
    kinds = Counter(map(_layer, stack.layers))
    return {
        "layers": len(stack.layers),
        "each": next(iter(kinds))
        if len(kinds) == 1
        else "; ".join(f"{count} of {kind}" for kind, count in kinds.items()),
        "norm": f"{stack.norm.kind}, {stack.norm_placement}",
        "positions": type(stack.positions).__name__.lower().replace("positions", "none"),
        "context": stack.context,
    }


def _layer(layer: Layer) -> str:
    mixer, parts = layer.mixer, [repr(layer.mixer)]
    if isinstance(mixer, AttentionSpec):
        parts = [f"{mixer.heads} heads of {mixer.head_size}"]
        parts += [f"{mixer.key_heads} key-value heads"] * (mixer.key_heads != mixer.heads)
        parts += [f"{mixer.score} scores"] * (mixer.score != "scaled_dot") + [repr(mixer.pattern)] * bool(mixer.pattern)
    parts += ["cross-attention"] * bool(layer.cross)
    return ", ".join([*parts, _feed_forward(layer.feed_forward)] if layer.feed_forward else parts)


def _feed_forward(kind: FeedForward | Experts) -> str:
    if isinstance(kind, Experts):
        return f"{kind.top} of {kind.count} experts, each a {_feed_forward(kind.expert)}"
    return f"{'gated ' * kind.gated}{kind.activation} feed-forward of {kind.hidden}"
