"""ONNX tensors as read-only arrays that share nothing with the file or the message."""

import math
import os
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from octavo.dtypes.bit_fields import BITS, packed_size, unpack_bits
from octavo.dtypes.elements import Array, Element, from_onnx, name_of
from octavo.errors import InvalidModelError
from octavo.files import opened, refuse_pointer
from octavo.formats.onnx_file import read_bytes
from octavo.ops.core.interpreter import blaming


def stored_size(dtype: Element, count: int) -> int:
    """Return the bytes that this many elements take in a file."""
    return packed_size(count, BITS[name_of(dtype)])


def read_tensor(tensor: TensorProto, model_path: Path | None, raw: Array | None = None) -> Array:
    """Return a tensor's array. `raw` holds its bytes if they were taken out of the message."""
    label = f'tensor "{tensor.name}"'
    with blaming(label):
        dtype = from_onnx(tensor.data_type)
    shape = tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise InvalidModelError(f"{label} has a negative dimension: {list(shape)}")
    needed = stored_size(dtype, math.prod(shape))
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = _external_bytes(tensor, needed, model_path)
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


def read_sparse(sparse: SparseTensorProto, model_path: Path | None) -> Array:
    """Return the dense form of a sparse tensor."""
    values = read_tensor(sparse.values, model_path)
    indices = read_tensor(sparse.indices, model_path)
    with blaming(f'sparse tensor "{sparse.values.name}"'):
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
        if indices.shape != values.shape or (indices < 0).any():
            raise InvalidModelError("it needs one non-negative index for each value")
        dense.reshape(-1)[indices] = values
    dense.flags.writeable = False
    return dense


def _external_bytes(tensor: TensorProto, needed: int, model_path: Path | None) -> Array:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    label = f'the external data "{location}" of tensor "{tensor.name}"'
    if model_path is None:
        raise InvalidModelError(
            f"{label} cannot be found from a model in memory; open the model by its path"
        )
    try:
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", needed))
        path = _inside_folder(model_path, location)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidModelError(f"{label} is refused: {error}") from error
    if offset < 0 or length not in (0, needed):
        raise InvalidModelError(
            f"{label} has offset {offset:,} and length {length:,}, "
            f"but the tensor takes {needed:,} bytes"
        )
    with opened(path, "the external data file") as file:
        refuse_pointer(file, label)
        if offset + needed > (size := file.seek(0, os.SEEK_END)):
            raise InvalidModelError(
                f"{label} is truncated: the tensor ends at byte {offset + needed:,}, "
                f"but the file has {size:,}; download or copy it again"
            )
        file.seek(offset)
        return read_bytes(file, needed, label)


def _inside_folder(model_path: Path, location: str) -> Path:
    """Return the file that a location names, unless it would let a model read unrelated files.

    A link may also lead to the folder where the model really is, as in the Hugging Face cache.
    """
    path = (model_path.parent / location).resolve()
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if Path(location).anchor or not any(path.is_relative_to(folder) for folder in folders):
        raise ValueError("it must be a relative path that stays inside the model's folder")
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    return path
