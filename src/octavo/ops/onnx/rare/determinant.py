"""The determinant."""

import numpy as np

from octavo.dtypes.elements import FLOATS, Array
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.shorthand import require_square
from octavo.ops.core.table import operator


def _determinant_rule(x: Value) -> TensorType:
    require_square(x)
    return TensorType(x.dtype, x.shape[:-2])


@operator("Det", FLOATS, rule=_determinant_rule)
def determinant(x: Array) -> Array:
    _determinant_rule(constant(x))
    return np.asarray(np.linalg.det(x.astype(np.float64))).astype(x.dtype)
