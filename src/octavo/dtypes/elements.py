"""Element types as NumPy dtypes. Narrow types come from ml_dtypes, imported on first use.

Graphs and operators hold every element in whole bytes: an int4 array has one value per byte.
"""

from functools import cache
from typing import Any

import numpy as np

from octavo.errors import UnsupportedError

# Not `NDArray`: declarations are checked against this class, and in newer NumPy that is no class.
Array = np.ndarray[Any, np.dtype[Any]]
Element = np.dtype[Any]

# The position of each name is its number in ONNX's TensorProto.DataType.
ONNX_NAMES = (
    *("", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)

MAX_AXES = 64  # NumPy's limit.

BOOL = frozenset({"bool"})
INTEGERS = frozenset(name for name in ONNX_NAMES if "int" in name)
FLOATS = frozenset(name for name in ONNX_NAMES if "float" in name)
NUMBERS = INTEGERS | FLOATS
ANY = frozenset(ONNX_NAMES[1:])


@cache
def element(name: str) -> Element:
    """Return the dtype with this name."""
    if name not in ANY:
        raise UnsupportedError(f"there is no element type called {name!r}")
    if name == "object" or hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


@cache
def name_of(dtype: Element) -> str:
    """Return `dtype.name`, which NumPy takes microseconds to work out on each use."""
    return dtype.name


def from_onnx(code: int) -> Element:
    """Return the dtype of an ONNX data type number."""
    if not 0 < code < len(ONNX_NAMES):
        raise UnsupportedError(f"ONNX data type {code} is not known")
    return element(ONNX_NAMES[code])


def to_onnx(dtype: Element) -> int:
    """Return the ONNX data type number of a dtype."""
    return ONNX_NAMES.index(name_of(dtype))


def is_integer(dtype: Element) -> bool:
    return name_of(dtype) in INTEGERS


def is_float(dtype: Element) -> bool:
    return name_of(dtype) in FLOATS


@cache
def integer_limits(dtype: Element) -> tuple[int, int]:
    """Return the lowest and highest value of an integer type of any width."""
    sign, _, width = name_of(dtype).partition("int")
    bits = int(width)
    return (0, 2**bits - 1) if sign else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
