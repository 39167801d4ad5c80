"""The exact sums behind an average pool of bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.shorthand import BYTES
from octavo.ops.core.table import Trait, operator
from octavo.ops.core.windows import window_attributes, window_of
from octavo.ops.onnx.nn.pooling import reduce_windows


def _rule(x: Value, **attributes: Any) -> TensorType:
    window = window_of(x.shape[2:], attributes["kernel_shape"], attributes)
    return TensorType(np.dtype(np.int32), (*x.shape[:2], *window.output))


@operator("octavo.SumPool", BYTES, rule=_rule, traits=Trait.POOL)
def sum_pool(
    x: Array, *, kernel_shape: Sequence[int], strides: Sequence[int], ceil_mode: int = 0
) -> Array:
    """Sum windows, without padding, in int32."""
    window = window_of(x.shape[2:], kernel_shape, window_attributes(locals()))
    return reduce_windows(x.astype(np.int32), window, np.add, 0)
