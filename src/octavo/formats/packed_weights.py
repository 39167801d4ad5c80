"""Weights that are held only in the layout that kernels read, and how to get the originals back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.bit_fields import unpack_bits
from octavo.dtypes.elements import Array, Element, element, integer_limits, name_of
from octavo.graph.nodes import Value

# ("reshape", shape), ("transpose", order), ("cast", dtype) or ("fields", (bits, multiple)).
Move = tuple[str, Any]

# The casts that lose nothing, and so can be undone.
EXACT_CASTS = {
    *((narrow, "int8") for narrow in ("int2", "uint2", "int4", "uint4")),
    *((narrow, "float32") for narrow in ("float16", "bfloat16")),
}
# How many of a packing's sources can be recovered: the weights, and the scales of 4-bit ones.
RECOVERABLE = 2
NIBBLE_PANELS = "nibble-panels"


class Source(NamedTuple):
    """A constant of the model, and the moves that make it an operand of a packing."""

    value: Value
    moves: tuple[Move, ...]

    def types(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Return the dtype and shape before each move, and after the last."""
        types = [(name_of(self.value.dtype), self.value.shape)]
        for kind, argument in self.moves:
            dtype, shape = types[-1]
            if kind == "transpose":
                types.append((dtype, tuple(shape[axis] for axis in argument)))
            elif kind == "fields":
                (rows, length), (bits, multiple) = shape, argument
                types.append(("uint8", (rows, -(-length * bits // multiple) * multiple // 8)))
            else:
                types.append((argument, shape) if kind == "cast" else (dtype, argument))
        return types

    def undo(self, operand: Array) -> Array:
        *before, (_, last_shape) = self.types()
        array = operand.reshape(last_shape)
        for (kind, argument), (dtype, shape) in zip(self.moves[::-1], before[::-1], strict=True):
            if kind == "transpose":
                array = array.transpose(np.argsort(argument))
            elif kind == "fields":
                array = _from_fields(array, argument[0], element(dtype))[:, : shape[1]]
            else:
                array = array.astype(element(dtype), copy=False).reshape(shape)
        return array


class Packing(NamedTuple):
    """What a packed array holds. Equal packings have equal bytes, on every target."""

    layout: str
    fields: dict[str, Any]
    sources: tuple[Source, ...]

    def geometry(self) -> Any:
        from octavo.kernels.gemm.layouts.byte_panels import BytePanels
        from octavo.kernels.gemm.layouts.float_panels import FLOAT_LAYOUTS
        from octavo.kernels.gemm.layouts.nibble_panels import NibblePanels

        if self.layout == NIBBLE_PANELS:
            return NibblePanels(**self.fields)
        panels = FLOAT_LAYOUTS.get(self.layout, BytePanels)
        return panels(*self.sources[0].types()[-1][1][-2:])

    def size(self) -> Any:
        """How many bytes each matrix takes."""
        return self.geometry().size

    def recover(self, packed: Array, position: int) -> Array:
        """Return the constant of one of the sources."""
        source, layout = self.sources[position], self.geometry()
        if self.layout == NIBBLE_PANELS:
            operand = (_nibble_weights, _nibble_scales)[position](layout, packed)
        elif self.layout != "byte-panels-2":
            panels = packed.view(element(layout.element)).reshape(-1, layout.k, 16)
            wanted = element(source.types()[-1][0])
            operand = _matrices(layout, panels.astype(wanted, copy=False).swapaxes(1, 2))
        else:
            weights = packed.reshape(-1, self.size())[:, : layout.sums_at]
            quads = weights.reshape(-1, layout.quads, 16, 4).view(np.uint32)[..., 0]
            operand = _matrices(layout, np.ascontiguousarray(quads.swapaxes(1, 2)).view(np.uint8))
            operand = operand ^ 128 if source.types()[-1][0] == "uint8" else operand.view(np.int8)
        # How NumPy rounds a float product depends on the order in memory.
        original = np.asarray(source.undo(operand), order="C" if operand.itemsize > 1 else "K")
        original.flags.writeable = False
        return original


class Packed:
    """The `load` of a constant that has been packed. `kept` loads it as it was, if it is held in
    both forms because something reads it all the time."""

    def __init__(
        self, packing: Packing, array: Array, position: int, kept: Callable[[], Array] | None
    ) -> None:
        self.packing, self.array, self.position, self.kept = packing, array, position, kept

    def __call__(self) -> Array:
        return self.kept() if self.kept else self.packing.recover(self.array, self.position)


def _from_fields(rows: Array, bits: int, dtype: Element) -> Array:
    return (unpack_bits(rows, bits).astype(np.int16) + integer_limits(dtype)[0]).astype(dtype)


def _matrices(layout: Any, panels: Array) -> Array:
    """Turn `[panel][16][row]` into `[matrix][row][column]`, without the padding."""
    columns = panels.reshape(-1, -(-layout.n // 16) * 16, panels.shape[-1])
    return columns[:, : layout.n, : layout.k].swapaxes(1, 2)


def _by_column(layout: Any, packed: Array, start: int, stop: int, dtype: Any) -> Array:
    section = packed.reshape(-1, layout.panel_bytes)[:, start:stop].view(dtype)
    columns = section.reshape(len(section), -1, 16).swapaxes(1, 2)
    return np.ascontiguousarray(columns).reshape(len(section) * 16, -1)[: layout.columns]


def _nibble_weights(layout: Any, packed: Array) -> Array:
    return _by_column(layout, packed, 0, layout.scales_at, np.uint32).view(np.uint8)


def _nibble_scales(layout: Any, packed: Array) -> Array:
    width = layout.scale_bytes
    bits = _by_column(layout, packed, layout.scales_at, layout.zero_points_at, f"u{width}")
    return (bits.astype(np.uint32) << (32 - 8 * width)).view(np.float32)
