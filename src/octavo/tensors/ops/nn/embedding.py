"""Bags of embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.dtypes.dtype import float32
from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.graph.nodes import Value, untyped
from octavo.tensors.core.conversion import as_tensor, from_values
from octavo.tensors.core.programs import run
from octavo.tensors.core.tensor import Tensor, make, values_of, wrap
from octavo.tensors.ops.dispatch import uniform
from octavo.tensors.ops.indexing import positions_of

__all__ = ["embedding_bag"]

_WIDTH_IS_FIXED = ((1,),)


def _graph(*inputs: Value, weighted: bool, **attributes: Any) -> Value:
    rest = inputs[3:] if weighted else (None, *inputs[3:])
    return untyped("octavo.EmbeddingBag", *inputs[:3], *rest, **attributes)


@uniform(operands=2, promotes=False)
def embedding_bag(
    indices: Any,
    weight: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
) -> Tensor:
    """Reduce bags of a table's rows by "sum", "mean" or "max". An empty bag gives zeros.

    Each row of `indices` is a bag, or else they are a vector and `offsets` are where bags start.
    """
    indices, table = positions_of(indices), as_tensor(weight)
    if table._data.ndim != 2:
        raise InvalidValueError(f"the table has shape {list(table.shape)}, but must be a matrix")
    if indices.ndim != (2 if offsets is None else 1):
        raise InvalidValueError(
            f"indices of shape {list(indices.shape)} must be a matrix, or a vector with offsets"
        )
    if offsets is None:
        starts, include_last_offset = np.arange(len(indices)) * indices.shape[1], False
    else:
        starts = positions_of(offsets)
    rows, chosen, parameters, packed = _rows_to_read(table, indices.reshape(-1))
    arrays = [rows, chosen, starts]
    if per_sample_weights is not None:
        factors = values_of(as_tensor(per_sample_weights))
        if mode != "sum" or factors.shape != indices.shape:
            raise InvalidValueError('per_sample_weights need mode="sum" and the indices\' shape')
        arrays.append(factors.astype("f4" if parameters else rows.dtype, copy=False).reshape(-1))
    bags = run(
        _graph,
        *arrays,
        *parameters,
        fixed=_WIDTH_IS_FIXED,
        weighted=per_sample_weights is not None,
        mode=mode,
        include_last_offset=int(include_last_offset),
        packed=int(packed),
    )
    if table._dtype.is_floating_point and table._dtype.bits < 32:
        return from_values(bags, table._dtype)
    return make(bags, float32) if parameters else wrap(bags)


def _rows_to_read(table: Tensor, indices: Array) -> tuple[Array, Array, tuple[Array, ...], bool]:
    """Return rows for the kernel, indices into them, any parameters, and whether they are packed.

    The kernel reads the table where it lies if it can. Otherwise only the rows in use are
    converted.
    """
    data, dtype, parameters = table._data, table._dtype, table._quantization
    if parameters and dtype.bits <= 8 and not (parameters.axis or parameters.block_size):
        rows = data if dtype.bits == 8 else data.byte_rows()
        if rows is not None and rows.flags.c_contiguous:
            rows = rows if dtype.bits == 8 else rows.view(dtype.working)
            return rows, indices, (parameters.scales, parameters.zero_points), dtype.bits == 4
    elif dtype.is_floating_point and dtype.bits >= 32 and data.flags.c_contiguous:
        return data, indices, (), False
    if (lowest := indices.min(initial=0)) < 0:
        raise InvalidIndexError(f"index {lowest} is out of range for a table of {len(table)} rows")
    is_narrow = dtype.is_quantized or (dtype.is_floating_point and dtype.bits <= 32)
    rows = values_of(table[indices]).astype(np.float32 if is_narrow else np.float64, copy=False)
    return rows, np.arange(len(indices)), (), False
