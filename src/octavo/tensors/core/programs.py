"""Small graphs of the operator table, compiled once for each signature as a model would be."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.dtypes.quantization import Shape, checked_integer
from octavo.errors import UnsupportedError
from octavo.graph.nodes import Graph, TensorType, Value, untyped

if TYPE_CHECKING:
    from octavo.engine.plan_cache import PlanCache
    from octavo.engine.program import Program

# Builds the result, or a list of them, from a value for each input, whose dtype and rank are known.
Build = Callable[..., Value | list[Value]]
Attributes = tuple[tuple[str, Any], ...]
# For each of the first inputs, the axes whose sizes are compiled in.
Fixed = tuple[tuple[int, ...], ...]
Types = tuple[tuple[Element, Shape], ...]

# Shared plans outlive every tensor, so they keep no more working memory than this.
_KEPT_BYTES = 1 << 20
# A plan depends on its weights' values. Hashing more than this takes longer than planning again.
_MAX_HASHED_ELEMENTS = 1 << 22


class Plan(NamedTuple):
    """A compiled graph for inputs of certain shapes.

    `run(inputs, outputs=None)` returns the outputs. `launch([*inputs, *outputs])` is quicker, and
    takes only contiguous, aligned arrays. `shape` is that of the first output.
    """

    run: Callable[..., list[Array]]
    launch: Callable[[Sequence[Array]], None]
    shape: Shape


_threads: int | None = None
# Each forgets plans that were made for another number of threads.
on_new_threads: list[Callable[[], None]] = []


def set_num_threads(count: int) -> None:
    """Set how many threads the kernels of tensor operations use. Sessions have their own count."""
    global _threads
    _threads = checked_integer(count, "the number of threads", min_value=1)
    for clear in on_new_threads:
        clear()


def get_num_threads() -> int:
    global _threads
    if _threads is None:
        from octavo.runtime.limits import default_threads

        _threads = default_threads()
    return _threads


def cached_plans(function: Callable[..., Any]) -> Callable[..., Any]:
    """Remember a function's recent results for as long as the number of threads stays the same."""
    cached = lru_cache(maxsize=512)(function)
    on_new_threads.append(cached.cache_clear)
    return cached


def one_operator(x: Value, *, name: str, **attributes: Any) -> Value:
    return untyped(name, x, **attributes)


def signature(types: Types, fixed: Fixed) -> Types:
    """Keep what a kernel is specialized on: the `fixed` axes, and lengths of 0 or 1, which change
    the best loop. Other sizes are -1, and become symbols."""
    axes = [*fixed, *[()] * (len(types) - len(fixed))]
    return tuple(
        (dtype, tuple([n if n < 2 or axis in kept else -1 for axis, n in enumerate(shape)]))
        for (dtype, shape), kept in zip(types, axes, strict=True)
    )


def compiled(
    build: Build, attributes: Attributes, kinds: Types, constants: dict[Hashable, Array]
) -> Program:
    from octavo.engine.program import Program

    hints = [TensorType(*kind) for kind in kinds]
    inputs = [Value(f"input {i}", hint) for i, hint in enumerate(hints)]
    built = build(*inputs, **dict(attributes))
    graph = Graph(inputs, built if isinstance(built, list) else [built])
    return Program(graph, hints, get_num_threads(), constants=constants, plans=_plan_cache(graph))


def _plan_cache(graph: Graph) -> PlanCache | None:
    """With a plan from the user's cache, a process need not even import the compiler."""
    from octavo.engine.plan_cache import PlanCache
    from octavo.formats.graph_json import Encoder
    from octavo.formats.octavo_file import identity_of

    encoder = Encoder(np.ndarray.tolist)
    try:
        description = encoder.graph(graph), encoder.nodes
    except UnsupportedError:  # An attribute is not one of Python's own types.
        return None
    constants = {str(number): v for number, v in enumerate(encoder.values) if v.is_constant}
    if sum(math.prod(value.shape) for value in constants.values()) > _MAX_HASHED_ELEMENTS:
        return None
    arrays = {number: value.constant for number, value in constants.items()}
    identity = identity_of([description, list(arrays)], arrays, encoder.values)
    return PlanCache(identity, owns_weights=False)


@cached_plans
def _shared(build: Build, attributes: Attributes, kinds: Types) -> Program:
    return compiled(build, attributes, kinds, {})


@cached_plans
def plan(build: Build, attributes: Attributes, types: Types, fixed: Fixed = ()) -> Plan:
    """Return what runs a graph on inputs of these types. Contiguous arrays of the same sizes may
    stand in for them, whatever their shapes."""
    return selected(_shared(build, attributes, signature(types, fixed)), types, _KEPT_BYTES)


def selected(program: Program, types: Types, kept_bytes: int | None = None) -> Plan:
    samples = [np.broadcast_to(np.zeros((), dtype), shape) for dtype, shape in types]
    variant, binding = program.select(samples)
    assert variant.rest is None, "the output's shape must follow from the inputs' shapes"
    executor = variant.executor
    if kept_bytes is not None:
        executor.max_kept = kept_bytes
    shape = tuple(binding.outputs[0][0])
    return Plan(partial(executor.run, binding), partial(executor.launch, binding), shape)


def types_of(arrays: Sequence[Array]) -> Types:
    return tuple([(array.dtype, array.shape) for array in arrays])


def run_all(build: Build, *arrays: Array, fixed: Fixed = (), **attributes: Any) -> list[Array]:
    return plan(build, tuple(attributes.items()), types_of(arrays), fixed).run(arrays)


def run(build: Build, *arrays: Array, fixed: Fixed = (), **attributes: Any) -> Array:
    return plan(build, tuple(attributes.items()), types_of(arrays), fixed).run(arrays)[0]


def memory_order(array: Array) -> tuple[int, ...]:
    """Return the order of axes in which an array is contiguous, or else the usual order."""
    usual = tuple(range(array.ndim))
    if array.flags.c_contiguous:
        return usual
    order = tuple(sorted(usual, key=lambda axis: -array.strides[axis]))
    return order if array.transpose(order).flags.c_contiguous else usual


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))
