"""BART and Whisper as two graphs: one reads the source, and one takes a step of decoding with a cache.

Beams share their source's keys and values, and the cache is reordered inside the graph.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel


def _split(x: Tensor, attention: Any) -> Tensor:
    return x.reshape(x.shape[0], -1, attention.num_heads, attention.head_dim).transpose(1, 2)


def _attend(attention: Any, x: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    mixed = functional.scaled_dot_product_attention(_split(attention.q_proj(x), attention), keys, values, bias)
    return mixed.transpose(1, 2).reshape(x.shape)


class _FusedAttention(torch.autograd.Function):
    """Exported as ONNX Runtime's own operator."""

    @staticmethod
    def forward(_context: Any, queries: Tensor, *_others: Any) -> Tensor:
        return queries.clone()  # tracing needs only the shape

    @staticmethod
    def symbolic(graph: Any, queries: Any, keys: Any, values: Any, heads: int, *mask: Any) -> Any:
        absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
        optional = (absent, *mask) if mask else ()
        node = graph.op("com.microsoft::MultiHeadAttention", queries, keys, values, *optional, num_heads_i=heads)
        return node.setType(queries.type())


class _Graph(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.hears = model, model.config.model_type == "whisper"
        self.eval()

    def sublayer(self, x: Tensor, norm: Any, layer: Callable[[Tensor], Tensor]) -> Tensor:
        """Whisper's norms come first, and BART's last."""
        return x + layer(norm(x)) if self.hears else norm(x + layer(x))  # type: ignore[no-any-return]

    def feed_forward(self, x: Tensor, layer: Any) -> Tensor:
        return self.sublayer(x, layer.final_layer_norm, lambda x: layer.fc2(functional.gelu(layer.fc1(x))))


class Reader(_Graph):
    """A spectrogram, or token ids and their mask, in. Each decoder layer's keys and values out, and a bias."""

    fused = False

    def forward(self, source: Tensor, *mask: Tensor) -> tuple[Tensor, ...]:
        encoder, biases = self.model.encoder, [(1.0 - each[:, None, None].float()) * -10000.0 for each in mask]
        if self.hears:
            x = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(source)))).transpose(1, 2)
            x = x + encoder.embed_positions.weight
        else:
            places = functional.embedding(torch.arange(source.shape[1]) + 2, encoder.embed_positions.weight)
            x = encoder.layernorm_embedding(encoder.embed_tokens(source) + places)
        for layer in encoder.layers:

            def attend(x: Tensor, own: Any = layer.self_attn) -> Any:
                keys, values = own.k_proj(x), own.v_proj(x)
                if self.fused:
                    masks = (each.int() for each in mask)
                    return own.out_proj(_FusedAttention.apply(own.q_proj(x), keys, values, own.num_heads, *masks))
                return own.out_proj(_attend(own, x, _split(keys, own), _split(values, own), *biases))

            x = self.feed_forward(self.sublayer(x, layer.self_attn_layer_norm, attend), layer)
        x = encoder.layer_norm(x) if self.hears else x
        crosses = [layer.encoder_attn for layer in self.model.decoder.layers]
        return *(_split(project(x), each) for each in crosses for project in (each.k_proj, each.v_proj)), *biases

    def example(self) -> tuple[Tensor, ...]:
        """A batch of two, since `torch.export` takes a size of one as fixed."""
        config, ones = self.model.config, torch.ones(2, 8, dtype=torch.int64)
        return (
            (torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions),) if self.hears else (ones, ones + 0)
        )

    def axes(self) -> list[dict[int, str]]:
        return [{0: "batch"}] if self.hears else [{0: "batch", 1: "length"}] * 2


class Stepper(_Graph):
    """`[batch, beams]` tokens, their position, each one's row of the cache, the cache and the reader's outputs in.

    Log-probabilities and the new cache out.
    """

    def forward(self, tokens: Tensor, position: Tensor, parents: Tensor, *held: Tensor) -> tuple[Tensor, ...]:
        decoder, count = self.model.decoder, 2 * len(self.model.decoder.layers)
        past, sources, biases, present = iter(held[:count]), iter(held[count:]), held[2 * count :], list[Tensor]()
        places = functional.embedding(position + (0 if self.hears else 2), decoder.embed_positions.weight)
        x = decoder.embed_tokens(tokens) + places
        x = x if self.hears else decoder.layernorm_embedding(x)
        for layer in decoder.layers:

            def attend(x: Tensor, own: Any = layer.self_attn) -> Any:
                rows = x.reshape(-1, 1, own.embed_dim)
                for project in (own.k_proj, own.v_proj):
                    present.append(torch.cat([next(past).index_select(0, parents), _split(project(rows), own)], 2))
                return own.out_proj(_attend(own, rows, *present[-2:]).reshape(x.shape))

            def consult(x: Tensor, cross: Any = layer.encoder_attn) -> Any:
                return cross.out_proj(_attend(cross, x, next(sources), next(sources), *biases))

            x = self.sublayer(x, layer.self_attn_layer_norm, attend)
            x = self.feed_forward(self.sublayer(x, layer.encoder_attn_layer_norm, consult), layer)
        logits = functional.linear(decoder.layer_norm(x) if self.hears else x, decoder.embed_tokens.weight)
        return logits.log_softmax(2), *present

    def example(self) -> tuple[Tensor, ...]:
        layers = self.model.decoder.layers
        heads, size = layers[0].self_attn.num_heads, layers[0].self_attn.head_dim
        held = [
            torch.zeros(rows, heads, length, size) for rows, length in ((6, 5), (2, 7)) for _ in range(2 * len(layers))
        ]
        biases = [] if self.hears else [torch.zeros(2, 1, 1, 7)]
        return torch.ones(2, 3, dtype=torch.int64), torch.tensor([5]), torch.arange(6), *held, *biases

    def axes(self) -> list[dict[int, str]]:
        count = 2 * len(self.model.decoder.layers)
        held = [{0: "cached", 2: "written"}] * count + [{0: "batch", 2: "length"}] * count
        return [{0: "batch", 1: "beams"}, {}, {0: "rows"}, *held, *[{0: "batch", 3: "length"}] * (not self.hears)]


def graphs_of(checkpoint: Path) -> tuple[Reader, Stepper]:
    model = AutoModel.from_pretrained(checkpoint)
    return Reader(model), Stepper(model)
