"""Conversions of the 16-bit floats, which are given as their bits. They work on every target."""

from octavo.jit.values import F16, F32, I32, U16, Vec


def from_float16(bits: Vec) -> Vec:
    if bits.b.target.has_fma:
        return bits.view(F16).cast(F32)
    # Moved into place, the exponent is 112 too low, and so is that of a subnormal.
    wide = bits.view(U16).cast(I32)
    size = (((wide & 0x7FFF) << 13).view(F32) * 2.0**112).view(I32)
    size = (wide & 0x7C00).equals(0x7C00).select(size | 0x7F800000, size)
    return (size | (wide & 0x8000) << 16).view(F32)


def to_exact_float16(x: Vec) -> Vec:
    """Convert a finite float32 that float16 holds exactly."""
    if x.b.target.has_fma:
        return x.cast(F16)
    size = (abs(x) * 2.0**-112).view(I32) >> 13
    return (size | x.view(I32) >> 16 & 0x8000).cast(U16).view(F16)


def from_bfloat16(bits: Vec) -> Vec:
    return (bits.view(U16).cast(I32) << 16).view(F32)


def to_bfloat16(x: Vec) -> Vec:
    """Round a float32 to the nearest, with ties to even."""
    bits = x.view(I32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (x.differs(x).select(bits | 0x400000, rounded) >> 16).cast(U16)
