"""What int8 and bfloat16 have to round less in a model, judged from its weights alone.

A softmax ignores a bias that all keys share, so training lets it grow. Where it is large, a byte has no room left for
what tells the keys apart. Where it is huge, the scores are too, and they magnify any error in the queries and keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from regard.nn import Transformer
from regard.nn.attention import Attention
from regard.ops.weights import WHOLE_NUMBERS, Precision

# Root mean squares of a head's bias. At the first, rounding to a byte moves a typical score by a hundredth.
LARGE, HUGE = 2.0, 16.0


class Sensitivity(NamedTuple):
    head_bytes: int  # of each number in attention
    unrounded: tuple[Tensor, ...] = ()  # matrices

    @classmethod
    def of(cls, module: nn.Module, read: Callable[[Tensor], Tensor], precision: Precision) -> Sensitivity:
        if precision == "float32":
            return cls(4)
        sizes = {}
        for layer in (part for part in module.modules() if isinstance(part, Attention)):
            maker, rows = layer.key_rows
            if maker.bias is not None:
                heads = read(maker.bias)[rows].float().numpy().reshape(-1, layer.head_size)
                sizes[maker.weight] = np.sqrt(np.square(heads).mean(1).max())
        unrounded = tuple(weight for weight, size in sizes.items() if size > HUGE)
        if precision in WHOLE_NUMBERS:
            return cls(2 if any(size > LARGE for size in sizes.values()) else 1, unrounded)
        return cls(4 if unrounded else 2, unrounded)


def origins_of(module: Transformer) -> dict[Tensor, Tensor]:
    """The last norm's bias can dwarf what tells one token's state from another's, so the head rounds without it."""
    if not module.head or not module.decoder or len(module.head.transform):
        return {}
    bias = getattr(module.decoder.final_norm, "bias", None)
    return {} if bias is None else {module.head.weight: bias}
