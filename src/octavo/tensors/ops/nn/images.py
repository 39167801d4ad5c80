"""The arguments and the layouts of operations on `[N, C, H, W]` images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked_integer
from octavo.errors import InvalidValueError
from octavo.tensors.ops.fused import CHANNELS_LAST


def pair(given: Any, name: str, min_value: int = 1) -> tuple[int, ...]:
    """Return a size for each of two axes, from one number or two."""
    if type(given) is int and min_value <= given < 2**63:
        return given, given
    sizes = given if isinstance(given, list | tuple) else (given, given)
    if len(sizes) != 2:
        raise InvalidValueError(f"{name} is {list(sizes)}, but must be one number or two")
    return checked_integer(sizes[0], name, min_value), checked_integer(sizes[1], name, min_value)


def require_images(shape: Sequence[int], name: str = "the input") -> None:
    if len(shape) != 4:
        raise InvalidValueError(
            f"{name} must be [N, C, H, W], but it is {list(shape)}; [None] adds an axis"
        )


def laid_out(images: Array) -> tuple[Array, tuple[int, ...]]:
    """Return images with their axes as they lie in memory, and that order if it is not NCHW."""
    require_images(images.shape)
    if (
        not images.flags.c_contiguous
        and (last := images.transpose(CHANNELS_LAST)).flags.c_contiguous
    ):
        return last, CHANNELS_LAST
    return images, ()
