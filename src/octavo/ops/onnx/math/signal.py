"""Fourier transforms and their windows. A last axis of size 2 holds complex numbers."""

from collections.abc import Sequence
from operator import index

import numpy as np

from octavo.dtypes.elements import FLOATS, INTEGERS, Array, from_onnx
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import op
from octavo.ops.core.operands import single_size, widened
from octavo.ops.core.shorthand import along, constants, require_rank, require_shape, widen_value
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped


def _positive(value: Value, name: str) -> Size:
    size = single_size(value, name)
    require_at_most(1, size, f"{name} is {size}, but must be positive")
    return size


def _axis_and_length(
    input: Value, dft_length: Value | None, axis: Value | None, inverse: int, onesided: int
) -> tuple[int, Size]:
    chosen = normalize_axis(index(single_size(axis, "axis")) if axis else -2, input.ndim)
    if chosen == input.ndim - 1 or index(input.shape[-1]) not in (1, 2):
        raise InvalidValueError(
            f"the last axis of shape {list(input.shape)} must hold the parts of each number: "
            "its size is 1 or 2, and it is not the axis to transform"
        )
    if dft_length:
        return chosen, _positive(dft_length, "dft_length")
    length = 2 * (input.shape[chosen] - 1) if inverse and onesided else input.shape[chosen]
    require_at_most(1, length, f"axis {chosen} of shape {list(input.shape)} is too short")
    return chosen, length


def _dft_rule(
    input: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> TensorType:
    chosen, length = _axis_and_length(input, dft_length, axis, inverse, onesided)
    shape = [*input.shape[:-1], 1 if inverse and onesided else 2]
    shape[chosen] = length // 2 + 1 if onesided and not inverse else length
    return TensorType(input.dtype, tuple(shape))


@operator("DFT", FLOATS, rule=_dft_rule)
def fourier_transform(
    input: Array,
    dft_length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    source, count, which = constants(input, dft_length, axis)
    chosen, size = _axis_and_length(source, count, which, inverse, onesided)
    length, parts = index(size), np.ascontiguousarray(widened(input))
    real = input.shape[-1] == 1
    numbers = (parts if real else parts.view(f"c{2 * parts.itemsize}"))[..., 0]
    if inverse and onesided:
        return np.fft.irfft(numbers, length, chosen)[..., None].astype(input.dtype)
    transform = np.fft.ifft if inverse else np.fft.rfft if onesided and real else np.fft.fft
    spectrum = transform(numbers, length, chosen)
    if onesided:
        spectrum = spectrum[(slice(None),) * chosen + (slice(length // 2 + 1),)]
    return np.stack([spectrum.real, spectrum.imag], -1).astype(input.dtype)


@composite("STFT", FLOATS)
def short_time_fourier_transform(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    # Exporters leave out the last axis of a real signal, and ONNX Runtime accepts that.
    signal = reshaped(signal, (*signal.shape, 1)) if signal.ndim == 2 else signal
    _, samples, _ = require_rank(signal, 3, "signal")
    step = index(_positive(frame_step, "frame_step"))
    length = require_rank(window, 1, "window")[0] if window else samples
    length = _positive(frame_length, "frame_length") if frame_length else length
    require_at_most(length, samples, f"a frame of {length} is longer than the signal, {samples}")
    starts = along(op.Range(0, samples - length + 1, step), 0, 2)
    frames = op.Gather(widen_value(signal), op.Add(starts, op.Range(0, length, 1)), axis=1)
    if window:
        require_shape(window, (length,), "window")
        frames = op.Mul(frames, along(widen_value(window), 0, 2))
    return cast_to(op.DFT(frames, onesided=onesided), signal.dtype)


def _window_rule(size: Value, *, output_datatype: int, **attributes: float) -> TensorType:
    length = single_size(size, "size")
    require_at_most(0, length, f"size is {length}, but cannot be negative")
    return TensorType(from_onnx(output_datatype), (length,))


def _cosine_window(size: Array, weights: Sequence[float], periodic: int, datatype: int) -> Array:
    dtype, length = _window_rule(constant(size), output_datatype=datatype).dtype, size.item()
    angles = np.arange(length) * (2 * np.pi) / (length if periodic else length - 1)
    terms = (weight * np.cos(k * angles) for k, weight in enumerate(weights[1:], 1))
    return np.asarray(sum(terms, weights[0]), dtype)


@operator("HannWindow", INTEGERS, rule=_window_rule)
def hann_window(size: Array, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@operator("HammingWindow", INTEGERS, rule=_window_rule)
def hamming_window(
    size: Array,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Array:
    return _cosine_window(size, (alpha, -beta), periodic, output_datatype)


@operator("BlackmanWindow", INTEGERS, rule=_window_rule)
def blackman_window(size: Array, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


def _mel_rule(
    num_mel_bins: Value, dft_length: Value, *others: Value, output_datatype: int
) -> TensorType:
    shape = (_positive(dft_length, "dft_length") // 2 + 1, _positive(num_mel_bins, "num_mel_bins"))
    return TensorType(from_onnx(output_datatype), shape)


@operator("MelWeightMatrix", INTEGERS, rule=_mel_rule)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    """Triangular filters whose corners are evenly spaced in log(1 + hertz / 700)."""
    known = _mel_rule(constant(num_mel_bins), constant(dft_length), output_datatype=output_datatype)
    bins, filters = map(index, known.shape)
    rate = index(_positive(constant(sample_rate), "sample_rate"))
    edges = np.array([lower_edge_hertz.item(), upper_edge_hertz.item()], np.float64)
    if not 0 <= edges[0] <= edges[1] < np.inf:
        raise InvalidValueError(f"the edges {edges.tolist()} must be ascending frequencies")
    lowest, highest = np.log1p(edges / 700)
    hertz = 700 * np.expm1(np.linspace(lowest, highest, filters + 2, endpoint=False))
    corners = (dft_length.item() + 1) * hertz // rate
    if corners[-2] >= bins or corners[-1] > bins:
        raise InvalidValueError(f"the upper edge, {edges[1]} Hz, is above half the sample rate")
    # A row between two corners is on the rise of one filter and the fall of the one before.
    rows = np.arange(int(corners[0]), int(corners[-1]))
    after = corners.searchsorted(rows, "right")
    low, high = corners[after - 1], corners[after]
    matrix = np.zeros((bins, filters + 2), known.dtype)
    matrix[rows, after] = (rows - low) / (high - low)
    matrix[rows, after - 1] = (high - rows) / (high - low)
    matrix[corners[1:-1].astype(np.intp), np.arange(1, filters + 1)] = 1
    return matrix[:, 1:-1]
