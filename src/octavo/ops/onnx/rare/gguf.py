"""GGUF's block formats. Each decoder turns bytes `[blocks, size]` into float32 `[blocks, n]`.

Most formats are integer codes, a small integer scale for each group of codes, and a float16 scale
for the block. The IQ formats replace the codes by rows of a codebook.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, element, from_onnx, name_of
from octavo.errors import InvalidValueError
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import WIDE_FLOATS, constants, require_shape
from octavo.ops.core.table import operator
from octavo.ops.onnx.tensor.movement import require_dimensions

# Blocks are decoded about this many elements at a time.
DECODED_ELEMENTS = 1 << 18

Decoder = Callable[[Array], Array]


class Format(NamedTuple):
    elements: int
    size: int
    decode: Decoder


FORMATS: dict[str, Format] = {}

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def _dequantize_packed_rule(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int
) -> TensorType:
    check_choice("format", format, FORMATS)
    check_choice("output_dtype", name_of(from_onnx(output_dtype)), sorted(WIDE_FLOATS))
    elements, size, _ = FORMATS[format]
    if not require_dimensions(shape) or shape[-1] % elements:
        raise InvalidValueError(f"shape {list(shape)} must end in a multiple of {elements}")
    require_shape(x, (math.prod(shape) // elements * size,), "x")
    return TensorType(from_onnx(output_dtype), tuple(shape))


@operator("DequantizePacked", frozenset({"uint8"}), rule=_dequantize_packed_rule)
def dequantize_packed(
    x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Array:
    result = _dequantize_packed_rule(
        *constants(x), format=format, shape=shape, output_dtype=output_dtype
    )
    elements, size, decode = FORMATS[format]
    blocks, step = x.reshape(-1, size), DECODED_ELEMENTS // elements
    y = np.empty((len(blocks), elements), result.dtype)
    for first in range(0, len(blocks), step):
        y[first : first + step] = decode(blocks[first : first + step])
    return y.reshape(shape)


def _format(elements: int, size: int) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        FORMATS[f"gguf:{decode.__name__}"] = Format(elements, size, decode)
        return decode

    return register


def _read(b: Array, start: int, dtype: str, count: int = 1) -> Array:
    return np.ascontiguousarray(b[:, start : start + count * np.dtype(dtype).itemsize]).view(dtype)


def _half(b: Array, start: int = 0) -> Array:
    return _read(b, start, "<f2").astype(np.float32)


def _fields(words: Array, bits: int, run: int = 1, count: int = 0) -> Array:
    """Split words into the lowest field of each of `run` words, then the next, and so on."""
    shifts = bits * np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype)
    fields = (words.reshape(len(words), -1, 1, run) >> shifts[:, None]) & (2**bits - 1)
    return fields.reshape(len(words), -1).astype(np.int32)


def _scaled(scales: Array, codes: Array, offsets: Array | None = None) -> Array:
    """Give each scale and offset an equal share of the codes."""
    groups = codes.reshape(*scales.shape, -1).astype(np.float32) * scales[..., None]
    return (groups if offsets is None else groups + offsets[..., None]).reshape(len(codes), -1)


def _five_bits(b: Array, start: int) -> Array:
    return _fields(b[:, start + 4 :], 4, 16) | _fields(b[:, start : start + 4], 1) << 4


@_format(128, 18)
def q1_0(b: Array) -> Array:
    return _scaled(_half(b), 2 * _fields(b[:, 2:], 1) - 1)


@_format(64, 18)
def q2_0(b: Array) -> Array:
    return _scaled(_half(b), _fields(b[:, 2:], 2) - 1)


@_format(32, 18)
def q4_0(b: Array) -> Array:
    return _scaled(_half(b), _fields(b[:, 2:], 4, 16) - 8)


@_format(32, 20)
def q4_1(b: Array) -> Array:
    return _scaled(_half(b), _fields(b[:, 4:], 4, 16), _half(b, 2))


@_format(32, 22)
def q5_0(b: Array) -> Array:
    return _scaled(_half(b), _five_bits(b, 2) - 16)


@_format(32, 24)
def q5_1(b: Array) -> Array:
    return _scaled(_half(b), _five_bits(b, 4), _half(b, 2))


@_format(32, 34)
def q8_0(b: Array) -> Array:
    return _scaled(_half(b), _read(b, 2, "i1", 32))


@_format(32, 36)
def q8_1(b: Array) -> Array:
    return _scaled(_half(b), _read(b, 4, "i1", 32))


@_format(256, 84)
def q2_k(b: Array) -> Array:
    scales, offsets = _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4)
    return _scaled(scales, _fields(b[:, 16:80], 2, 32), offsets)


@_format(256, 110)
def q3_k(b: Array) -> Array:
    steps = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return _scaled(_scaled(_half(b, 108), steps - 32), codes - 4)


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    scales, minima, shared = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = np.hstack([scales & 63, scales >> 6 << 4 | shared & 15])
    minima = np.hstack([minima & 63, minima >> 6 << 4 | shared >> 4])
    return _scaled(_half(b) * scales, codes, -_half(b, 2) * minima)


@_format(256, 144)
def q4_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))


@_format(256, 176)
def q5_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


@_format(256, 210)
def q6_k(b: Array) -> Array:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _scaled(_half(b, 208) * _read(b, 192, "i1", 16), codes - 32)


@_format(256, 292)
def q8_k(b: Array) -> Array:
    return _scaled(_read(b, 0, "<f4"), _read(b, 4, "i1", 256))


@_format(256, 54)
def tq1_0(b: Array) -> Array:
    """A byte is a fraction in base 3, whose next digit comes to the top when it is tripled."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    fractions = np.hstack([run * 3**place for run, digits in runs for place in range(digits)])
    return _scaled(_half(b, 52), (fractions.astype(np.int32) * 3 >> 8) - 1)


@_format(256, 66)
def tq2_0(b: Array) -> Array:
    return _scaled(_half(b, 64), _fields(b[:, :64], 2, 32) - 1)


@_format(32, 17)
def mxfp4(b: Array) -> Array:
    scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return _scaled(scales, _DOUBLED_FLOAT4[_fields(b[:, 1:], 4, 16)])


@_format(64, 36)
def nvfp4(b: Array) -> Array:
    """The scales are float8 with no sign. The code of NaN means 0, or 480 with the top bit set."""
    scales = (b[:, :4] & 127).view(element("float8_e4m3fn")).astype(np.float32)
    scales = np.where(b[:, :4] == 255, 480, np.nan_to_num(scales))
    return _scaled(scales / 2, _DOUBLED_FLOAT4[_fields(b[:, 4:], 4, 8)])


@_format(32, 18)
def iq4_nl(b: Array) -> Array:
    return _scaled(_half(b), _NONLINEAR[_fields(b[:, 2:], 4, 16)])


@_format(256, 136)
def iq4_xs(b: Array) -> Array:
    steps = _fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4
    return _scaled(_scaled(_half(b), steps - 32), _NONLINEAR[_fields(b[:, 8:], 4, 16)])


@cache
def _codebook(name: str) -> Array:
    """The codebooks are part of ONNX's specification, and come with the onnx package."""
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS

    width, values, bits, text = CODEBOOKS[f"{name}_grid"]
    choices = _fields(np.frombuffer(bytes.fromhex(text), np.uint8)[None], bits)
    return np.array(values, np.float32)[choices].reshape(-1, width)


def _even_signs(seven: Array) -> Array:
    """Add the eighth sign, which makes the number of negative ones even."""
    return (seven | (np.bitwise_count(seven) & 1) << 7).astype(np.uint8)


def _signed_rows(b: Array, steps: Array, book: str, rows: Array, signs: Array) -> Array:
    codes = _codebook(book)[rows].reshape(len(b), -1) * (1 - 2 * _fields(signs, 1))
    return _scaled(_scaled(_half(b), steps), codes)


def _with_shared_words(b: Array, words: Array, unit: float, book: str, rows: Array) -> Array:
    """A word has the signs of 32 elements, and their scale in its top four bits."""
    signs = _even_signs(_fields(words, 7))
    return _signed_rows(b, ((words >> 28) + 0.5) * unit, book, rows, signs)


@_format(256, 66)
def iq2_xxs(b: Array) -> Array:
    words = _read(b, 2, "<u4", 16)
    return _with_shared_words(b, words[:, 1::2], 0.25, "iq2xxs", _fields(words[:, ::2], 8))


@_format(256, 98)
def iq3_xxs(b: Array) -> Array:
    return _with_shared_words(b, _read(b, 66, "<u4", 8), 0.5, "iq3xxs", b[:, 2:66])


@_format(256, 74)
def iq2_xs(b: Array) -> Array:
    words, steps = _read(b, 2, "<u2", 32), (_fields(b[:, 66:], 4) + 0.5) / 4
    return _signed_rows(b, steps, "iq2xs", words & 511, _even_signs(words >> 9))


@_format(256, 82)
def iq2_s(b: Array) -> Array:
    rows = b[:, 2:34] | _fields(b[:, 66:74], 2) << 8
    return _signed_rows(b, (_fields(b[:, 74:], 4) + 0.5) / 4, "iq2s", rows, b[:, 34:66])


@_format(256, 110)
def iq3_s(b: Array) -> Array:
    rows = b[:, 2:66] | _fields(b[:, 66:74], 1) << 8
    return _signed_rows(b, 2 * _fields(b[:, 106:], 4) + 1, "iq3s", rows, b[:, 74:106])


def _shifted_rows(scale: Array, steps: Array, rows: Array, lowered: Array) -> Array:
    codes = _codebook("iq1s")[rows].reshape(*lowered.shape, -1)
    return _scaled(
        _scaled(scale, 2 * steps + 1), codes + np.where(lowered, -0.125, 0.125)[..., None]
    )


@_format(256, 50)
def iq1_s(b: Array) -> Array:
    words = _read(b, 34, "<u2", 8)
    rows = b[:, 2:34] | _fields(words, 3, count=4) << 8
    return _shifted_rows(_half(b), words >> 12 & 7, rows, words >> 15)


@_format(256, 56)
def iq1_m(b: Array) -> Array:
    """The block's scale is spread over the top four bits of four words."""
    words, nibbles = _read(b, 48, "<u2", 4), _fields(b[:, 32:48], 4)
    pieces = words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
    scale = pieces.sum(axis=1, keepdims=True, dtype=np.uint16).view(np.float16).astype(np.float32)
    rows = b[:, :32] | (nibbles & 7) << 8
    return _shifted_rows(scale, _fields(words, 3, count=4), rows, nibbles >> 3)
