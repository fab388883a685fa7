"""Ways to attend at less than the cost of every pair. One goes in `Attention(pattern=...)`."""

from regard.errors import RegardError
from regard.spec.model import Pattern, Role
from regard.spec.part import Count, Index, Size


class Window(Pattern):
    """A causal query sees `size` tokens, itself included. Any other sees `size // 2` on each side as well as itself.

    With `dilation`, those are so many places apart. The first `global_tokens` of a sequence see all, and all see
    them (Beltagy et al., 2020).
    """

    size: Count
    dilation: Count = 1
    global_tokens: Index = 0

    def check(self) -> None:
        if self.dilation > 1 and self.global_tokens:
            raise RegardError("Global tokens go with a window that is not dilated. Put the two in different layers.")


class Blocks(Pattern):
    """A query sees its own block of tokens, and apart from that the mean key and value of each block."""

    size: Count
    summaries: bool = True


class Linformer(Pattern):
    """Keys and values are projected along the sequence, from up to `length` to `rank` (Wang et al., 2020)."""

    rank: Size
    length: Size

    @property
    def longest(self) -> int:
        return self.length

    @property
    def takes_bias(self) -> bool:
        return False

    def check_role(self, role: Role) -> None:
        super().check_role(role)
        if role == "decoder":
            raise RegardError("Linformer mixes later keys with earlier ones, so it cannot be causal. Use an encoder.")


class Performer(Pattern):
    """The softmax is estimated from positive random features (Choromanski et al., 2021)."""

    features: Size
    seed: Index = 0

    @property
    def takes_bias(self) -> bool:
        return False


class Bottleneck(Pattern):
    """In place of cross-attention: all that the decoder sees is the source's last state (Cho et al., 2014)."""

    def check_role(self, role: Role) -> None:
        if role != "cross":
            raise RegardError("A bottleneck lies between an encoder and a decoder. Give it to a layer's `cross`.")
