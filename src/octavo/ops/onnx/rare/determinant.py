"""The determinant."""

import numpy as np

from octavo.dtypes.elements import FLOATS, Array
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.table import operator


def _determinant_rule(x: Value) -> TensorType:
    problem = f"the input has shape {list(x.shape)}, but must end in a square matrix"
    require_at_most(2, x.ndim, problem)
    require_equal(x.shape[-2], x.shape[-1], problem)
    return TensorType(x.dtype, x.shape[:-2])


@operator("Det", FLOATS, rule=_determinant_rule)
def determinant(x: Array) -> Array:
    _determinant_rule(constant(x))
    return np.asarray(np.linalg.det(x.astype(np.float64))).astype(x.dtype)
