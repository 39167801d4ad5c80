"""The operators of `ai.onnx.ml` that look values up in a list of keys."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidValueError
from octavo.graph.expression import clip
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import working_dtype
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

# Integer keys that lie at least this close together are found in a table, without a search.
_SLOTS_PER_KEY = 16


@composite("ai.onnx.ml.LabelEncoder")
def label_encoder(
    X: Value,
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Value:
    keys = one_given("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = one_given("values", values_floats, values_int64s, values_strings, values_tensor)
    defaults = {"f": default_float, "O": default_string}
    default: Any = defaults.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        default = default_tensor.item()
    return _translate(X, keys, values, default)


@composite("ai.onnx.ml.CategoryMapper")
def category_mapper(
    X: Value,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, names = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if X.dtype.hasobject:
        return _translate(X, names, numbers, default_int64)
    return _translate(X, numbers, names, default_string)


@composite("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    X: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    categories = one_given("cats", (), cats_int64s, cats_strings)
    found = _positions(X if X.dtype.hasobject else cast_to(X, np.int64), categories, not zeros)
    columns = np.arange(len(categories), dtype=np.int32)
    return cast_to(op.Equal(reshaped(found, (*X.shape, 1)), columns), np.float32)


def _translate(x: Value, keys: Array, values: Array, default: Any) -> Value:
    if len(keys) != len(values):
        raise InvalidModelError(f"there are {len(keys)} keys, but {len(values)} values")
    return op.Gather(np.append(values, np.array(default, values.dtype)), _positions(x, keys))


def _positions(x: Value, keys: Array, must_find: bool = False) -> Value:
    """Return where each element last is among the keys, or else -1."""
    if x.dtype.hasobject != keys.dtype.hasobject:
        raise InvalidValueError(f"the input is {x.dtype}, but the keys are {keys.dtype}")
    if keys.dtype.hasobject:
        return call("octavo.FindStrings", x, keys, must_find=must_find)
    dtype = np.promote_types(working_dtype(x.dtype), working_dtype(keys.dtype))
    distinct, from_end = np.unique(keys[::-1].astype(dtype), return_index=True)
    positions = (len(keys) - 1 - from_end).astype(np.int32)
    if dtype.kind == "i" and not must_find and len(keys) > 0:
        # With an end on either side for all the other numbers.
        low, high = int(distinct[0]) - 1, int(distinct[-1]) + 1
        if high - low <= _SLOTS_PER_KEY * len(keys) and max(-low, high) < 2**62:
            table = np.full(high - low + 1, -1, np.int32)
            table[distinct.astype(np.int64) - low] = positions
            return op.Gather(table, compute(lambda x: clip(x.cast(np.int64), low, high) - low, x))
    return call("octavo.FindNumbers", cast_to(x, dtype), distinct, positions, must_find=must_find)


def _find_rule(x: Value, *tables: Value, must_find: bool) -> TensorType:
    return TensorType(np.dtype(np.int32), x.shape)


@operator("octavo.FindStrings", rule=_find_rule)
def find_strings(x: Array, keys: Array, *, must_find: bool) -> Array:
    table = dict(zip(keys.tolist(), range(len(keys)), strict=True))
    found = np.fromiter(map(table.get, x.flat, repeat(-1)), np.int32, x.size).reshape(x.shape)
    return _checked(x, found, must_find)


@operator("octavo.FindNumbers", rule=_find_rule)
def find_numbers(x: Array, keys: Array, positions: Array, *, must_find: bool) -> Array:
    """Return the position that goes with each element's key, or -1. The keys ascend, and a NaN at
    their end matches any NaN."""
    nearest = np.minimum(np.searchsorted(keys, x), len(keys) - 1)
    matches = (keys[nearest] == x) | (np.isnan(x) & np.isnan(keys[nearest]))
    return _checked(x, np.where(matches, positions[nearest], np.int32(-1)), must_find)


def _checked(x: Array, found: Array, must_find: bool) -> Array:
    if must_find and (found < 0).any():
        raise InvalidValueError(f"{x[found < 0][0]} is not one of the categories")
    return found


def one_given(
    role: str,
    floats: Sequence[float],
    integers: Sequence[int],
    strings: Sequence[str],
    tensor: Array | None = None,
) -> Array:
    """Return the one of several alternative attributes that is set."""
    listed = ((floats, "float32"), (integers, "int64"), (strings, "object"))
    arrays = [np.array(items, dtype) for items, dtype in listed if items]
    arrays += [] if tensor is None else [tensor.reshape(-1)]
    if len(arrays) != 1:
        raise InvalidModelError(f"exactly one attribute must give the {role}, not {len(arrays)}")
    return arrays[0]
