"""The operators of `ai.onnx.ml` that choose, scale and fill in features."""

from collections.abc import Sequence

import numpy as np

from octavo.dtypes.elements import NUMBERS, Array, is_integer
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.graph.assumptions import require_equal
from octavo.graph.dims import product
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import flatten_from
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.gathering import never_from_the_end
from octavo.ops.onnx.tensor.movement import reshaped


@composite("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(X: Value, Y: Value) -> Value:
    rows, wanted = _at_least_rows(X), reshaped(Y, (product(Y.shape),))
    if Y.is_constant and (Y.constant < 0).any():
        raise InvalidIndexError(f"index {Y.constant.min()} is negative")
    wanted = compute(never_from_the_end, cast_to(wanted, np.int64), rows.shape[-1])
    return op.Gather(rows, wanted, axis=-1)


@composite("ai.onnx.ml.Binarizer", NUMBERS)
def binarizer(X: Value, *, threshold: float = 0.0) -> Value:
    return compute(lambda x: (x > threshold).cast(X.dtype), _as_real(X))


@composite("ai.onnx.ml.Scaler", NUMBERS)
def scaler(X: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = _as_real(X)
    shifted = op.Sub(x, _per_feature(offset, x, "offset"))
    return cast_to(op.Mul(shifted, _per_feature(scale, x, "scale")), np.float32)


@composite("ai.onnx.ml.Normalizer", NUMBERS)
def normalizer(X: Value, *, norm: str = "MAX") -> Value:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    if X.ndim == 0:
        raise InvalidValueError("X is a scalar, but must have an axis of features")

    def normalized(x: Expr) -> Expr:
        divisor = {
            "MAX": apply("row_max", x),
            "L1": apply("row_sum", apply("abs", x)),
            "L2": apply("sqrt", apply("row_sum", x * x)),
        }[norm]
        return where(apply("equal", divisor, 0), x, x / divisor)

    return compute(normalized, cast_to(X, np.float32))


@composite("ai.onnx.ml.Imputer", NUMBERS)
def imputer(
    X: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    whole = is_integer(X.dtype)
    imputed = imputed_value_int64s if whole else imputed_value_floats
    replaced = replaced_value_int64 if whole else replaced_value_float
    missing = op.IsNaN(X) if np.isnan(replaced) else op.Equal(X, np.array(replaced, X.dtype))
    return op.Where(missing, _per_feature(imputed, X, "the list of imputed values"), X)


@composite("ai.onnx.ml.FeatureVectorizer", NUMBERS)
def feature_vectorizer(*X: Value, inputdimensions: Sequence[int]) -> Value:
    """Join the inputs, each cut or padded with zeros to its width."""
    parts = []
    for x, width in zip(X, inputdimensions, strict=True):
        rows = cast_to(flatten_from(_at_least_rows(x), 1), np.float32)
        parts.append(op.Pad(rows, [0, 0, 0, width - rows.shape[1]]))
    return op.Concat(*parts, axis=1)


def _at_least_rows(x: Value) -> Value:
    return x if x.ndim > 1 else reshaped(x, (1, product(x.shape)))


def _as_real(x: Value) -> Value:
    return x if x.dtype == np.float64 else cast_to(x, np.float32)


def _per_feature(numbers: Sequence[float], x: Value, name: str) -> Array:
    """Return one number, or one for each feature, in the input's dtype."""
    if len(numbers) == 1:
        return np.array(numbers[0], x.dtype)
    problem = f"{name} has {len(numbers)} numbers, which do not fit shape {list(x.shape)}"
    require_equal(product(x.shape[-1:]), len(numbers), problem)
    return np.array(numbers, x.dtype)
