"""The operators of `ai.onnx.ml` that make or read maps. A map is a dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import operator
from octavo.ops.ml.categories import one_given


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    X: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = one_given("classlabels", (), classlabels_int64s, classlabels_strings).tolist()
    if X.ndim not in (1, 2) or X.shape[-1] != len(labels):
        raise InvalidValueError(f"shape {list(X.shape)} does not fit {len(labels)} labels")
    columns, blank = np.atleast_2d(X).T, dict.fromkeys(labels, 0.0)
    maps = [blank.copy() for _ in range(columns.shape[1])]
    for label, column in zip(labels, columns.tolist(), strict=True):
        for row, score in zip(maps, column, strict=True):
            row[label] = score
    return maps


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    X: Mapping[Any, Array],
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Array:
    vocabulary = one_given("vocabulary", (), int64_vocabulary, string_vocabulary).tolist()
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
