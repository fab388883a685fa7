"""The exponential and the activations, on vectors, to within a few units of float32's last place."""

import math

from regard.kernels.cpu.kernel import inline
from regard.kernels.cpu.vector import Vector, absolute, fma, low_bits_as_exponent, maximum, minimum, where_at_least

_NAMES = None, "relu", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "tanh"
ACTIVATIONS = {name: number for number, name in enumerate(_NAMES)}
IDENTITY, RELU, GELU, GELU_TANH, GELU_SIGMOID, SILU, TANH = ACTIVATIONS.values()

LOG2_E = 1.4426950408889634
_NORMAL_PEAK = 1 / math.sqrt(math.tau)
ROUNDER = 1.5 * 2**23  # adding this rounds a float to a whole number, and leaves that number in its low bits


@inline
def exp2(x: Vector) -> Vector:
    """Two to the power x, for x up to 127. Exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(-127.0, x)
    biased = x + (ROUNDER + 127)
    part = x - (biased - (ROUNDER + 127))
    # A minimax fit on [-0.5, 0.5], with relative error 1e-7.
    power = fma(fma(part, 0.0013264742262566812, 0.009671517975507162), part, 0.05550733756519127)
    power = fma(fma(fma(power, part, 0.24022242004587552), part, 0.693146977559229), part, 1.0)
    return power * low_bits_as_exponent(biased)


@inline
def _rough_parts(x: Vector) -> tuple[Vector, Vector]:
    x = maximum(-127.0, x)
    biased = x + (ROUNDER + 127)
    part = x - (biased - (ROUNDER + 127))
    return fma(fma(fma(part, 0.0551716681, 0.2426111221), part, 0.6932609854), part, 0.9999280735), biased


@inline
def rough_exp2(x: Vector) -> Vector:
    """The same to one part in ten thousand, for a result that is about to be rounded."""
    power, biased = _rough_parts(x)
    return power * low_bits_as_exponent(biased)


@inline
def add_rough_exp2(x: Vector, total: Vector) -> Vector:
    power, biased = _rough_parts(x)
    return fma(power, low_bits_as_exponent(biased), total)


@inline
def rough_gelu(x: Vector) -> Vector:
    """To within 3e-4, by a minimax fit of what it lacks of a ReLU."""
    size = minimum(3.75, absolute(x))
    lack = fma(fma(fma(size, 0.000970329352, -0.0141701595), size, 0.0791131753), size, -0.193687214)
    lack = fma(fma(fma(lack, size, 0.110409818), size, 0.351796829), size, -0.492977777)
    return fma(lack, size, maximum(0.0, x))


@inline
def _tail(size: Vector) -> Vector:
    """Phi(-size), from a minimax fit of its logarithm on [0, 6]. GELU's absolute error is then under 2e-7."""
    tail = fma(fma(size, 2.503476961324136e-05, -0.0006991690654744032), size, 0.007853816965568139)
    tail = fma(fma(tail, size, -0.05307033890550114), size, -0.45901404359429604)
    return exp2(fma(fma(tail, size, -1.1511288488319442), size, -0.9999995473246971))


@inline
def activate(x: Vector, activation: int) -> Vector:
    if activation == IDENTITY:
        return x
    if activation == RELU:
        return maximum(0.0, x)
    if activation == GELU:
        size = minimum(6.0, absolute(x))
        return maximum(0.0, x) - size * _tail(size)
    sigmoid = _sigmoid(x, activation)
    return fma(sigmoid, 2.0, -1.0) if activation == TANH else x * sigmoid


@inline
def slope(x: Vector, activation: int) -> Vector:
    """The derivative of `activate`."""
    if activation == IDENTITY:
        return where_at_least(x, -math.inf, 1.0)
    if activation == RELU:
        return 1.0 - where_at_least(0.0, x, 1.0)
    if activation == GELU:
        size = minimum(6.0, absolute(x))
        below = _tail(size) - size * _NORMAL_PEAK * exp2(size * size * (-0.5 * LOG2_E))  # the slope at -size
        return below + where_at_least(x, 0.0, fma(below, -2.0, 1.0))
    sigmoid = _sigmoid(x, activation)
    change = sigmoid * (1.0 - sigmoid) * fma(x * (3 * _cubic(activation)), x, 1.0) * _steepness(activation)
    return change * 2.0 if activation == TANH else fma(x, change, sigmoid)


@inline
def _sigmoid(x: Vector, activation: int) -> Vector:
    """The other activations are made of this, since (1 + tanh(u)) / 2 = sigmoid(2u)."""
    gate = x * fma(x * _cubic(activation), x, 1.0) * (-LOG2_E * _steepness(activation))  # x * x could overflow
    return 1.0 / (exp2(minimum(126.0, gate)) + 1.0)


@inline
def _steepness(activation: int) -> float:
    if activation == GELU_TANH:
        return 4 * _NORMAL_PEAK
    return 2.0 if activation == TANH else 1.702 if activation == GELU_SIGMOID else 1.0


@inline
def _cubic(activation: int) -> float:
    return 0.044715 if activation == GELU_TANH else 0.0
