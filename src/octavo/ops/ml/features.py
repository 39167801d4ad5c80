"""The operators of `ai.onnx.ml` that prepare features and label results. A map is a dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import NUMBERS, Array, is_integer
from octavo.errors import InvalidIndexError, InvalidModelError, InvalidValueError
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import operator


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(X: Array, Y: Array) -> Array:
    if (Y < 0).any():
        raise InvalidIndexError(f"index {Y.min()} is negative")
    return np.take(np.atleast_2d(X), Y.reshape(-1), axis=-1)


@operator("ai.onnx.ml.Binarizer", NUMBERS)
def binarizer(X: Array, *, threshold: float = 0.0) -> Array:
    return np.greater(X, threshold).astype(X.dtype)


@operator("ai.onnx.ml.Scaler", NUMBERS)
def scaler(X: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    scaled = (X - np.array(offset, np.float32)) * np.array(scale, np.float32)
    return scaled.astype(np.float32).reshape(X.shape)


@operator("ai.onnx.ml.Normalizer", NUMBERS)
def normalizer(X: Array, *, norm: str = "MAX") -> Array:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    x = X.astype(np.float32)
    if norm == "MAX":
        divisor = x.max(axis=-1, keepdims=True)
    else:
        divisor = np.linalg.norm(x, int(norm[1]), axis=-1, keepdims=True)
    return np.where(divisor == 0, x, x / divisor)


@operator("ai.onnx.ml.Imputer", NUMBERS)
def imputer(
    X: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    whole = is_integer(X.dtype)
    imputed = imputed_value_int64s if whole else imputed_value_floats
    replaced = replaced_value_int64 if whole else replaced_value_float
    if len(imputed) not in (1, *X.shape[-1:]):
        raise InvalidValueError(f"{len(imputed)} imputed values do not fit shape {list(X.shape)}")
    missing = np.isnan(X) if np.isnan(replaced) else np.equal(X, replaced)
    return np.where(missing, np.array(imputed, X.dtype), X).reshape(X.shape)


@operator("ai.onnx.ml.FeatureVectorizer", NUMBERS)
def feature_vectorizer(*X: Array, inputdimensions: Sequence[int]) -> Array:
    """Join the inputs, each cut or padded with zeros to its width."""
    parts = []
    for x, width in zip(map(np.atleast_2d, X), inputdimensions, strict=True):
        rows = x.reshape(len(x), np.prod(x.shape[1:]))[:, :width].astype(np.float32)
        parts.append(np.pad(rows, ((0, 0), (0, width - rows.shape[1]))))
    return np.concatenate(parts, axis=1)


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder(
    X: Array,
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
) -> Array:
    keys = _given("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _given("values", values_floats, values_int64s, values_strings, values_tensor)
    defaults = {"f": default_float, "O": default_string}
    default: Any = defaults.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        default = default_tensor.item()
    return _translate(X, keys, values, default)


@operator("ai.onnx.ml.CategoryMapper")
def category_mapper(
    X: Array,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    numbers, names = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if X.dtype.hasobject:
        return _translate(X, names, numbers, default_int64)
    return _translate(X, numbers, names, default_string)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    X: Array, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Array:
    categories = _given("cats", (), cats_int64s, cats_strings)
    columns = np.arange(len(categories))
    found = _translate(X if X.dtype.hasobject else X.astype(np.int64), categories, columns, -1)
    if not zeros and (found < 0).any():
        raise InvalidValueError(f"{X[found < 0][0]} is not one of the categories")
    return (found[..., None] == columns).astype(np.float32)


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    X: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = _given("classlabels", (), classlabels_int64s, classlabels_strings).tolist()
    if X.ndim not in (1, 2) or X.shape[-1] != len(labels):
        raise InvalidValueError(f"shape {list(X.shape)} does not fit {len(labels)} labels")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(X).tolist()]


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    X: Mapping[Any, Array],
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Array:
    vocabulary = _given("vocabulary", (), int64_vocabulary, string_vocabulary).tolist()
    dtype = next(iter(X.values()), np.float32(0)).dtype
    blank = "" if dtype.hasobject else 0
    return np.array([[X[key].item() if key in X else blank for key in vocabulary]], dtype)


@operator("ai.onnx.ml.CastMap")
def cast_map(
    X: Mapping[int, Array], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    dtypes = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}
    check_choice("cast_to", cast_to, dtypes)
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    keys = sorted(X) if map_form == "DENSE" else range(max_map)
    if stray := X.keys() - keys:
        raise InvalidIndexError(f"key {min(stray)} is out of range for max_map {max_map}")
    items = [X[key].item() if key in X else 0.0 for key in keys]
    if cast_to == "TO_STRING":
        items = [item if isinstance(item, str) else f"{item:f}" for item in items]
    return np.array(items, object).astype(dtypes[cast_to])[None]


def _given(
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


def _translate(x: Array, keys: Array, values: Array, default: Any) -> Array:
    if len(keys) != len(values):
        raise InvalidModelError(f"there are {len(keys)} keys, but {len(values)} values")
    if x.dtype.hasobject != keys.dtype.hasobject:
        raise InvalidValueError(f"the input is {x.dtype}, but the keys are {keys.dtype}")
    table = dict(zip(_lookup_keys(keys), values.tolist(), strict=True))
    found = [table.get(key, default) for key in _lookup_keys(x)]
    return np.array(found, values.dtype).reshape(x.shape)


def _lookup_keys(x: Array) -> list[Any]:
    """Return the elements with None for NaN, since here every NaN matches every other."""
    return [item if item == item else None for item in x.reshape(-1).tolist()]
