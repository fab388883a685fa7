"""Attention's weights, which its own kernel never holds."""

import numpy as np
import torch
from torch import Tensor

from regard.kernels.cpu import attention_matrix as kernel
from regard.kernels.cpu import isa
from regard.kernels.cpu.memory import allocate
from regard.kernels.cpu.sight import Sight
from regard.kernels.cpu.team import Launch, Program
from regard.kernels.cpu.tiles import PANEL, Product, tile_address
from regard.kernels.cpu.vector import LANES, WIDE
from regard.ops.cpu.attention import has_attention_kernel
from regard.ops.cpu.tensors import fits, rows_of
from regard.ops.rule import Rule


def attention_matrix(
    queries: Tensor, keys: Tensor, rule: Rule, bias: Tensor | None, position: int, threads: int
) -> Tensor | None:
    """`[heads, queries, keys]` for one sequence's queries from a position on, or None if the kernel cannot say."""
    (query_count, heads, size), (key_count, kv_heads, _) = queries.shape, keys.shape
    if rule.dilation > 1 or rule.euclidean or not has_attention_kernel(heads, kv_heads, size, rule):
        return None
    if not (fits(queries, None, heads, size) and fits(keys, None, kv_heads, size) and key_count <= kernel.MAX_KEYS):
        return None
    if (rule.causal or rule.is_sparse) and position + query_count > key_count:
        return None
    if bias is not None:
        reach, distances = bias.shape[1] // 2, np.arange(1 - query_count, key_count + WIDE) - position
        bias = torch.from_numpy(bias.detach().numpy().take(distances + reach, 1, mode="clip"))
        if not fits(bias, heads, None):
            return None
    weights, chosen = allocate(4 * heads * query_count * key_count).view(np.float32), isa.chosen()
    panels = torch.empty(kv_heads * (key_count + -key_count % PANEL) * (size + -size % LANES))
    call = kernel.MatrixCall(
        *(rows_of(queries), rows_of(keys), query_count, key_count, position, kv_heads, heads // kv_heads, size),
        scale=rule.scale,
        sight=Sight(rule.causal, True, *rule[2:]),
        bias=rows_of(bias),
        tile=tile_address(Product.FLOAT, chosen),
        zeros=np.zeros(PANEL, np.float32),
        panels=panels,
        weights=weights,
    )
    Program([Launch.of(kernel.attention_matrix, chosen, call)], threads).run()
    return torch.from_numpy(weights).view(heads, query_count, key_count)
