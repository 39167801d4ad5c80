"""ONNX tensors as read-only arrays that share nothing with the file or the message."""

import math

import numpy as np

from octavo.dtypes.bit_fields import BITS, packed_size, unpack_bits
from octavo.dtypes.elements import Array, Element, from_onnx, name_of
from octavo.errors import InvalidModelError
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_protobuf import SparseTensorProto, TensorProto
from octavo.ops.core.interpreter import blaming

# The field that holds each of NumPy's own types if `raw_data` does not, and that field's type.
_TYPED_FIELDS = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), ("int32_data", "int32")),
    **dict.fromkeys(("int32", "float16"), ("int32_data", "int32")),
    **dict.fromkeys(("uint32", "uint64"), ("uint64_data", "uint64")),
    "int64": ("int64_data", "int64"),
    "float32": ("float_data", "float32"),
    "float64": ("double_data", "float64"),
}


def stored_size(dtype: Element, count: int) -> int:
    """Return the bytes that this many elements take in a file."""
    return packed_size(count, BITS[name_of(dtype)])


def read_tensor(tensor: TensorProto, files: ModelFiles, raw: Array | None = None) -> Array:
    """Return a tensor's array. `raw` holds its bytes if they were taken out of the message."""
    label = f'tensor "{tensor.name}"'
    with blaming(label):
        dtype = from_onnx(tensor.data_type)
    shape = tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise InvalidModelError(f"{label} has a negative dimension: {list(shape)}")
    needed = stored_size(dtype, math.prod(shape))
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = files.read(external_fields(tensor), needed, tensor.name)
    elif raw is None and tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, np.uint8)
    if raw is not None and raw.size != needed:
        raise InvalidModelError(
            f"{label} holds {raw.size:,} bytes, but {dtype}{list(shape)} takes {needed:,}"
        )
    try:
        if raw is None and dtype.hasobject:
            array = np.array([text.decode() for text in tensor.string_data], object).reshape(shape)
        elif raw is None:
            array = _from_typed_field(tensor, dtype).reshape(shape)
        elif (bits := BITS[name_of(dtype)]) < 8:
            array = unpack_bits(raw, bits)[: math.prod(shape)].view(dtype).reshape(shape)
        else:
            array = (raw != 0 if dtype.kind == "b" else raw.view(dtype)).reshape(shape)
    except (ValueError, TypeError) as error:
        raise InvalidModelError(f"{label} is malformed: {error}") from error
    array.flags.writeable = False
    if raw is not None and dtype.kind != "b":  # Any byte but zero is true.
        files.trace(array, files.place_of(raw))
    return array


def _from_typed_field(tensor: TensorProto, dtype: Element) -> Array:
    if name_of(dtype) not in _TYPED_FIELDS or tensor.HasField("segment"):
        from onnx import numpy_helper

        return numpy_helper.to_array(tensor)
    field, stored = _TYPED_FIELDS[name_of(dtype)]
    elements = np.asarray(getattr(tensor, field), stored)
    return elements.astype(np.uint16).view(dtype) if dtype == "float16" else elements.astype(dtype)


def read_sparse(sparse: SparseTensorProto, files: ModelFiles) -> Array:
    """Return the dense form of a sparse tensor."""
    values = read_tensor(sparse.values, files)
    indices = read_tensor(sparse.indices, files)
    with blaming(f'sparse tensor "{sparse.values.name}"'):
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
        if indices.shape != values.shape or (indices < 0).any():
            raise InvalidModelError("it needs one non-negative index for each value")
        dense.reshape(-1)[indices] = values
    dense.flags.writeable = False
    return dense


def external_fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
