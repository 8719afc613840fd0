"""The element-wise stages, each with its forward and its backward for one piece of a tile.

A class here serves the stage of the same name in `normswap.spec`. `S` is that stage, `numbers`
holds its float fields (`None` for one at its default), and `operand` is a piece of its operand.
`backward` takes the gradient of the stage's result, and returns those of `value` and of `operand`.
"""

import triton.language as tl

from normswap.kernels.jit import helper
from normswap.kernels.numerics import activate, activation_gradient, number, rounded, sigmoid


@helper
def scaled(value, factor, K: tl.constexpr):
    return value if factor is None else value * number(factor, K)


@helper
def shifted(value, offset, K: tl.constexpr):
    return value if offset is None else value + number(offset, K)


class Round:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        # Gradients are more exact without it.
        return value if K.backward else rounded(value, S.dtype)

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return dy, dy


class RoundBeforeRelu:
    """A `Round` that the backward repeats, so that it masks just where the forward gave zero."""

    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return rounded(value, S.dtype)

    backward = Round.backward


class Add:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return value + rounded(scaled(operand, numbers.factor, K), S.rounding)

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return dy, scaled(dy, numbers.factor, K)


class Multiply:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return value * rounded(shifted(operand, numbers.offset, K), S.rounding)

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return dy * rounded(shifted(operand, numbers.offset, K), S.rounding), dy * value


class Times:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return value * number(numbers.factor, K)

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return dy * number(numbers.factor, K), dy


class Activate:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        result, _slope = activate(value, S.function, K.precise)
        return result

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        _result, slope = activate(value, S.function, K.precise)
        return activation_gradient(dy, value, slope, S.function), dy


class Gate:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        factor, _slope = activate(operand, S.function, K.precise)
        return value * factor

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        factor, slope = activate(operand, S.function, K.precise)
        return dy * factor, activation_gradient(dy * value, operand, slope, S.function)


class GateInput:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return operand * sigmoid(value, K.precise)

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        s = sigmoid(value, K.precise)
        return dy * operand * s * (1 - s), dy * s


@helper
def keep_factor(bits, numbers, K: tl.constexpr):
    threshold = (tl.full((1, 1), numbers.probability, tl.float64) * 1073741824.0).to(tl.int32)
    return tl.where(bits >= threshold, number(numbers.keep_scale, K), 0.0)


class Dropout:
    @helper
    def forward(value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return value * keep_factor(operand, numbers, K)

    @helper
    def backward(dy, value, operand, numbers, S: tl.constexpr, K: tl.constexpr):
        return dy * keep_factor(operand, numbers, K), dy


@helper
def rotate_half(pieces, S: tl.constexpr, K: tl.constexpr):
    """(a, b) to (-b, a). Both lie in one thread's registers, so this moves no data."""
    rotated = ()
    for i in tl.static_range(S.rotary_dim // K.run):
        if S.pairing == "interleaved":
            a, b = tl.split(tl.reshape(pieces[i], (K.rows, K.columns // 2, 2)))
            piece = tl.reshape(tl.join(-b, a), (K.rows, K.columns))
        elif i < S.rotary_dim // K.run // 2:
            piece = -pieces[i + S.rotary_dim // K.run // 2]
        else:
            piece = pieces[i - S.rotary_dim // K.run // 2]
        rotated += (-piece if S.backwards else piece,)
    return rotated


class Rotate:
    """It mixes a row's pieces, so it takes them all at once."""

    @helper
    def forward(values, cos, sin, S: tl.constexpr, K: tl.constexpr):
        rotated, result = rotate_half(values, S, K), ()
        for i in tl.static_range(K.pieces):
            result += (values[i] * cos[i] + rotated[i] * sin[i] if i < len(cos) else values[i],)
        return result

    @helper
    def backward(dys, cos, sin, S: tl.constexpr, K: tl.constexpr):
        products, result = (), ()
        for i in tl.static_range(len(sin)):
            products += (dys[i] * sin[i],)
        rotated = rotate_half(products, S, K)
        for i in tl.static_range(K.pieces):
            result += (dys[i] * cos[i] - rotated[i] if i < len(cos) else dys[i],)
        return result
