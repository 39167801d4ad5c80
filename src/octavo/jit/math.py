"""float32 functions, built only from operations that round the same way on every target.

The coefficients are minimax fits. Each function is within a few units in the last place, and erf,
which is least exact near zero, within 14.
"""

import math
from collections.abc import Sequence

from octavo.jit.values import F32, I32, Number, Vec

# Adding this rounds a float below 2**22 to a whole number, which then sits in the low bits.
ROUNDER = 1.5 * 2**23
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH

_EXP = (1.0, 0.999999702, 0.499991477, 0.166676372, 0.0418980978, 0.00829028338)
_LOG = (
    *(-0.499999911, 0.333339512, -0.250017524, 0.199620441),
    *(-0.165706024, 0.149184257, -0.143069193, 0.0873258561),
)
_ERF = (
    *(0.0705237016, 0.0373015106, 0.00368048623, -0.00236139214),
    *(-7.93432628e-05, 0.000125068342, -2.28654044e-05, 1.67920041e-06),
)
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967149157, 0.00132647541)
TANH_LIMIT = 10.0
TANH_RATIO = (
    (1.0, 0.133797109, 0.00349402684, 2.05833549e-05, 1.33189006e-08),
    (1.0, 0.467130274, 0.025871044, 0.00032830803, 7.76194838e-07),
)


def fma(x: Vec, y: Number, z: Number) -> Vec:
    """Return x * y + z, rounded once on every vector target."""
    return x.apply("fma", y, z) if x.b.target.has_fma else x * y + z


def clamp(x: Vec, low: float, high: float) -> Vec:
    """Clamp, keeping NaN."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def round_even(x: Vec) -> Vec:
    if x.b.target.has_fma:
        return x.apply("roundeven")
    whole = 2.0**23 if x.dtype == F32 else 2.0**52
    return (abs(x) < whole).select(((abs(x) + whole) - whole).apply("copysign", x), x)


def floor(x: Vec) -> Vec:
    if x.b.target.has_fma:
        return x.apply("floor")
    nearest = round_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def ceil(x: Vec) -> Vec:
    return -floor(-x)


def exp(x: Vec) -> Vec:
    mantissa, rounded = _reduced_exp(clamp(x, -104.0, 89.0))
    power = rounded.view(I32) - x.b.constant(ROUNDER, F32).view(I32)
    half = power >> 1  # In two factors, so that results may overflow or be subnormal.
    return mantissa * ((half + 127) << 23).view(F32) * ((power - half + 127) << 23).view(F32)


def exp_of_negative(x: Vec) -> Vec:
    """Return exp(x) for x <= 0. Tiny results become 0, as subnormal products are slow."""
    rounded = fma(x, 1 / math.log(2), ROUNDER + 127)
    fraction = fma(x, 1 / math.log(2), (ROUNDER + 127) - rounded)
    power = (rounded.view(I32) << 23).view(F32)
    return (x < -66.0).select(0.0, polynomial(fraction, _EXP2) * power)


def log(x: Vec) -> Vec:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).view(I32)
    power = (bits - x.b.constant(math.sqrt(0.5), F32).view(I32)) >> 23
    f = (bits - (power << 23)).view(F32) - 1.0
    exponent = subnormal.select(power - 23, power).cast(F32)
    result = fma(exponent, LN2_HIGH, fma(exponent, LN2_LOW, fma(f * f, polynomial(f, _LOG), f)))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def erf(x: Vec) -> Vec:
    """The polynomial gives 1 - erfc**(1/16). Each 2u - u*u squares 1 - u without forming it, so
    the result is accurate both near 0 and near 1, where GELU's tail needs it."""
    size = abs(x)
    size = (size > 4.0).select(4.0, size)
    even, odd = (polynomial(size * size, _ERF[i::2]) for i in range(2))
    u = size * fma(odd, size, even)
    for _ in range(4):
        u = fma(-u, u, u + u)
    return (u.view(I32) | (x.view(I32) & -(2**31))).view(F32)


def tanh(x: Vec) -> Vec:
    return _odd_ratio(x, TANH_RATIO, TANH_LIMIT)


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total


def _reduced_exp(x: Vec) -> tuple[Vec, Vec]:
    """Return m and n + ROUNDER, such that exp(x) = m * 2**n."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    power = rounded - ROUNDER
    return polynomial(fma(power, -LN2_LOW, fma(power, -LN2_HIGH, x)), _EXP), rounded


def _odd_ratio(x: Vec, ratio: tuple[Sequence[float], Sequence[float]], limit: float) -> Vec:
    """Evaluate a function that tends to ±1. The fit passes 1 before `limit`, so the ends are
    exact."""
    square = x * x
    square = (square > limit * limit).select(limit * limit, square)
    return clamp(x * polynomial(square, ratio[0]) / polynomial(square, ratio[1]), -1.0, 1.0)
