"""The dtypes of eager tensors. Describing one imports nothing beyond NumPy."""

from __future__ import annotations

import builtins
import sys
from functools import cache
from typing import Any

import numpy as np

from octavo.dtypes.elements import Element, element, name_of
from octavo.errors import InvalidTypeError

__all__ = [
    *("DType", "bool", "int4", "int8", "int16", "int32", "int64"),
    *("uint4", "uint8", "uint16", "uint32", "uint64", "float16", "bfloat16", "float32", "float64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("qint4", "qint8", "qint16", "qint32", "quint4", "quint8", "quint16"),
]

DTYPES: dict[str, DType] = {}


@cache
def hash_like_torch(name: str) -> int:
    """Hash as PyTorch's object of this name does, so that a set of those finds an equal of ours.

    PyTorch hashes by address, so it must be loaded, and a hash may never change. Octavo therefore
    keys its own caches by name, which leaves the first hash to the caller's first set or dict.
    """
    return hash(getattr(sys.modules.get("torch"), name, name))


class DType:
    """An element type. There is one object for each.

    `code` is PyTorch's ScalarType number, or None. `min` and `max` are the finite limits, and for
    a quantized type those of its integers, whose type is `storage`. `digits` counts the binary
    digits that a value keeps, and `tiny` is the smallest positive value. A type that `is_native`
    is one of NumPy's own; any other computes in the native type `working`.
    """

    __slots__ = (
        *("bits", "code", "digits", "is_floating_point", "is_native", "is_quantized", "is_signed"),
        *("itemsize", "max", "min", "name", "storage", "tiny", "working"),
    )

    def __init__(
        self,
        name: str,
        code: int | None,
        bits: int,
        limits: tuple[Any, Any],
        digits: int,
        tiny: float = 1,
        *,
        storage: DType | None = None,
        working: Any = None,
    ) -> None:
        self.name, self.code, self.bits, self.itemsize = name, code, bits, -(-bits // 8)
        self.min, self.max = limits
        self.digits, self.tiny = digits, tiny
        self.is_floating_point: builtins.bool = isinstance(self.max, float)
        self.is_signed: builtins.bool = self.min < 0
        self.is_quantized, self.is_native = storage is not None, working is None
        self.storage: DType = storage or self
        self.working: Element = np.dtype(name if working is None else working)
        DTYPES[name] = self

    @property
    def numpy(self) -> Element:
        """The NumPy dtype of the stored elements, from ml_dtypes if NumPy has none of its own."""
        return self.working if self.storage.is_native else element(self.storage.name)

    def __repr__(self) -> str:
        return f"octavo.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __eq__(self, other: object) -> builtins.bool:
        """A dtype equals each of its spellings, as NumPy's do."""
        try:
            return self is as_dtype(other)
        except InvalidTypeError:
            return False

    def __hash__(self) -> int:
        return hash_like_torch(torch_name(self))


def _integer(name: str, code: int, working: Any = None) -> DType:
    unsigned, _, width = name.partition("int")
    digits = int(width) - (not unsigned)
    limits = (0 if unsigned else -(2**digits), 2**digits - 1)
    return DType(name, code, int(width), limits, digits, working=working)


def _float(name: str, code: int) -> DType:
    known = np.finfo(name)
    limits = float(known.min), float(known.max)
    return DType(name, code, known.bits, limits, known.nmant + 1, float(known.smallest_subnormal))


def _narrow_float(name: str, code: int, bits: int, top: float, digits: int, tiny: float) -> DType:
    return DType(name, code, bits, (-top, top), digits, tiny, working=np.float32)


def _quantized(storage: DType, code: int | None = None) -> DType:
    described = (storage.bits, (storage.min, storage.max), storage.digits)
    return DType(f"q{storage.name}", code, *described, storage=storage, working=storage.working)


bool = DType("bool", 11, 8, (False, True), 1)
uint4, int4 = _integer("uint4", 33, np.uint8), _integer("int4", 40, np.int8)
uint8, int8 = _integer("uint8", 0), _integer("int8", 1)
uint16, int16 = _integer("uint16", 27), _integer("int16", 2)
uint32, int32 = _integer("uint32", 28), _integer("int32", 3)
uint64, int64 = _integer("uint64", 29), _integer("int64", 4)

float8_e4m3fn = _narrow_float("float8_e4m3fn", 24, 8, 448.0, 4, 2.0**-9)
float8_e4m3fnuz = _narrow_float("float8_e4m3fnuz", 26, 8, 240.0, 4, 2.0**-10)
float8_e5m2 = _narrow_float("float8_e5m2", 23, 8, 57344.0, 3, 2.0**-16)
float8_e5m2fnuz = _narrow_float("float8_e5m2fnuz", 25, 8, 57344.0, 3, 2.0**-17)
float8_e8m0fnu = DType(
    "float8_e8m0fnu", 44, 8, (2.0**-127, 2.0**127), 1, 2.0**-127, working=np.float32
)
bfloat16 = _narrow_float("bfloat16", 15, 16, 255 * 2.0**120, 8, 2.0**-133)
float16, float32, float64 = _float("float16", 5), _float("float32", 6), _float("float64", 7)

quint4, qint4 = _quantized(uint4, 16), _quantized(int4)
quint8, qint8 = _quantized(uint8, 13), _quantized(int8, 12)
quint16, qint16 = _quantized(uint16), _quantized(int16)
qint32 = _quantized(int32, 14)

NATIVE: dict[Element, DType] = {d.working: d for d in DTYPES.values() if d.is_native}


def torch_name(dtype: DType) -> str:
    return "quint4x2" if dtype is quint4 else dtype.name


_FROM_TORCH = {f"torch.{torch_name(dtype)}": dtype for dtype in DTYPES.values()}


def as_dtype(spelled: Any) -> DType:
    """Return the dtype for a name, or for a dtype of Octavo, NumPy, ml_dtypes or PyTorch."""
    if type(spelled) is DType:
        return spelled
    if isinstance(spelled, np.dtype):
        found = DTYPES.get(name_of(spelled))
    elif (torch := sys.modules.get("torch")) and isinstance(spelled, torch.dtype):
        found = _FROM_TORCH.get(str(spelled))
    elif isinstance(spelled, str) and spelled in DTYPES:
        found = DTYPES[spelled]
    elif isinstance(spelled, str | type):
        try:
            found = DTYPES.get(name_of(np.dtype(spelled)))
        except (TypeError, ValueError):
            found = None
    else:
        found = None
    if found is None:
        raise InvalidTypeError(f"tensors have no dtype {spelled}; use one of {', '.join(DTYPES)}")
    return found
