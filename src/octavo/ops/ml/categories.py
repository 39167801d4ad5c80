"""The operators of `ai.onnx.ml` that look values up in a list of keys."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count, repeat
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, Element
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

OfArray = Callable[[Array], Array]


def _labels(attributes: Mapping[str, Any]) -> tuple[Array, Array]:
    """Return a LabelEncoder's keys, and their values followed by the default."""
    forms = ("floats", "int64s", "strings", "tensor")
    keys, values = (
        one_given(role, *(attributes[f"{role}_{form}"] for form in forms))
        for role in ("keys", "values")
    )
    if (tensor := attributes["default_tensor"]) is not None:
        return _with_default(keys, values, tensor.item())
    form = {"f": "float", "O": "string"}.get(values.dtype.kind, "int64")
    return _with_default(keys, values, attributes[f"default_{form}"])


@composite("ai.onnx.ml.LabelEncoder", prepared=lambda given: _translator(*_labels(given)))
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
    return _translate(X, *_labels(locals()))


def _categories(attributes: Mapping[str, Any], of_strings: bool) -> tuple[Array, Array]:
    """Return a CategoryMapper's keys, and their values followed by the default."""
    numbers = np.array(attributes["cats_int64s"], np.int64)
    names = np.array(attributes["cats_strings"], object)
    if of_strings:
        return _with_default(names, numbers, attributes["default_int64"])
    return _with_default(numbers, names, attributes["default_string"])


def _category_mapper(attributes: Mapping[str, Any]) -> OfArray:
    by_kind = {strings: _translator(*_categories(attributes, strings)) for strings in (False, True)}
    return lambda x: by_kind[x.dtype.hasobject](x)


@composite("ai.onnx.ml.CategoryMapper", prepared=_category_mapper)
def category_mapper(
    X: Value,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    return _translate(X, *_categories(locals(), X.dtype.hasobject))


def _one_hot_encoder(attributes: Mapping[str, Any]) -> OfArray:
    categories = one_given("cats", (), attributes["cats_int64s"], attributes["cats_strings"])
    find = _finder(categories, must_find=not attributes["zeros"])

    def encode(x: Array) -> Array:
        found = find(x if x.dtype.hasobject else x.astype(np.int64)).reshape(-1)
        y = np.zeros((x.size, len(categories)), np.float32)
        y[np.arange(x.size), found] = found >= 0
        return y.reshape(*x.shape, len(categories))

    return encode


@composite("ai.onnx.ml.OneHotEncoder", prepared=_one_hot_encoder)
def one_hot_encoder(
    X: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    categories = one_given("cats", (), cats_int64s, cats_strings)
    found = _positions(X if X.dtype.hasobject else cast_to(X, np.int64), categories, not zeros)
    columns = np.arange(len(categories), dtype=np.int32)
    return cast_to(op.Equal(reshaped(found, (*X.shape, 1)), columns), np.float32)


def _with_default(keys: Array, values: Array, default: Any) -> tuple[Array, Array]:
    if len(keys) != len(values):
        raise InvalidModelError(f"there are {len(keys)} keys, but {len(values)} values")
    return keys, np.append(values, np.array(default, values.dtype))


def _translate(x: Value, keys: Array, values: Array) -> Value:
    return op.Gather(values, _positions(x, keys))


def _translator(keys: Array, values: Array) -> OfArray:
    find = _finder(keys, must_find=False)
    return lambda x: values[find(x), ...]


def _common_dtype(x: Value | Array, keys: Array) -> Element:
    if x.dtype.hasobject != keys.dtype.hasobject:
        raise InvalidValueError(f"the input is {x.dtype}, but the keys are {keys.dtype}")
    return np.promote_types(working_dtype(x.dtype), working_dtype(keys.dtype))


def _ascending(keys: Array, dtype: Element) -> tuple[Array, Array]:
    """Return the distinct keys, and the last position of each."""
    distinct, from_end = np.unique(keys[::-1].astype(dtype), return_index=True)
    return distinct, (len(keys) - 1 - from_end).astype(np.int32)


def _finder(keys: Array, must_find: bool) -> OfArray:
    """Return `_positions` for arrays, with the keys hashed or sorted only once."""
    table = dict(zip(keys.tolist(), count(), strict=False)) if keys.dtype.hasobject else {}
    ascending = cache(partial(_ascending, keys))

    def find(x: Array) -> Array:
        if not (dtype := _common_dtype(x, keys)).hasobject:
            return find_numbers(x.astype(dtype), *ascending(dtype), must_find=must_find)
        found = np.fromiter(map(table.get, x.ravel().tolist(), repeat(-1)), np.int32, x.size)
        return _checked(x, found.reshape(x.shape), must_find)

    return find


def _positions(x: Value, keys: Array, must_find: bool = False) -> Value:
    """Return where each element last is among the keys, or else -1."""
    if (dtype := _common_dtype(x, keys)).hasobject:
        return call("octavo.FindStrings", x, keys, must_find=must_find)
    distinct, positions = _ascending(keys, dtype)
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
    return _finder(keys, must_find)(x)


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
