"""Pooling and pixel shuffles of `[N, C, H, W]` images, in either of their usual layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, name_of
from octavo.dtypes.quantization import Shape, checked_integer
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, untyped
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import lookup
from octavo.tensors.core.programs import Fixed, Plan, cached_plans, inverse, one_operator, plan, run
from octavo.tensors.core.tensor import Tensor, elements_of, stored, wrap
from octavo.tensors.ops.array_functions import computed
from octavo.tensors.ops.dispatch import Function, on_real_values
from octavo.tensors.ops.fused import CHANNELS_LAST
from octavo.tensors.ops.movement import movement

__all__ = ["avg_pool2d", "depth_to_space", "max_pool2d", "space_to_depth"]


def pair(given: Any, name: str, least: int = 1) -> tuple[int, ...]:
    """Return a size for each of two axes, from one number or two."""
    if type(given) is int and least <= given < 2**63:
        return given, given
    sizes = given if isinstance(given, list | tuple) else (given, given)
    if len(sizes) != 2:
        raise InvalidValueError(f"{name} is {list(sizes)}, but must be one number or two")
    return checked_integer(sizes[0], name, least), checked_integer(sizes[1], name, least)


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


def _applied(x: Value, *, order: Shape, **attributes: Any) -> Value:
    """With an `order`, the input lies in memory with its axes in that order."""
    return one_operator(untyped("Transpose", x, perm=inverse(order)) if order else x, **attributes)


def _pooled(x: Value, *, order: Shape, **attributes: Any) -> Value:
    y = _applied(x, order=order, **attributes)
    return untyped("Transpose", y, perm=order) if order else y


def _on_images(name: str, images: Array, **attributes: Any) -> Array:
    """The result lies in memory as the images do, so that a chain of layers never transposes."""
    source, order = laid_out(images)
    result = run(_pooled, source, fixed=_channels(order), name=name, order=order, **attributes)
    return result.transpose(inverse(order)) if order else result


def _channels(order: Shape) -> Fixed:
    return ((3 if order else 1,),)


def _window(kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    kernel, pads = pair(kernel_size, "kernel_size"), pair(padding, "padding", least=0)
    if any(2 * width > size for width, size in zip(pads, kernel, strict=True)):
        raise InvalidValueError(f"padding {list(pads)} is more than half of kernel {list(kernel)}")
    strides = kernel if stride is None else pair(stride, "stride")
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": pads * 2,
        "ceil_mode": int(ceil_mode),
    }


def _pool_integers(plain: Function, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    parameters = x._quantization
    assert parameters
    if parameters.block_size or parameters.axis not in (None, 0, 1):
        return on_real_values(plain, x, *arguments, **options)
    return stored(plain(wrap(elements_of(x)), *arguments, **options)._data, x._dtype, parameters)


@computed("MaxPool", _pool_integers)
def max_pool2d(
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    window = _window(kernel_size, stride, padding, ceil_mode)
    window["dilations"] = pair(dilation, "dilation")
    if x.dtype == bool:
        return _on_images("MaxPool", x.view(np.uint8), **window).view(bool)
    if name_of(x.dtype) in lookup("MaxPool").accepts:
        return _on_images("MaxPool", x, **window)
    require_images(x.shape)
    return lookup("MaxPool").function(x, **window)[0]  # It is exact for wider integers too.


@computed("AveragePool")
def avg_pool2d(
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    window = _window(kernel_size, stride, padding, ceil_mode)
    reals = x if x.dtype.kind == "f" else x.astype(np.float64)
    return _on_images("AveragePool", reals, count_include_pad=int(count_include_pad), **window)


def _shuffled(name: str, x: Array, blocksize: int, mode: str) -> Array:
    source, order = laid_out(x)
    blocksize = checked_integer(blocksize, "blocksize", least=1)
    check_choice("mode", mode, ("DCR", "CRD"))
    shuffle = _shuffle_plan(name, x.itemsize, source.shape, order, blocksize, mode)
    return shuffle.run((source,), [np.empty(shuffle.shape, x.dtype)])[0]


@cached_plans
def _shuffle_plan(
    name: str, width: int, shape: Shape, order: Shape, blocksize: int, mode: str
) -> Plan:
    """Types of one width share a kernel."""
    attributes = (("name", name), ("order", order), ("blocksize", blocksize), ("mode", mode))
    return plan(_applied, attributes, ((np.dtype(f"u{width}"), shape),), _channels(order))


@movement("DepthToSpace", selects=False)
def depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    """Move channels into blocks of pixels. PyTorch's `pixel_shuffle` is mode "CRD"."""
    return _shuffled("DepthToSpace", x, blocksize, mode)


@movement("SpaceToDepth", selects=False)
def space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    """Undo `depth_to_space`."""
    return _shuffled("SpaceToDepth", x, blocksize, mode)
