"""The positions that a sliding window reads, as tensors."""

import numpy as np

from octavo.graph.nodes import Value
from octavo.ops.core.build import op
from octavo.ops.core.shorthand import along, count_to
from octavo.ops.core.windows import Window


def tap_positions(window: Window) -> list[Value]:
    """Return each spatial axis' coordinates, which broadcast to [taps, *outputs].

    Those in the padding lie outside the input.
    """
    rank, positions = len(window.kernel), []
    for axis, taps in enumerate(np.indices(window.kernel, np.int64).reshape(rank, -1, *[1] * rank)):
        starts = op.Mul(count_to(window.output[axis], np.int64), window.strides[axis])
        reach = op.Sub(taps * window.dilations[axis], window.pads_before[axis])
        positions.append(op.Add(along(starts, axis, rank), reach))
    return positions
