"""The element types that cross the C interface, under PyTorch's codes."""

from typing import NamedTuple


class ScalarType(NamedTuple):
    """`storage` is NumPy's name for the elements, and `dotnet` is the name in C#."""

    code: int
    size: int
    storage: str
    dotnet: str


SCALAR_TYPES = {
    "uint8": ScalarType(0, 1, "uint8", "Byte"),
    "int8": ScalarType(1, 1, "int8", "Int8"),
    "int16": ScalarType(2, 2, "int16", "Int16"),
    "int32": ScalarType(3, 4, "int32", "Int32"),
    "int64": ScalarType(4, 8, "int64", "Int64"),
    "float16": ScalarType(5, 2, "float16", "Float16"),
    "float32": ScalarType(6, 4, "float32", "Float32"),
    "float64": ScalarType(7, 8, "float64", "Float64"),
    "complex64": ScalarType(9, 8, "complex64", "ComplexFloat32"),
    "bool": ScalarType(11, 1, "bool", "Bool"),
    "qint8": ScalarType(12, 1, "int8", "QInt8"),
    "quint8": ScalarType(13, 1, "uint8", "QUInt8"),
    "qint32": ScalarType(14, 4, "int32", "QInt32"),
    "bfloat16": ScalarType(15, 2, "bfloat16", "BFloat16"),
    "float8_e5m2": ScalarType(23, 1, "float8_e5m2", "Float8E5M2"),
    "float8_e4m3fn": ScalarType(24, 1, "float8_e4m3fn", "Float8E4M3Fn"),
    "float8_e5m2fnuz": ScalarType(25, 1, "float8_e5m2fnuz", "Float8E5M2Fnuz"),
    "float8_e4m3fnuz": ScalarType(26, 1, "float8_e4m3fnuz", "Float8E4M3Fnuz"),
    "uint16": ScalarType(27, 2, "uint16", "UInt16"),
    "uint32": ScalarType(28, 4, "uint32", "UInt32"),
    "uint64": ScalarType(29, 8, "uint64", "UInt64"),
}
CODE_COUNT = 1 + max(known.code for known in SCALAR_TYPES.values())


def code_of(name: str) -> int:
    return SCALAR_TYPES[name].code
