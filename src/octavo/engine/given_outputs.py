"""Write a run's results into arrays that its caller gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.runtime.binding import Binding, allocate_outputs


def destinations(
    binding: Binding, inputs: Sequence[Array], given: Sequence[Array | None]
) -> list[Array]:
    """Return an array for each of a plan's outputs: the given one, if kernels can write straight
    into it, and otherwise a new one."""
    arrays: list[Array] = []
    for position, (array, (shape, dtype)) in enumerate(zip(given, binding.outputs, strict=True)):
        if array is not None:
            _check(position, array, shape, dtype)
            shared = any(np.may_share_memory(array, other) for other in (*inputs, *arrays))
            if array.flags.c_contiguous and not shared:
                arrays.append(array)
                continue
        arrays += allocate_outputs([(shape, dtype)])
    return arrays


def deliver(results: Sequence[Any], given: Sequence[Array | None]) -> list[Any]:
    """Return the results, copied into the given arrays where they are not there already."""
    pairs = list(zip(results, given, strict=True))
    for position, (result, array) in enumerate(pairs):
        if array is not None and not isinstance(result, np.ndarray):
            raise InvalidValueError(f"output {position} is not a tensor, so it takes no array")
        if array is not None:
            _check(position, array, result.shape, result.dtype)
    for result, array in pairs:
        if array is not None and array is not result:
            np.copyto(array, result)
    return [result if array is None else array for result, array in pairs]


def _check(position: int, array: Array, shape: tuple[int, ...], dtype: Any) -> None:
    if (array.shape, array.dtype) != (shape, dtype):
        raise InvalidValueError(
            f"output {position} is {dtype}{list(shape)}, "
            f"but the array given for it is {array.dtype}{list(array.shape)}"
        )
    if not array.flags.writeable:
        raise InvalidValueError(f"the array given for output {position} is read-only")
