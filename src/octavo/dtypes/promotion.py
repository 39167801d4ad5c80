"""The dtype in which two dtypes meet: the smallest that holds every value of both."""

from functools import cache
from typing import Any

from octavo.dtypes import dtype as types
from octavo.dtypes.dtype import DTYPES, DType, as_dtype
from octavo.errors import InvalidTypeError

_WIDER = (types.int8, types.int16, types.int32, types.int64, types.float16, types.float32)


def promote_types(a: Any, b: Any) -> DType:
    """Follow NumPy 2, except that uint64 with a signed integer is an error.

    A quantized type with any other gives float32.
    """
    return promoted(as_dtype(a), as_dtype(b))


def promoted(a: DType, b: DType) -> DType:
    return a if a is b else _promoted(a.name, b.name)


@cache
def _promoted(first: str, second: str) -> DType:
    a, b = DTYPES[first], DTYPES[second]
    if a.is_quantized or b.is_quantized:
        return types.float32
    real = a.is_floating_point or b.is_floating_point
    for candidate in (a, b, *_WIDER):
        if candidate.is_floating_point == real and holds(candidate, a) and holds(candidate, b):
            return candidate
    if real:
        return types.float64
    raise InvalidTypeError(
        f"no integer type holds both {a.name} and {b.name}; convert one of them with .astype()"
    )


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every finite value of one type is a value of another."""
    in_range = wide.min <= narrow.min and narrow.max <= wide.max
    return in_range and wide.digits >= narrow.digits and wide.tiny <= narrow.tiny
