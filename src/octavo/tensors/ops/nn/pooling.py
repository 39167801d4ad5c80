"""Pooling of `[N, C, H, W]` images, in either of their usual layouts."""

from __future__ import annotations

import math
from functools import lru_cache
from operator import le
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, name_of, to_onnx
from octavo.dtypes.quantization import Shape
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, constant, untyped
from octavo.ops.core.table import lookup
from octavo.tensors.core.programs import one_operator
from octavo.tensors.core.tensor import Tensor, elements_of, stored, wrap
from octavo.tensors.ops.array_functions import computed
from octavo.tensors.ops.dispatch import Function, on_real_values
from octavo.tensors.ops.nn.images import pair, require_images
from octavo.tensors.ops.nn.layers import Kind, Layer, layer, on_array, repeated

__all__ = ["adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d"]

_CHANNELS = (1,)
_FLOAT32, _INT32 = (to_onnx(np.dtype(name)) for name in ("float32", "int32"))
# The sum of this many bytes fits int32.
_MAX_SUMMED = 2**23


def _pool(name: str, kernel: Shape, strides: Shape, **attributes: Any) -> Layer:
    window = (("name", name), ("kernel_shape", kernel), ("strides", strides), *attributes.items())
    kind = Kind.MOVEMENT if name == "MaxPool" else Kind.GENERAL
    return Layer(one_operator, window, (), _CHANNELS, kind)


def _window(
    name: str, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, **attributes: Any
) -> Layer:
    kernel, pads = pair(kernel_size, "kernel_size"), pair(padding, "padding", min_value=0)
    if any(2 * width > size for width, size in zip(pads, kernel, strict=True)):
        raise InvalidValueError(f"padding {list(pads)} is more than half of kernel {list(kernel)}")
    strides = kernel if stride is None else pair(stride, "stride")
    return _pool(name, kernel, strides, pads=pads * 2, ceil_mode=int(ceil_mode), **attributes)


def _pool_integers(plain: Function, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    parameters = x._quantization
    assert parameters
    if parameters.block_size or parameters.axis not in (None, 0, 1):
        return on_real_values(plain, x, *arguments, **options)
    return stored(plain(wrap(elements_of(x)), *arguments, **options)._data, x._dtype, parameters)


def _maxima(pool: Layer, x: Array) -> Array:
    if x.dtype == bool:
        return on_array(pool, x.view(np.uint8)).view(bool)
    if name_of(x.dtype) in lookup("MaxPool").accepts:
        return on_array(pool, x)
    return lookup("MaxPool").function(x, **dict(pool.attributes[1:]))[0]  # Exact for any integers.


def _max_window(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Layer:
    dilations = pair(dilation, "dilation")
    return _window("MaxPool", kernel_size, stride, padding, ceil_mode, dilations=dilations)


def _has_max_kernel(x: Tensor) -> bool:
    return name_of(x._data.dtype) in ("uint8", "int8", "float32")


@repeated(lambda x, *rest, **named: _max_window(*rest, **named) if _has_max_kernel(x) else None)
@computed("MaxPool", _pool_integers)
def max_pool2d(
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """Return the largest element of each window."""
    require_images(x.shape)
    return _maxima(_max_window(kernel_size, stride, padding, dilation, ceil_mode), x)


@layer("AveragePool")
def avg_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Layer:
    """Return the mean of each window."""
    require_images(x._data.shape)
    counted = int(count_include_pad)
    pool = _window(
        "AveragePool", kernel_size, stride, padding, ceil_mode, count_include_pad=counted
    )
    window, data = dict(pool.attributes), x._data
    kernel, strides = window["kernel_shape"], window["strides"]
    is_inside = not (ceil_mode or any(window["pads"])) and all(map(le, kernel, data.shape[2:]))
    if not (is_inside and x._quantization and math.prod(kernel) <= _MAX_SUMMED):
        return pool
    if data.strides[1] >= data.strides[3]:
        return pool
    # With channels last, the bytes are summed where a pool would dequantize them first.
    return Layer(
        _mean, (("kernel_shape", kernel), ("strides", strides)), (), _CHANNELS, Kind.LINEAR
    )


def _mean(x: Value, zero_point: Value | None = None, **window: Any) -> Value:
    """`x` is float if it has no one zero point."""
    if zero_point is None:
        return untyped("AveragePool", x, **window)
    area = math.prod(window["kernel_shape"])
    sums = _centred_sums(x, zero_point, constant(np.int32(area)), **window)
    # The reciprocal of a power of two is exact, and multiplying is quicker.
    scaling, factor = ("Mul", 1 / area) if area.bit_count() == 1 else ("Div", area)
    return untyped(scaling, sums, constant(np.float32(factor)))


def _global_mean(x: Value, area: Value, zero_point: Value | None = None, *, sides: Shape) -> Value:
    """Pool one window, whose `sides` are at least the image's."""
    if zero_point is None:
        return untyped("GlobalAveragePool", x)
    sums = _centred_sums(x, zero_point, area, kernel_shape=sides, strides=sides, ceil_mode=1)
    return untyped("Div", sums, untyped("Cast", area, to=_FLOAT32))


def _centred_sums(x: Value, zero_point: Value, area: Value, **window: Any) -> Value:
    offset = untyped("Mul", untyped("Cast", zero_point, to=_INT32), area)
    sums = untyped("Sub", untyped("octavo.SumPool", x, **window), offset)
    return untyped("Cast", sums, to=_FLOAT32)


def _output_size(shape: Shape, given: Any) -> Shape:
    require_images(shape)
    if 0 in shape[2:]:
        raise InvalidValueError(f"images of shape {list(shape)} have no pixels to pool")
    if isinstance(given, list | tuple) and len(given) == 2:
        given = [own if size is None else size for size, own in zip(given, shape[2:], strict=True)]
    return pair(given, "output_size")


@lru_cache(maxsize=256)
def _windows(length: int, count: int) -> tuple[Array, Array]:
    """Return the positions in each of PyTorch's adaptive windows, and how many of them there are.

    A window that is shorter than the others repeats its last position.
    """
    starts, stops = (
        np.arange(count) * length // count,
        -(np.arange(1, count + 1) * -length // count),
    )
    positions = starts[:, None] + np.arange((stops - starts).max())
    return np.minimum(positions, stops[:, None] - 1), stops - starts


def _regular(length: int, count: int) -> tuple[int, int] | None:
    """Return a kernel size and a stride that give the adaptive windows of an axis, if any do."""
    if length % count == 0:
        return length // count, length // count
    positions, sizes = _windows(length, count)
    strides = np.diff(positions[:, 0])
    even = (sizes == sizes[0]).all() and (strides == strides[0]).all() and strides[0]
    return (int(sizes[0]), int(strides[0])) if even else None


@lru_cache(maxsize=256)
def _summing_taps(length: int, count: int) -> tuple[Array, Array, Array]:
    positions, sizes = _windows(length, count)
    taps = np.where(np.arange(positions.shape[1]) < sizes[:, None], positions, -1).T
    return taps.astype(np.int32, order="C"), np.ones(taps.shape), sizes


def _averaged(x: Value, areas: Value, *taps: Value) -> Value:
    return untyped("Div", untyped("octavo.Resample", x, *taps), areas)


@layer("GlobalAveragePool")
def adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Layer:
    """Average over PyTorch's adaptive windows. An `output_size` of 1 is global pooling."""
    shape = x._data.shape
    counts = _output_size(shape, output_size)
    if counts == (1, 1) and x._data.strides[1] >= x._data.strides[3]:
        return Layer(one_operator, (("name", "GlobalAveragePool"),))
    if counts == (1, 1) and x._quantization and (area := shape[2] * shape[3]) <= _MAX_SUMMED:
        # A window is compiled in, so images of many sizes share each one.
        sides = tuple(max(64, 1 << (size - 1).bit_length()) for size in shape[2:])
        inputs = (np.array(area, np.int32),)
        return Layer(_global_mean, (("sides", sides),), inputs, _CHANNELS, Kind.LINEAR)
    (*down, heights), (*across, widths) = map(_summing_taps, shape[2:], counts)
    areas = np.outer(heights, widths).astype(np.float64)
    return Layer(_averaged, (), (areas, *down, *across), _CHANNELS, Kind.LINEAR)


def _regular_maxima(x: Tensor, output_size: Any) -> Layer | None:
    down, across = map(_regular, x.shape[2:], _output_size(x.shape, output_size))
    if not (down and across and _has_max_kernel(x)):
        return None
    return _pool("MaxPool", (down[0], across[0]), (down[1], across[1]))


@repeated(_regular_maxima)
@computed("GlobalMaxPool", _pool_integers)
def adaptive_max_pool2d(x: Array, output_size: Any) -> Array:
    """Return the maxima of PyTorch's adaptive windows. An `output_size` of 1 is global pooling."""
    windows = []
    for axis, count in enumerate(_output_size(x.shape, output_size), 2):
        if not (window := _regular(x.shape[axis], count)):
            positions, _ = _windows(x.shape[axis], count)
            x, window = x.take(positions.ravel(), axis), (positions.shape[1],) * 2
        windows.append(window)
    kernel, strides = zip(*windows, strict=True)
    return _maxima(_pool("MaxPool", kernel, strides), x)
