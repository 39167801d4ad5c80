"""Decode images with Pillow, which is an optional dependency."""

import io

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError, UnsupportedError
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import operator

# Pillow knows many more, and runs another program for one of them.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


@operator("ImageDecoder", frozenset({"uint8"}))
def image_decoder(encoded_stream: Array, *, pixel_format: str = "RGB") -> Array:
    """Return an image file's pixels as [height, width, channels]."""
    check_choice("pixel_format", pixel_format, _MODES)
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError('decoding needs Pillow: pip install "octavo[images]"') from error
    try:
        with Image.open(io.BytesIO(encoded_stream.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert(_MODES[pixel_format])))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidValueError(f"the image cannot be decoded: {error}") from error
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
