"""The machine code of each element-wise operation. NaN passes through all, and infinity gives the limit."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from gated_kernel.codegen import ir, vectors
from gated_kernel.codegen.control import for_range
from gated_kernel.codegen.ir import select
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.vectors import Float, Floats, Vector

# Adding this leaves a small number's nearest integer in a float's lowest bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts, of which the first times any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Highest power first, for (exp(r) - 1 - r) / r^2 where |r| <= ln(2) / 2.
_CURVE = (
    np.polynomial.Chebyshev.interpolate(
        np.polynomial.Polynomial([1 / math.factorial(n + 2) for n in range(12)]), 4, [-0.35, 0.35]
    )
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .tolist()
)


def _clamped(x: Vector, low: float, high: float) -> Vector:
    x = select(x.compare("olt", low), low, x)
    return select(x.compare("ogt", high), high, x)


def _exponential(x: Vector, shift: int = 0) -> tuple[Vector, Vector]:
    """Return 2^(n + shift) and p, where exp(x) = 2^n (1 + p). A power out of range is 0 or infinity."""
    rounder = _ROUNDER + 127 + shift
    rounded = x * (1 / math.log(2)) + rounder
    n = rounded - rounder
    r = n * -_LN2_HIGH + x
    r = n * -_LN2_LOW + r
    curve = functools.reduce(
        lambda total, factor: total * r + factor, _CURVE[1:], vectors.as_vector(_CURVE[0])
    )
    words = f"<{ir.lanes()} x i32>"
    bits = Vector.of(f"bitcast {rounded.typed} to {words}")
    bits = Vector.of(f"shl {words} {bits}, splat (i32 23)")
    return Vector.of(f"bitcast {words} {bits} to {Vector.type()}"), r * r * curve + r


def _exp(x: Vector) -> Vector:
    half, p = _exponential(_clamped(x, -87.4, 89.5), shift=-1)
    return half * (p * 2 + 2)


def _expm1(x: Vector, limit: float = 88.3) -> Vector:
    power, p = _exponential(_clamped(x, -20, limit))
    return power * p + (power - 1)


def _sigmoid(x: Vector) -> Vector:
    power, p = _exponential(_clamped(-x, -20, 88.8))
    return 1 / (power * (p + 1) + 1)


def _tanh(x: Vector) -> Vector:
    grown = _expm1(x + x, 20)
    return grown / (grown + 2)


def _truth(how: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: select(a.compare(how, b), 1, 0)


@routine
def _each_lane(a: Floats, b: Floats, *, name: str, arity: int) -> None:
    for lane in for_range(ir.lanes()):
        given = [Float.of(f"load float, {(x + lane).typed}") for x in (a, b)[:arity]]
        ir.emit(f"store {ir.call(name, Float, *given).typed}, {(a + lane).typed}")


def _from_libm(name: str, *arguments: Vector) -> Vector:
    """Functions that few cells use are C's own, a lane at a time."""
    places = [Floats.local(ir.lanes()) for _ in arguments]
    for place, argument in zip(places, arguments, strict=True):
        place.store(argument)
    _each_lane(places[0], places[-1], name=f"{name}f", arity=len(arguments))
    return places[0].load()


# Truth is 1 and falsehood 0.
OPERATIONS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "exp": _exp,
    "expm1": lambda x: select(x.compare("ogt", 88), _exp(x), _expm1(x)),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "relu": lambda x: select(x.compare("olt", 0), 0, x),
    "less": _truth("olt"),
    "less_equal": _truth("ole"),
    "equal": _truth("oeq"),
    "where": lambda condition, a, b: select(condition.compare("une", 0), a, b),
    "spread": lambda x: x,
    "stop_gradient": lambda x: x,
    **{n: functools.partial(_from_libm, n) for n in ("log", "log1p", "erf", "erfc", "sin", "cos", "pow")},
}
