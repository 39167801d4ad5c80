"""ONNX tensors as read-only arrays that share nothing with the file or the message."""

import math

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from octavo.dtypes.bit_fields import BITS, packed_size, unpack_bits
from octavo.dtypes.elements import Array, Element, from_onnx, name_of
from octavo.errors import InvalidModelError
from octavo.formats.onnx_external import ModelFiles
from octavo.ops.core.interpreter import blaming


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
            array = numpy_helper.to_array(tensor)
        elif (bits := BITS[name_of(dtype)]) < 8:
            array = unpack_bits(raw, bits)[: math.prod(shape)].view(dtype).reshape(shape)
        else:
            array = (raw != 0 if dtype.kind == "b" else raw.view(dtype)).reshape(shape)
    except (ValueError, TypeError) as error:
        raise InvalidModelError(f"{label} is malformed: {error}") from error
    array.flags.writeable = False
    return array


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
