"""What an encoder can read in place of token ids."""

from regard.errors import RegardError
from regard.spec.part import Part, Side, Size


class Inputs(Part):
    """The base of every kind."""


class Vectors(Inputs):
    """A sequence of plain numeric vectors, `[length, size]`, each projected to the model's width."""

    size: Size


class Patches(Inputs):
    """A square image, `[channels, side, side]`, as a class token and then its patches (Dosovitskiy et al., 2021)."""

    side: Side
    patch: Size
    channels: Size = 3
    bias: bool = True

    @property
    def length(self) -> int:
        return 1 + (self.side // self.patch) ** 2

    def check(self) -> None:
        if self.patch > self.side:
            raise RegardError(f"A patch of {self.patch} pixels does not fit in an image of {self.side}.")


class Frames(Inputs):
    """A spectrogram, `[frames, bins]`, through two convolutions that leave half as many (Radford et al., 2023)."""

    bins: Size
