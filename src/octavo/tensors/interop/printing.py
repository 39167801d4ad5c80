"""The repr of a tensor."""

from __future__ import annotations

import numpy as np

from octavo.dtypes.quantization import Quantization
from octavo.tensors.core.tensor import Tensor, method, values_of


@method("__repr__")
def _repr(x: Tensor) -> str:
    settings = np.get_printoptions()
    shown, edge = x, settings["edgeitems"]
    if summarized := x.size > settings["threshold"]:
        # Only the edges are printed, so only they are converted, with one more to be elided.
        for axis, length in enumerate(x.shape):
            if length > 2 * edge + 1:
                shown = shown.take([*range(edge + 1), *range(length - edge, length)], axis)
    threshold = 0 if summarized else None
    parts = [
        np.array2string(
            values_of(shown), None, separator=", ", prefix="tensor(", threshold=threshold
        )
    ]
    if summarized or not x.size:
        parts.append(f"shape={x.shape}")
    parts.append(f"dtype={x._dtype.name}")
    return f"tensor({', '.join(parts + _described(x._quantization))})"


def _described(parameters: Quantization | None) -> list[str]:
    if parameters is None:
        return []
    if parameters.axis is None:
        scale, zero_point = parameters.given.item(), parameters.zero_points.item()
        return [f"scale={scale}", f"zero_point={zero_point}"]
    scales, zero_points = (
        " ".join(np.array2string(array, separator=", ", threshold=16).split())
        for array in (parameters.given, parameters.zero_points)
    )
    blocks = [f"block_size={parameters.block_size}"] if parameters.block_size else []
    return [f"scales={scales}", f"zero_points={zero_points}", f"axis={parameters.axis}", *blocks]
