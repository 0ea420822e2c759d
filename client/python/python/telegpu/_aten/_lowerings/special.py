"""Special functions that the engine lacks. They are computed in f64, to about ten digits."""

from __future__ import annotations

import math

from numpy.polynomial import Polynomial

from ... import _ops
from ..._ops import exp, log, op, sqrt, where
from ..._tensor import Tensor
from .elementwise import elementwise
from .table import full, lowers

# The asymptotic series are used only from here on, and a recurrence leads there.
_SHIFT = 10


@elementwise("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    """Far out, 1 - erf(x) has no digits left, and Laplace's continued fraction converges quickly."""
    x = x._cast("f64")
    fraction = x
    for depth in range(24, 0, -1):
        fraction = x + depth / 2 / fraction
    return where(x > 3, 1 / fraction / math.sqrt(math.pi), exp(x * x) * (1 - _ops.erf(x)))


@elementwise("erfc")
def erfc(x: Tensor) -> Tensor:
    x = x._cast("f64")
    return where(x > 3, exp(-x * x) * erfcx(x), 1 - _ops.erf(x))


@elementwise("special_ndtri")
def ndtri(chance: Tensor) -> Tensor:
    """Newton's method on the logarithm of the nearer tail, which keeps its digits however small that is."""
    chance = chance._cast("f64")
    tail = log(2 * _ops.minimum(chance, 1 - chance))
    root = sqrt(-tail)
    for _ in range(6):
        scaled = erfcx(root)
        root = root + (log(scaled) - root * root - tail) * scaled * (math.sqrt(math.pi) / 2)
    return where(tail == -math.inf, math.inf, root) * where(chance < 0.5, -math.sqrt(2), math.sqrt(2))


@elementwise("erfinv")
def erfinv(x: Tensor) -> Tensor:
    """Newton's method, from Winitzki's approximation."""
    x = x._cast("f64")
    logarithm = op("Log1p", -x * x)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    root = sqrt(sqrt(middle * middle - logarithm / 0.147) - middle) * op("Sign", x)
    for _ in range(3):
        root = root - (_ops.erf(root) - x) * exp(root * root) * (math.sqrt(math.pi) / 2)
    return where(abs(x) == 1, x * math.inf, root)


@lowers("frexp.Tensor")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm may be off by one beside a power of two. Two halves of the exponent keep each factor finite."""
    x = x._cast("f64")
    is_plain = (x != 0) & (abs(x) < math.inf)
    guess = where(is_plain, _ops.floor(log(abs(x)) / math.log(2)) + 1, 0)
    half = _ops.floor(guess / 2)
    fraction = x * 2.0**-half * 2.0 ** (half - guess)
    error = where(is_plain, (abs(fraction) >= 1)._cast("f64") - (abs(fraction) < 0.5)._cast("f64"), 0)
    return fraction * 2.0**-error, guess + error


@elementwise("lgamma")
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series, and the reflection formula below one half."""
    x = x._cast("f64")
    near = where(x < 0.5, 1 - x, x)
    far = near + _SHIFT
    inverse = 1 / (far * far)
    tail = (1 / 12 - inverse * (1 / 360 - inverse * (1 / 1260 - inverse / 1680))) / far
    result = (far - 0.5) * log(far) - far + math.log(2 * math.pi) / 2 + tail
    for step in range(_SHIFT):
        result = result - log(near + step)
    reflected = log(math.pi / abs(_ops.sin(math.pi * (x - op("Round", x))))) - result
    return where(abs(x) == math.inf, math.inf, where(x < 0.5, reflected, result))


@elementwise("digamma")
def digamma(x: Tensor) -> Tensor:
    x = x._cast("f64")
    near = where(x < 0, 1 - x, x)
    far = near + _SHIFT
    inverse = 1 / (far * far)
    result = log(far) - 0.5 / far - inverse * (1 / 12 - inverse * (1 / 120 - inverse * (1 / 252 - inverse / 240)))
    for step in range(_SHIFT):
        result = result - 1 / (near + step)
    fraction = x - op("Round", x)
    return where(x < 0, where(fraction == 0, math.nan, result - math.pi / op("Tan", math.pi * fraction)), result)


def _zeta(power: int, start: Tensor) -> Tensor:
    """Hurwitz's function for a start that is not negative, by the formula of Euler and Maclaurin."""
    far = start + 2 * _SHIFT
    result = far ** (1 - power) / (power - 1) + far**-power / 2
    term = power * far ** (-power - 1)
    for turn, divisor in enumerate([12, -720, 30_240, -1_209_600], 1):
        result = result + term / divisor
        term = term * ((power + 2 * turn - 1) * (power + 2 * turn)) / (far * far)
    for step in range(2 * _SHIFT):
        result = result + (start + step) ** -power
    return result


@lowers("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    x = x._cast("f64")
    if order == 0:
        return digamma(x)
    factor = (-1) ** (order + 1) * math.factorial(order)
    right = factor * _zeta(order + 1, where(x < 0, 1 - x, x))
    # The reflection formula has a derivative of the cotangent, which is a polynomial in the cotangent.
    polynomial = Polynomial([0, 1])
    for _ in range(order):
        polynomial = -polynomial.deriv() * Polynomial([1, 0, 1])
    cotangent = 1 / op("Tan", math.pi * (x - op("Round", x)))
    derivative = full((), float(polynomial.coef[-1]), "f64")
    for coefficient in polynomial.coef[-2::-1]:
        derivative = derivative * cotangent + float(coefficient)
    return where(x < 0, (-1) ** order * right - math.pi ** (order + 1) * derivative, right)


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """The modified Bessel function times exp(-|x|), from its power series, or far out from its asymptotic one."""
    x = x._cast("f64")
    near = far = full((), 1, "f64")
    for turn in range(32, 0, -1):
        near = 1 + near * (x * x) / (4 * turn * (turn + order))
    for turn in range(12, 0, -1):
        far = 1 + far * ((2 * turn - 1) ** 2 - 4 * order**2) / (8 * turn * abs(x))
    result = where(abs(x) < 15, near * (abs(x) / 2) ** order * exp(-abs(x)), far / sqrt(2 * math.pi * abs(x)))
    return result * op("Sign", x) if order else result


elementwise("special_i0e")(lambda x: _scaled_bessel(0, x))
elementwise("special_i1e")(lambda x: _scaled_bessel(1, x))
elementwise("i0 special_modified_bessel_i0")(lambda x: _scaled_bessel(0, x) * exp(abs(x._cast("f64"))))
elementwise("special_i1 special_modified_bessel_i1")(lambda x: _scaled_bessel(1, x) * exp(abs(x._cast("f64"))))
elementwise("special_spherical_bessel_j0")(lambda x: where(x == 0, 1, where(abs(x) == math.inf, 0, _ops.sin(x) / x)))
