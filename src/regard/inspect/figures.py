"""Figures for papers and slides, drawn by matplotlib."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch
from torch import Tensor

from regard.errors import RegardError
from regard.inspect.examples import Image
from regard.inspect.findings import Head
from regard.inspect.tokens import Token

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

MOST_LABELS = 64  # on an axis. A longer one is numbered
THUMBNAIL = 64
_COLOURS = ("#f6f5fb", "#c9c4f2", "#7d72e0", "#4a35b0", "#1c1150")  # as on the page
_GLOW = ("#120c33e0", "#4a35b09e", "#e2622b66", "#ffe9a85c")  # over a picture, as on the page
_FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")


def _figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RegardError("PNG and SVG figures need matplotlib: pip install 'regard[figures]'.") from None
    return Figure((width, height), layout="constrained")


def _grid(count: int) -> tuple[int, int]:
    columns = math.ceil(math.sqrt(count))
    return math.ceil(count / columns), columns


def _show(axes: Axes, weights: Tensor) -> AxesImage:
    from matplotlib.colors import LinearSegmentedColormap, PowerNorm

    colours = LinearSegmentedColormap.from_list("regard", _COLOURS).with_extremes(bad="white")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8)
    return axes.imshow(weights.numpy(), cmap=colours, norm=PowerNorm(0.5, 0, 1))


def _overlaid(weights: Tensor, image: Image) -> Tensor:
    """The picture, lit where the class token's weight is near its largest for any patch."""
    from matplotlib.colors import LinearSegmentedColormap

    patches = weights[0, 1:].nan_to_num(0).view(1, 1, image.across, image.across)
    shares = torch.nn.functional.interpolate(patches / (patches.max() + 1e-30), image.pixels.shape[:2], mode="bilinear")
    glow = LinearSegmentedColormap.from_list("glow", _GLOW)(shares[0, 0].sqrt().numpy())
    return torch.from_numpy(np.clip(image.pixels / 255 * (1 - glow[..., 3:]) + glow[..., :3] * glow[..., 3:], 0, 1))


def pictures(maps: Mapping[Head, Tensor], image: Image) -> Figure:
    rows, columns = _grid(len(maps))
    figure = _figure(3 * columns, 3.25 * rows)
    for number, (head, weights) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(rows, columns, number, xticks=[], yticks=[])
        _show(axes, _overlaid(weights, image))
        axes.set_title(f"Head {head}", fontsize=10, loc="left")
    return figure


def heat_maps(maps: Mapping[Head, Tensor], queries: Sequence[Token], keys: Sequence[Token]) -> Figure:
    rows, columns = _grid(len(maps))
    width, height = (1.6 + 0.16 * min(max(len(side), 10), MOST_LABELS) for side in (keys, queries))
    figure = _figure(columns * width + 0.8, rows * height)
    from matplotlib import font_manager

    fonts = [name for name in _FONTS if name in font_manager.get_font_names()]  # each fills the gaps of those before
    for number, (head, weights) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        image = _show(axes, weights)
        axes.set_title(f"Head {head}", fontsize=10, loc="left")
        for axis, tokens, rotation in ((axes.yaxis, queries, 0), (axes.xaxis, keys, 90)):
            if len(tokens) <= MOST_LABELS:
                labels = [_printable(token.label) for token in tokens]
                axis.set_ticks(range(len(tokens)), labels, rotation=rotation, fontfamily=fonts, parse_math=False)
    figure.colorbar(image, ax=figure.axes, shrink=0.5 / rows, label="weight")
    return figure


def _printable(label: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in label.strip(" ") or "␣")


def overview(kind: str, layers: Iterable[tuple[int, Tensor]], picture: Image | None) -> Figure:
    """One picture of all heads. A long text's cells are merged, each showing the largest weight in it."""

    def thumbnails(weights: Tensor) -> Sequence[Tensor]:
        if picture:
            return [_overlaid(each, picture)[::2, ::2].float() for each in weights]
        is_long = max(weights.shape[1:]) > THUMBNAIL
        return list(torch.nn.functional.adaptive_max_pool2d(weights, (THUMBNAIL, THUMBNAIL)) if is_long else weights)

    small = {layer: thumbnails(weights) for layer, weights in layers}
    heads = max(map(len, small.values()))
    figure = _figure(1.6 + 0.7 * heads, 0.9 + 0.7 * len(small))
    axes = figure.add_subplot()
    for row, maps in enumerate(small.values()):
        for head, weights in enumerate(maps):
            image = _show(axes, weights)
            image.set_extent((head - 0.46, head + 0.46, row + 0.46, row - 0.46))
    axes.set(xlim=(-0.5, heads - 0.5), ylim=(len(small) - 0.5, -0.5), xlabel="head", ylabel="layer")
    axes.set_xticks(range(heads))
    axes.set_yticks(range(len(small)), map(str, small))
    axes.set_title(f"{kind.capitalize()} attention", fontsize=10, loc="left")
    if not picture:
        figure.colorbar(image, shrink=0.5, label="weight")
    return figure


def save(figure: Figure, file: BinaryIO, format: str) -> None:
    figure.savefig(file, format=format, dpi=160)
