"""The inverse trigonometric functions in float32, each within four units in the last place."""

import math

from octavo.jit.math import fma, polynomial
from octavo.jit.values import Vec

# A Chebyshev fit of (atan(t) / t - 1) / t**2, in t**2 from 0 to 1.
_ATAN = (
    *(-0.333333317, 0.199997393, -0.142785687, 0.110337641, -0.0865688042),
    *(0.0625016943, -0.0358715389, 0.0135077714, -0.0023869973),
)


def atan(x: Vec) -> Vec:
    return _angle(abs(x), x.b.constant(1, x.dtype, x.lanes)).apply("copysign", x)


def asin(x: Vec) -> Vec:
    return _angle(abs(x), _other_side(x)).apply("copysign", x)


def acos(x: Vec) -> Vec:
    angle = _angle(_other_side(x), abs(x))
    return (x < 0).select(math.pi - angle, angle)


def _other_side(x: Vec) -> Vec:
    return ((1 - x) * (1 + x)).apply("sqrt")


def _angle(rise: Vec, run: Vec) -> Vec:
    """Return atan(rise / run), for sides that are not negative."""
    is_steep = rise > run
    t = is_steep.select(run, rise) / is_steep.select(rise, run)
    angle = fma(t * (t * t), polynomial(t * t, _ATAN), t)
    return is_steep.select(math.pi / 2 - angle, angle)
