"""The constants of the counter-based generator behind dropout and sampling, which plain ops and kernels share.

A row's seed is `scramble(row * STRIDE + key)`, and an element's draw is the top bits of
`scramble(seed + column * STRIDE)`. Each round of `scramble` is `x = (x ^ x >> shift) * factor`, in 32 bits.
"""

MASK = 0xFFFFFFFF
STRIDE = 0x61C88647  # 2 ** 32 over the square of the golden ratio
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
SPARE_BITS = 8  # the other 24 are exact in a float32
RACE_RANGE = 2**31 + 2**8  # sampling keeps 31 bits, whose share of this is under 1 even in float32


def threshold(rate: float) -> int:
    """Draws below this are dropped."""
    return round(rate * (MASK + 1 >> SPARE_BITS))
