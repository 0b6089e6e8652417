"""The polynomials behind the vector math, fitted when they are first needed.

Each interpolates its function at Chebyshev points, in 60-digit arithmetic. That is within a bit
of the best polynomial of its degree, takes about a millisecond, and leaves no table of digits
that must be taken on trust.
"""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_PRECISE = decimal.Context(prec=60)

PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")
LOG_2 = Decimal(2).ln(_PRECISE)

# The error function is fitted in the variable (x - ERF_CENTRE) / (x + ERF_CENTRE).
ERF_CENTRE = 2


def _series(x: Decimal, denominator: Callable[[int], int]) -> Decimal:
    """The sum of `x**k / denominator(k)`."""
    total, power, k = Decimal(0), Decimal(1), 0
    while abs(term := power / denominator(k)) > Decimal("1e-40"):
        total, power, k = total + term, power * x, k + 1
    return total


def exp_remainder(r: Decimal) -> Decimal:
    """(exp(r) - 1 - r) / r²."""
    return _series(r, lambda k: math.factorial(k + 2))


def log_remainder(square: Decimal) -> Decimal:
    """(log((1 + s) / (1 - s)) - 2s) / s³, as a function of s²."""
    return 2 * _series(square, lambda k: 2 * k + 3)


def sine_remainder(square: Decimal) -> Decimal:
    """(sin(r) - r) / r³, as a function of r²."""
    return -_series(-square, lambda k: math.factorial(2 * k + 3))


def cosine_remainder(square: Decimal) -> Decimal:
    """(cos(r) - 1) / r², as a function of r²."""
    return -_series(-square, lambda k: math.factorial(2 * k + 2))


def erf_remainder(square: Decimal) -> Decimal:
    """(erf(x) - x) / x, as a function of x²."""
    return 2 / PI.sqrt() * _series(-square, lambda k: math.factorial(k) * (2 * k + 1)) - 1


def scaled_erfc(t: Decimal) -> Decimal:
    """exp(x²) erfc(x), as a function of (x - ERF_CENTRE) / (x + ERF_CENTRE)."""
    x = ERF_CENTRE * (1 + t) / (1 - t)
    return (x * x).exp() * (1 - x - x * erf_remainder(x * x))


@functools.cache
def fit(
    function: Callable[[Decimal], Decimal], low: float, high: float, degree: int
) -> tuple[float, ...]:
    """Coefficients, the highest power first, of a polynomial near `function` on an interval."""
    with decimal.localcontext(_PRECISE):
        angles = [math.pi * (k + 0.5) / (degree + 1) for k in range(degree + 1)]
        points = [Decimal((high + low + (high - low) * math.cos(angle)) / 2) for angle in angles]
        differences = [function(point) for point in points]
        for order in range(1, degree + 1):
            for k in range(degree, order - 1, -1):
                rise = differences[k] - differences[k - 1]
                differences[k] = rise / (points[k] - points[k - order])
        # Multiply out Newton's form, from its innermost bracket.
        coefficients = [differences[-1]]
        for point, difference in zip(points[-2::-1], differences[-2::-1], strict=True):
            pairs = zip([*coefficients, difference], [Decimal(0), *coefficients], strict=True)
            coefficients = [raised - point * kept for raised, kept in pairs]
    return tuple(map(float, coefficients))


@functools.cache
def split(number: Decimal, bits: int, count: int) -> tuple[float, ...]:
    """Floats that sum to `number`. All but the last are short, so their multiples are exact."""
    rest = Fraction(number)
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        pieces.append(float(rest // unit * unit))
        rest %= unit
    return (*pieces, float(rest))
