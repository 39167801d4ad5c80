"""A quantized tensor as the constant weights of compiled products, so that it is packed once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value, untyped
from octavo.ops.core.build import KEPT_ELEMENTS
from octavo.tensors.core.codec import dequantizing
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.programs import (
    Build,
    Fixed,
    Plan,
    compiled,
    get_num_threads,
    selected,
    signature,
    types_of,
)
from octavo.tensors.core.storage import REPACKED_SHARE, Storage, start_address
from octavo.tensors.core.tensor import Tensor, elements_of, make, storage_of

if TYPE_CHECKING:
    from octavo.engine.program import Program

_VIEWS_KEPT, _SHAPES_KEPT = 1024, 256
# The packed views of one tensor hold at most this many times its elements.
_COPIES_KEPT = 2
_NBITS_BLOCKS = (16, 32, 64, 128, 256)


class Weights:
    """The programs that have one view of a tensor as a constant, and what they have packed.

    The first axis is the output channels. In a matrix, rows that were written after packing are
    `stale_rows`: the caller computes their outputs again from `patch`, a copy of just those rows.

    Graphs are cyclic and wait for the garbage collector, so they reach the arrays only weakly.
    """

    def __init__(self, source: Tensor) -> None:
        assert source._quantization
        self.size = source.size
        self.stale_rows: Array | None = None
        self.patch: Tensor | None = None
        self._source = make(source._data, source._dtype.storage)
        self._parameters = source._quantization
        self._values: dict[str, Value] = {}
        self._packed: dict[Hashable, Array] = {}
        self._programs: dict[Hashable, Program] = {}
        self._plans: dict[Hashable, Plan] = {}

    def run(self, build: Build, recipe: Hashable, arrays: list[Array], fixed: Fixed) -> Array:
        """Run a graph whose builder takes the `recipe` and these `weights`. The recipe and the
        first array must decide the types of the other arrays."""
        key = (recipe, get_num_threads(), arrays[0].dtype, arrays[0].shape)
        if (plan := self._plans.get(key)) is None:
            types = types_of(arrays)
            use = (recipe, get_num_threads(), kinds := signature(types, fixed))
            if use not in self._programs:
                attributes = (("recipe", recipe), ("weights", self))
                self._programs[use] = compiled(build, attributes, kinds, self._packed)
            if len(self._plans) >= _SHAPES_KEPT:
                self._plans.clear()
            plan = self._plans[key] = selected(self._programs[use], types)
        return plan.run(arrays)[0]

    def absorb_write(self, addresses: Array) -> bool:
        data = self._source._data
        offsets = addresses - start_address(data)
        reaches = [(n - 1) * stride for n, stride in zip(data.shape, data.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        if not (offsets := offsets[(offsets >= low) & (offsets <= high)]).size:
            return True
        if data.ndim != 2 or min(data.strides) <= 0:
            return False
        row_stride, column_stride = data.strides
        if row_stride > reaches[1]:
            rows = offsets // row_stride
        elif column_stride > reaches[0]:
            rows = offsets % column_stride // row_stride
        else:
            return False
        rows = rows[rows < data.shape[0]]
        if not rows.size:
            return True
        self.stale_rows = np.union1d(rows, rows[:0] if self.stale_rows is None else self.stale_rows)
        self.patch = None
        for program in self._programs.values():
            program.plans = None  # The cache knows its plans by the weights as they were.
        return len(self.stale_rows) * REPACKED_SHARE <= data.shape[0]

    def parts(self) -> tuple[Value, Value, Value]:
        """Build the integers, the scales and the zero points."""
        return (
            self._constant("integers", lambda own: elements_of(own._source)),
            self._constant("scales", lambda own: own._parameters.scales),
            self._constant("zero points", lambda own: own._parameters.zero_points),
        )

    def real(self) -> Value:
        """Build the dequantized weights."""
        axis, block_size = self._parameters.axis or 0, self._parameters.block_size
        return dequantizing(*self.parts(), axis=axis, block_size=block_size)

    def weight_only_product(self, x: Value) -> Value:
        """Build `x @ weights.T` for float32 `x`, in a form that keeps the weights as integers."""
        parameters, bits = self._parameters, self._source._dtype.bits
        axis, block = parameters.axis, parameters.block_size
        if bits <= 8 and axis == 1 and not block:
            return self._scaled_input_product(x)
        if axis == 1 and block in _NBITS_BLOCKS:
            if bits == 4 or (bits == 8 and parameters.has_float_zero_points):
                return self._nbits_product(x, block)
        elif bits <= 8 and not block and parameters.has_float_zero_points:
            return self._nbits_product(x, _NBITS_BLOCKS[-2])
        return untyped("MatMul", x, untyped("Transpose", self.real()))

    def _scaled_input_product(self, x: Value) -> Value:
        """Scales along K move to the input, and their zero points become one dot product."""
        integers, scales, _ = self.parts()
        dtype = self._source._dtype
        middle = (dtype.min + dtype.max + 1) // 2
        one = self._constant("one", lambda _: np.array(1, np.float32))
        center = self._constant("center", lambda _: np.array(middle, dtype.working))
        offsets = self._constant(
            "offsets", lambda own: own._parameters.zero_points.astype(np.float32)[:, None] - middle
        )
        scaled = untyped("Mul", x, scales)
        y = untyped("MatMul", scaled, untyped("Transpose", dequantizing(integers, one, center)))
        return untyped("Sub", y, untyped("MatMul", scaled, offsets))

    def _nbits_product(self, x: Value, block: int) -> Value:
        (columns, depth), bits = self._source.shape, self._source._dtype.bits
        shift, blocks = -self._source._dtype.min, -(-depth // block)

        def by_block(parameter: Array) -> Array:
            by_row = parameter if parameter.ndim == 2 else parameter.reshape(-1, 1)
            return np.broadcast_to(by_row, (columns, blocks))

        def codes(own: Weights) -> Array:
            rows = elements_of(own._source).view(np.uint8) + np.uint8(shift)
            return _packed_rows(rows, block, bits).reshape(columns, blocks, -1)

        def block_scales(own: Weights) -> Array:
            return by_block(own._parameters.scales)

        def block_zero_points(own: Weights) -> Array:
            points = by_block(own._parameters.zero_points) + shift
            return points if points.dtype.kind == "f" else _packed_rows(points, 2, bits)

        centered = (self._parameters.zero_points + shift == 2 ** (bits - 1)).all()
        loaders = [codes, block_scales] if centered else [codes, block_scales, block_zero_points]
        constants = [self._constant(load.__name__, load) for load in loaders]
        sizes = {"K": depth, "N": columns, "block_size": block, "bits": bits}
        return untyped("com.microsoft.MatMulNBits", x, *constants, **sizes)

    def _constant(self, name: str, load: Callable[[Weights], Array]) -> Value:
        """Programs share what they pack from the same value."""
        if name not in self._values:
            array = load(self)
            loader = partial(_loaded, load, weakref.ref(self))
            self._values[name] = Value(name, TensorType(array.dtype, array.shape), loader)
        return self._values[name]


def _loaded(load: Callable[[Weights], Array], owner: Callable[[], Any]) -> Array:
    """A graph keeps what it folds from a small constant, which must not be a view of a large
    one."""
    array = load(owner())
    return array.copy() if array.size <= KEPT_ELEMENTS else array


def _packed_rows(rows: Array, multiple: int, bits: int) -> Array:
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % multiple)])
    return padded if bits == 8 else Nibbles.pack(padded).packed.reshape(len(rows), -1)


def weights_of(x: Tensor, *, at_once: bool = True) -> Weights | None:
    """Return a quantized tensor's weights: at once, or from the second time they are asked for.

    A plain tensor has none, since NumPy may write to its memory unseen.
    """
    if x._quantization is None:
        return None
    data, storage = x._data, storage_of(x)
    if storage.loans:
        storage.check_loans()
    if weights := storage.prepacked.get(id(data)):
        return weights
    if not data.size:
        return None
    key = (start_address(data), data.shape, data.strides)
    if (weights := storage.prepacked.get(key)) is None:
        weights = Weights(x) if at_once or key in storage.prepacked else None
        _evict(storage, data.size if weights else 0)
        storage.prepacked[key] = weights
        if weights:  # They keep this array alive, and its identity is quicker to get than the key.
            storage.prepacked[id(data)] = weights
    return weights


def _evict(storage: Storage, size: int) -> None:
    """Drop the oldest views. A table that grows as `table[:n]` would otherwise keep each length."""
    if len(storage.prepacked) >= _VIEWS_KEPT:
        storage.prepacked = {}
    packed = list(dict.fromkeys(filter(None, storage.prepacked.values()))) if size else []
    excess, dropped = size + sum(w.size for w in packed) - _COPIES_KEPT * storage.size, set()
    for weights in packed:
        if excess > 0:
            excess -= weights.size
            dropped.add(weights)
    if dropped:
        storage.prepacked = {key: w for key, w in storage.prepacked.items() if w not in dropped}
