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
    compiled,
    get_num_threads,
    selected,
    signature,
    types_of,
)
from octavo.tensors.core.tensor import Tensor, elements_of, make

if TYPE_CHECKING:
    from octavo.engine.program import Program
    from octavo.runtime.binding import Binding
    from octavo.runtime.executor import Executor

_VIEWS_KEPT, _SHAPES_KEPT = 1024, 256
_NIBBLE_BLOCKS = (16, 32, 64, 128, 256)


class Weights:
    """The programs that have one view of a tensor as a constant, and what they have packed.

    Graphs are cyclic and wait for the garbage collector, so they reach the arrays only weakly.
    """

    def __init__(self, source: Tensor) -> None:
        assert source._quantization
        self._source = make(source._data, source._dtype.storage)
        self._parameters = source._quantization
        self._values: dict[str, Value] = {}
        self._packed: dict[Hashable, Array] = {}
        self._programs: dict[Hashable, Program] = {}
        self._plans: dict[Hashable, tuple[Executor, Binding]] = {}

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
        executor, binding = plan
        return executor.run(binding, arrays)[0]

    def real(self) -> Value:
        """Build the dequantized weights."""
        parameters = self._parameters
        return dequantizing(
            self._constant("integers", lambda own: elements_of(own._source)),
            self._constant("scales", lambda own: own._parameters.scales),
            self._constant("zero points", lambda own: own._parameters.zero_points),
            axis=parameters.axis or 0,
            block_size=parameters.block_size,
        )

    def nibble_product(self, x: Value, depth_axis: int) -> Value | None:
        """Build a product that keeps the weights in 4 bits, if their blocks suit MatMulNBits."""
        source, block = self._source, self._parameters.block_size
        if source._dtype.bits != 4 or self._parameters.axis != depth_axis:
            return None
        if block not in _NIBBLE_BLOCKS:
            return None
        order, shift = (1 - depth_axis, depth_axis), 8 * source._dtype.is_signed
        columns, depth = (source.shape[axis] for axis in order)

        def codes(own: Weights) -> Array:
            rows = elements_of(own._source).transpose(order)
            return _packed_rows(rows + shift, block).reshape(columns, -1, block // 2)

        def scales(own: Weights) -> Array:
            return own._parameters.scales.transpose(order)

        def zero_points(own: Weights) -> Array:
            return _packed_rows(own._parameters.zero_points.transpose(order) + shift, 2)

        usual = (self._parameters.zero_points + shift == 8).all()
        loaders = [codes, scales] if usual else [codes, scales, zero_points]
        constants = [self._constant(f"{load.__name__} {order}", load) for load in loaders]
        return untyped(
            "com.microsoft.MatMulNBits", x, *constants, K=depth, N=columns, block_size=block
        )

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


def _packed_rows(rows: Array, multiple: int) -> Array:
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % multiple)])
    return Nibbles.pack(padded).packed.reshape(len(rows), -1)


def weights_of(x: Tensor, *, at_once: bool = True) -> Weights | None:
    """Return a quantized tensor's weights: at once, or from the second time they are asked for.

    A plain tensor has none, since NumPy may write to its memory unseen.
    """
    if x._quantization is None:
        return None
    data, known = x._data, x._packed
    if weights := known.get(id(data)):
        return weights
    if not data.size:
        return None
    key = (data.offset if type(data) is Nibbles else data.ctypes.data, data.shape, data.strides)
    if (weights := known.get(key)) is None:
        if len(known) >= _VIEWS_KEPT:
            known.clear()
        weights = known[key] = Weights(x) if at_once or key in known else None
        if weights:  # They keep this array alive, and its identity is quicker to get than the key.
            known[id(data)] = weights
    return weights
