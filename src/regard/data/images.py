"""From an image as people save it to the numbers that a model reads."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from regard.errors import RegardError
from regard.spec import Patches, Picture

try:
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
except ModuleNotFoundError:
    raise RegardError("Images need Pillow. Install it with: pip install 'regard[images]'") from None

MAX_PIXELS = 80_000_000
MAX_RESIZED = 1 << 24  # pixels. A long, thin image is cut before it is resized, since it could grow without bound
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some others run a program to be read

type Source = os.PathLike[str] | Image.Image | IO[bytes]
type Pixels = NDArray[np.uint8]  # [side, side, channels]


def is_image(value: object) -> bool:
    return isinstance(value, os.PathLike | Image.Image)


def blank() -> Image.Image:
    return Image.new("RGB", (1, 1))


def read_pixels(
    source: Source, patches: Patches, picture: Picture, name: str | None = None, most_pixels: int | None = None
) -> Pixels:
    """Upright, on white where it is transparent, and resized as the checkpoint says."""
    if patches.channels not in (1, 3):
        raise RegardError(f"An image has 1 or 3 channels, and this model reads {patches.channels}.")
    given, most = Path(source) if isinstance(source, os.PathLike) else source, most_pixels or MAX_PIXELS
    name = name or str(given if isinstance(given, Path) else getattr(given, "filename", "") or "An image")
    try:
        with nullcontext(given) if isinstance(given, Image.Image) else Image.open(given, formats=FORMATS) as image:
            if image.width * image.height > most:  # known from the header, before anything is decoded
                raise Image.DecompressionBombError
            if not image.width * image.height:
                raise ValueError("it has no pixels")
            resized = _resized(_plain(image, "RGB" if patches.channels == 3 else "L"), patches.side, picture)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise RegardError(f"{name} is over the limit of {most:,} pixels. Shrink it.") from None
    except UnidentifiedImageError:
        raise RegardError(f"{name} is damaged, or not an image in one of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RegardError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return np.asarray(resized).reshape(patches.side, patches.side, -1)


def _plain(image: Image.Image, mode: str) -> Image.Image:
    """Each of these steps would copy the image even if it had nothing to do."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    image = _opaque(image)
    return image if image.mode == mode else image.convert(mode)


def _opaque(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16 bits to white, and show whatever colour lies under transparency."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        is_wide = image.mode.startswith("I;16") or values.max() > 255
        white = 65_535 if is_wide else 1 if image.mode == "F" and values.max() <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _resized(image: Image.Image, side: int, picture: Picture) -> Image.Image:
    resample = Image.Resampling[picture.resample.upper()]
    if picture.shortest is None:
        return image.resize((side, side), resample)
    width, height = (picture.shortest * length // min(image.size) for length in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    if width * height <= MAX_RESIZED:
        return image.resize((width, height), resample).crop((left, top, left + side, top + side))
    across, down = image.width / width, image.height / height
    box = max(0, left) * across, max(0, top) * down, min(width, left + side) * across, min(height, top + side) * down
    return image.resize((side, side), resample, box)


def normalised(pixels: Pixels, picture: Picture) -> NDArray[np.float32]:
    """`[channels, side, side]`."""
    mean, spread = (np.array(values, np.float32)[:, None, None] for values in (picture.mean, picture.spread))
    if not {len(mean), len(spread)} <= {1, pixels.shape[2]}:
        raise RegardError(f"The model's image settings are not for {pixels.shape[2]} channels.")
    scaled = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) * np.float32(picture.scale)
    return np.asarray((scaled - mean) / spread, np.float32)
