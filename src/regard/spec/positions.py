"""The ways in which a stack can tell where a token stands."""

from regard.errors import RegardError
from regard.spec.part import Count, Index, Part, Positive, Size


class Positions(Part):
    """No positions at all, and the base of every kind."""

    @property
    def kinds(self) -> tuple[Positions, ...]:
        return (self,)

    @property
    def longest(self) -> int | None:
        """The most tokens that it can place, if there is a limit."""
        return None


class Combined(Positions):
    """Several kinds at once, each acting in its own way: on the embeddings, on queries and keys, or on the scores."""

    parts: tuple[Positions, ...]

    @property
    def kinds(self) -> tuple[Positions, ...]:
        return tuple(kind for part in self.parts for kind in part.kinds)

    def check(self) -> None:
        alike: dict[type, type] = {Sinusoidal: Learned, Alibi: Relative}
        ways = [alike.get(type(kind), type(kind)) for kind in self.kinds]
        if not ways or len(set(ways)) < len(ways):
            raise RegardError("Combined positions need at least one part, and no two that act in the same way.")


class Sinusoidal(Positions):
    """Fixed waves added to the embeddings (Vaswani et al., 2017)."""

    base: Positive = 10_000.0
    interleaved: bool = True  # sines in even channels and cosines in odd ones; else all the sines come first
    first: Index = 0  # the position of a sequence's first token


class Learned(Positions):
    """A trained vector for each position, added to the embeddings."""

    length: Size

    @property
    def longest(self) -> int:
        return self.length


class Relative(Positions):
    """A trained bias for each head and bucket of distance, shared by all layers (Raffel et al., 2020)."""

    buckets: Size = 32
    max_distance: Size = 128
    heads: Size | None = None  # in the table, if layers pick theirs with `bias_rows`

    def check(self) -> None:
        if self.buckets < 4 or self.max_distance <= self.buckets // 2:
            raise RegardError("Relative positions need 4 buckets or more, and a max_distance above half that number.")


class Alibi(Positions):
    """Each head's scores fall in proportion to distance, at its own fixed slope (Press et al., 2022)."""

    length: Size = 32_768  # of the table of distances
    heads: Size | None = None  # in the table, if layers pick theirs with `bias_rows`

    @property
    def longest(self) -> int:
        return self.length


class RotaryScaling(Part):
    """Stretches rotary positions over a context `factor` times as long."""

    factor: Positive


class LinearScaling(RotaryScaling):
    """Slows every wave alike (Chen et al., 2023)."""


class Llama3Scaling(RotaryScaling):
    """Slows the waves that turn under `low` times in the original length, and blends up to `high` turns."""

    original_length: Count
    low: Positive = 1.0
    high: Positive = 4.0

    def check(self) -> None:
        if self.low >= self.high:
            raise RegardError(f"Rotary scaling needs low ({self.low}) to be under high ({self.high}).")


class YarnScaling(RotaryScaling):
    """Blends by channel between `slow` and `fast` turns, and sharpens attention (Peng et al., 2023)."""

    original_length: Count
    slow: Positive = 1.0
    fast: Positive = 32.0
    amplitude: Positive | None = None  # by default 1 + ln(factor) / 10


class Rotary(Positions):
    """Turns pairs of channels of queries and keys by their position (Su et al., 2021)."""

    base: Positive = 10_000.0
    scaling: RotaryScaling | None = None
    channels: Size | None = None  # of each head that turn, if not all: those of the first pairs
    interleaved: bool = False  # pairs are channels 2i and 2i + 1; else i and i + head_size / 2

    def check(self) -> None:
        if self.channels and (self.channels % 2 or isinstance(self.scaling, YarnScaling)):
            raise RegardError("Rotary positions on part of a head need an even number of channels, and no YaRN.")
