"""The arrays that the explorer draws from, cut down to a size that a browser opens at once."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from regard.inspect.attended import Attended, rolled
from regard.inspect.examples import Image
from regard.inspect.findings import Kind
from regard.inspect.sites import Place, Sites
from regard.inspect.tokens import Spelt

WEIGHT_BYTES = 7_000_000
VECTOR_BYTES = 5_000_000
FEWEST_KEPT, FEWEST_STEPPED = 2, 4  # however large the model
ONE = 65535  # a weight is a 16-bit integer


def explorer(
    attention: Mapping[Place, Attended], sites: Sites, axes: Mapping[Kind, tuple[Spelt, Spelt]], is_picture: bool
) -> dict[str, Any]:
    """Of a picture, the class token's row is kept whole."""
    layers = attention.values()
    rows = sum((layer.shape[0] + 2) * layer.shape[1] for layer in layers)  # the heads, their mean and the rollout
    kept = max(FEWEST_KEPT, WEIGHT_BYTES // (4 * rows or 1))
    per_token = sum(layer.queries[0].nbytes + layer.keys[0].nbytes for layer in layers)
    stepped = max(FEWEST_STEPPED, VECTOR_BYTES // (per_token or 1))
    kinds = {}
    for kind, (queries, keys) in axes.items():
        flow, is_rolled, drawn = None, kind != "cross", list[dict[str, Any]]()
        for layer in sites.layers(kind):
            if (kind, layer) not in attention:
                is_rolled = False  # nothing is known of how this layer mixes
                drawn.append({"layer": layer, "heads": 0})
                continue
            attended = attention[kind, layer]
            maps, mean = _summary(attended, kept)
            if is_rolled:
                flow = rolled(flow, mean)
            extras = [extra for extra in (mean, flow if is_rolled else None) if extra is not None]
            maps += [_largest(extra, kept) for extra in extras]
            drawn.append(
                {"layer": layer, "kept": min(kept, attended.shape[2]), "rollout": is_rolled}
                | {"maps": _packed(torch.stack(maps).to(torch.uint16))}
                | _steps(attended, stepped)
            )
            if is_picture:
                drawn[-1]["firsts"] = _packed(torch.cat([attended.weights()[:, 0], *(extra[:1] for extra in extras)]))
        kinds[kind] = {"queries": _axis(queries), "keys": _axis(keys), "layers": drawn}
    return {"kinds": kinds, "summarised": _summarised(attention, kept, stepped)}


def picture(image: Image) -> dict[str, Any]:
    import PIL.Image

    file = io.BytesIO()
    PIL.Image.fromarray(image.pixels.squeeze(2) if image.pixels.shape[2] == 1 else image.pixels).save(file, "PNG")
    return {"address": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "across": image.across}


def _summary(attended: Attended, kept: int) -> tuple[list[Tensor], Tensor]:
    """Each head's largest weights, and the mean of the heads."""
    heads, queries, keys = attended.shape
    maps = torch.zeros(heads, queries, min(kept, keys), 2, dtype=torch.int32)
    mean = torch.zeros(queries, keys)
    for rows, weights in attended.in_runs():
        largest = _largest(weights, kept)
        maps[:, rows, : largest.shape[2]] = largest
        mean[rows, : weights.shape[2]] = weights.mean(0)
    return list(maps), mean


def _largest(weights: Tensor, kept: int) -> Tensor:
    """For each row, pairs of a key and its weight."""
    values, keys = weights.topk(min(kept, weights.shape[-1]), sorted=False)
    return torch.stack((keys.int(), (values.nan_to_num(0) * ONE).round().int()), -1)


def _steps(attended: Attended, stepped: int) -> dict[str, Any]:
    (_, heads, size), bias = attended.queries.shape, attended.bias
    if bias is not None and (spare := bias.shape[1] // 2 - min(stepped, attended.shape[2])) > 0:
        bias = bias[:, spare:-spare]
    return {
        "heads": heads,
        "keyHeads": attended.keys.shape[1],
        "size": size,
        **attended.rule._asdict(),
        "sparse": attended.rule.is_sparse,
        "stepped": stepped,
        "queries": _packed(attended.queries[:stepped]),
        "keys": _packed(attended.keys[:stepped]),
        "totals": _packed(attended.log_totals(stepped).T),
        "bias": None if bias is None else _packed(bias),
    }


def _packed(tensor: Tensor) -> str:
    return base64.b64encode(tensor.contiguous().numpy().tobytes()).decode()


def _axis(spelt: Spelt) -> dict[str, Any]:
    words, owners = spelt.words()
    return {"tokens": spelt.tokens, "words": words, "owners": owners}


def _summarised(attention: Mapping[Place, Attended], kept: int, stepped: int) -> list[str]:
    notes, shapes = [], [attended.shape for attended in attention.values()]
    if any(keys > kept for _, _, keys in shapes):
        notes.append(f"Each row keeps its {kept} largest weights, and the rest of its weight is drawn spread evenly.")
    if any(max(queries, keys) > stepped for _, queries, keys in shapes):
        notes.append(f"The steps from q and k cover the first {stepped} tokens.")
    return [*notes, "The findings use every weight, and an .npz file holds them all."] if notes else []
