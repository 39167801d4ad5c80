"""float32 functions that need float64 on the way, and are then rounded correctly almost always."""

import math

from octavo.jit.math import clamp, floor, fma, polynomial, round_even
from octavo.jit.values import F32, F64, I64, Vec

# The first 224 bits of 1 / pi. A piece of 28 of them times a float32 is exact in float64.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5
_PIECES = [(_INVERSE_PI >> 224 - end) % 2**28 / 2**end for end in range(28, 225, 28)]
# Adding this rounds a float64 to a whole number, which then sits in the low bits.
_ROUNDER = 1.5 * 2**52

_SIN_PI = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]
_LOG2 = [2 / math.log(2) / (2 * n + 1) for n in range(8)]
_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(10)]


def sin(x: Vec) -> Vec:
    return x.equals(0.0).select(x, _sine(x, 0.0).cast(F32))


def cos(x: Vec) -> Vec:
    return _sine(x, 0.5).cast(F32)


def tan(x: Vec) -> Vec:
    return x.equals(0.0).select(x, (_sine(x, 0.0) / _sine(x, 0.5)).cast(F32))


def power(x: Vec, y: Vec) -> Vec:
    """Raise to a power, with the special cases of C's `powf`."""
    size = _exp2(y.cast(F64) * _log2(abs(x).cast(F64))).cast(F32)
    is_whole = round_even(y).equals(y)
    is_odd = is_whole & round_even(y * 0.5).differs(y * 0.5)
    size = (y.equals(0.0) | x.equals(1.0) | (x.equals(-1.0) & is_whole)).select(1.0, size)
    is_complex = (x < 0.0) & (x > -math.inf) & ~is_whole
    return is_complex.select(math.nan, is_odd.select(size.apply("copysign", x), size))


def remainder(x: Vec, y: Vec) -> Vec:
    """C's fmod, exactly. Each round takes up to 27 bits of the quotient, so one is usual."""
    b, divisor = x.b, abs(y).cast(F64)
    rest = b.variable(((abs(x) < math.inf) & (divisor > 0)).select(abs(x).cast(F64), math.nan))
    with b.loop() as proceed_if:
        left = rest.value
        proceed_if((left >= divisor).bits().differs(0))
        spare = (left.view(I64) - divisor.view(I64) - (26 << 52)).at_least(0) & (2047 << 52)
        step = (divisor.view(I64) + spare).view(F64)
        rest.value = (left >= divisor).select(left - floor(left / step) * step, left)
    return rest.value.cast(F32).apply("copysign", x)


def _sine(x: Vec, shift: float) -> Vec:
    """Return sin(x + shift * pi), from the angle in half turns as the sum of two parts."""
    b, wide, is_large = x.b, x.cast(F64), abs(x) > 2.0**16
    high, low = b.variable(wide * _PIECES[0]), b.variable(wide * sum(_PIECES[1:]))
    name = f"llvm.vector.reduce.or.{is_large.suffix}"
    any_large = Vec(b, b.intrinsic(name, "i1", [is_large.typed]), is_large.dtype)
    with b.when(any_large, rarely=True):
        total = _without_turns(high.value)
        for piece in _PIECES[1:]:
            total = _without_turns(total + _without_turns(wide * piece))
        high.value, low.value = is_large.select(total, high.value), is_large.select(0.0, low.value)
    rounded = (high.value + shift) + _ROUNDER
    rest = (high.value - (rounded - _ROUNDER)) + shift + low.value
    size = rest * polynomial(rest * rest, _SIN_PI)
    return (size.view(I64) ^ rounded.view(I64) << 63).view(F64)


def _without_turns(half_turns: Vec) -> Vec:
    return half_turns - 2.0 * round_even(half_turns * 0.5)


def _log2(x: Vec) -> Vec:
    """For a widened float32 that is not negative, and so is never subnormal."""
    exponent = (x.view(I64) - x.b.constant(math.sqrt(0.5), F64).view(I64)) >> 52
    mantissa = (x.view(I64) - (exponent << 52)).view(F64)
    whole = (exponent + x.b.constant(_ROUNDER, F64).view(I64)).view(F64) - _ROUNDER
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    result = fma(ratio, polynomial(ratio * ratio, _LOG2), whole)
    return x.equals(0.0).select(-math.inf, (x < math.inf).select(result, x))


def _exp2(x: Vec) -> Vec:
    x = clamp(x, -200.0, 200.0)
    rounded = x + (_ROUNDER + 1023)
    power = (rounded.view(I64) << 52).view(F64)
    return polynomial(x - (rounded - (_ROUNDER + 1023)), _EXP2) * power
