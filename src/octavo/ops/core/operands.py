"""What the standard operators accept, and the checks that they share."""

from collections.abc import Collection

import numpy as np

from octavo.dtypes.elements import FLOATS, INTEGERS, Array, Element, is_float
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.graph.dims import Size
from octavo.graph.nodes import Value

# ONNX gives 2-bit and 4-bit integers no arithmetic: they are only stored, moved and converted.
BYTE_INTEGERS = INTEGERS - {"int2", "uint2", "int4", "uint4"}
ARITHMETIC = BYTE_INTEGERS | FLOATS


def working_dtype(dtype: Element) -> Element:
    """Return the dtype to compute in: narrow floats use float32 and round once at the end."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def widened(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype), copy=False)


def common_dtype(*operands: Value | Array) -> Element:
    """Return the dtype that all operands must have."""
    dtypes = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(dtypes) != 1:
        listed = " and ".join(map(str, dtypes)) or "missing"
        raise InvalidTypeError(f"the operands must have one dtype, but they are {listed}")
    return dtypes[0]


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InvalidValueError(f"{name} is {value!r}, but it must be one of {list(choices)}")


def single_size(value: Value, name: str) -> Size:
    """Return the only element of an integer tensor."""
    sizes = value.sizes()
    if len(sizes) != 1:
        raise InvalidValueError(f"{name} must have one element, but it has {len(sizes)}")
    return sizes[0]
