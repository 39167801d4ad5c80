"""Plausible inputs for a model that comes with none, going by the conventions of exporters."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from octavo.dtypes.elements import Array, element, integer_limits, is_integer
from octavo.dtypes.quantization import checked_integer
from octavo.errors import InvalidValueError, TooLargeError, UnsupportedError
from octavo.graph.model import Port
from octavo.runtime.binding import guard_values
from octavo.runtime.limits import physical_memory
from octavo.runtime.plan import Plan

Shape = tuple[int, ...]
# A dimension's name, or its input and axis if it has none.
Key = str | tuple[str, int]
Dims = Mapping[str, int | Sequence[int]]

_TOKENS, _PIXELS, _SAMPLES, _HEAD_SIZE = 128, 224, 16_000, 64
# Even a model of characters or amino acids has this many tokens.
_VOCABULARY = 16


def invent_feeds(ports: Sequence[Port], dims: Dims, plan: Plan | None = None) -> dict[str, Array]:
    shapes = invent_shapes(ports, dims, plan)
    needed = sum(8 * math.prod(shape) for shape in shapes.values())
    if needed > physical_memory():
        raise TooLargeError(f"inventing inputs of these sizes needs {needed:,} bytes")
    ports, random = [port for port in ports if port.name in shapes], np.random.default_rng(0)
    lengths = _lengths(ports, lambda port: shapes[port.name])
    return {
        port.name: _values(port, shapes[port.name], *lengths, random).astype(element(port.dtype))
        for port in ports
    }


def invent_shapes(ports: Sequence[Port], dims: Dims, plan: Plan | None = None) -> dict[str, Shape]:
    """`dims` has sizes of named dimensions, and whole shapes of inputs. Other sizes are guessed,
    and then corrected where the model's plan requires something of them."""
    ports = [port for port in ports if not port.type.startswith("optional")]
    for port in ports:
        if not port.dtype:
            kind = port.type or "of no declared type"
            raise UnsupportedError(f'input "{port.name}" is {kind}, which cannot be invented')
    sizes, whole = _requested(ports, dims)
    fixed = set(sizes)
    # A cache comes first, since it is the only input that shows which dimension is the past.
    for port in sorted(ports, key=lambda port: not _is_cache(port)):
        for axis, key in _free_axes(port):
            sizes.setdefault(key, _guess(port, axis))

    def shape_of(port: Port) -> Shape:
        free = {axis: sizes[key] for axis, key in _free_axes(port)}
        declared = (n if isinstance(n, int) else free[i] for i, n in enumerate(port.shape or ()))
        return whole.get(port.name) or tuple(declared)

    # A decoder's mask covers the past as well as the new tokens.
    shared = {key for port in ports if not _is_mask(port) for _, key in _free_axes(port)}
    for port in filter(_is_mask, ports) if any(map(_is_tokens, ports)) else ():
        last = dict(_free_axes(port)).get(len(port.shape or ()) - 1)
        if last and last not in fixed | shared and "encoder" not in port.name:
            sizes[last] = sum(_lengths(ports, shape_of))

    if plan and [len(places) for places in plan.inputs] == [len(shape_of(p)) for p in ports]:

        def guards() -> list[int]:
            return guard_values(plan, [*map(shape_of, ports)])

        _satisfy(guards, sizes, [key for key in reversed(sizes) if key not in fixed])
    return {port.name: shape_of(port) for port in ports}


def _lengths(ports: Sequence[Port], shape_of: Callable[[Port], Shape]) -> tuple[int, int]:
    """Return the numbers of past tokens and of new ones."""
    past = next((shape_of(port)[-2] for port in ports if _is_cache(port)), 0)
    return past, next((shape_of(port)[1] for port in ports if _is_tokens(port)), 1)


def _satisfy(guards: Callable[[], list[int]], sizes: dict[Key, int], free: Sequence[Key]) -> None:
    """Move free sizes, alone and then with their equals, to make the guards hold.

    A guard is a number that must not be negative, and is nearly always linear in each size.
    """

    def guards_with(keys: Sequence[Key], size: int) -> list[int]:
        sizes.update(dict.fromkeys(keys, size))
        return guards()

    for together, key in product((False, True), free):
        start, before = sizes[key], guards()
        if min(before, default=0) >= 0:
            return
        keys = [other for other in free if sizes[other] == start] if together else [key]
        after = guards_with(keys, start + 1)
        slopes = [(old, new - old) for old, new in zip(before, after, strict=True) if old < 0]
        moves = {-(old // slope) if slope > 0 else old // -slope for old, slope in slopes if slope}
        tried = [start, *(start + move for move in sorted(moves) if start + move > 0)]
        tried += [2 * start, 4 * start]  # After a stride, one more may change nothing.
        shortfalls = [sum(max(-guard, 0) for guard in guards_with(keys, size)) for size in tried]
        sizes.update(dict.fromkeys(keys, tried[np.argmin(shortfalls)]))


def _requested(ports: Sequence[Port], dims: Dims) -> tuple[dict[Key, int], dict[str, Shape]]:
    named = [key for port in ports for _, key in _free_axes(port) if isinstance(key, str)]
    by_name = {port.name: port for port in ports}
    sizes: dict[Key, int] = {}
    whole: dict[str, Shape] = {}
    for name, given in dims.items():
        label = f'a size of "{name}"'
        shape = tuple(checked_integer(n, label, min_value=0) for n in np.ravel(given).tolist())
        if name in named and len(shape) == 1:
            sizes[name] = shape[0]
        elif port := by_name.get(name):
            if port.shape is not None and len(port.shape) != len(shape):
                raise InvalidValueError(
                    f'input "{name}" has {len(port.shape)} dimensions, not {len(shape)}'
                )
            whole[name] = shape
            sizes |= {key: shape[axis] for axis, key in _free_axes(port)}
        elif name in named:
            raise InvalidValueError(f'"{name}" is one dimension, so it takes one size')
        else:
            listed = ", ".join(f'"{known}"' for known in dict.fromkeys(named)) or "none"
            raise InvalidValueError(
                f'there is no dimension or input "{name}"; the named dimensions are {listed}'
            )
    return sizes, whole


def _free_axes(port: Port) -> list[tuple[int, Key]]:
    sizes = enumerate(port.shape or ())
    return [(axis, size or (port.name, axis)) for axis, size in sizes if not isinstance(size, int)]


def _guess(port: Port, axis: int) -> int:
    shape = port.shape or []
    name, rank = str(shape[axis]).lower(), len(shape)
    if "batch" in name or (axis == 0 and rank > 1 and not re.search("seq|len|time", name)):
        return 1
    if _is_cache(port):
        return {rank - 2: 0, rank - 1: _HEAD_SIZE}.get(axis, 1)
    if re.search("sample|audio|wave|input_values", f"{name} {port.name}") and rank <= 2:
        return _SAMPLES
    if rank == 4 and not _is_mask(port):
        channels_last = shape[3] in (1, 3, 4) or "channel" in str(shape[3])
        return 3 if axis == (3 if channels_last else 1) else _PIXELS
    return 1 if rank == 1 and not re.search("seq|len|time", name) else _TOKENS


def _values(port: Port, shape: Shape, past: int, length: int, random: np.random.Generator) -> Array:
    name, dtype = port.name.lower(), element(port.dtype)
    if dtype.hasobject:
        return np.full(shape, "text")
    if _is_mask(port):
        return np.ones(shape)
    if dtype.kind == "b":
        return np.full(shape, past > 0 if "cache" in name else True)
    if not is_integer(dtype):
        return random.standard_normal(shape, np.float32)
    if dtype.itemsize == 1:
        return random.integers(*integer_limits(dtype), shape, endpoint=True)
    if "position" in name and shape:
        return np.broadcast_to(past + np.arange(shape[-1]), shape)
    if re.search("type|segment", name):
        return np.zeros(shape)
    if "len" in name:
        # GroupQueryAttention's seqlens_k is the position of the last token.
        return np.full(shape, past if "past" in name else past + length - ("seqlens_k" in name))
    return random.integers(1, _VOCABULARY, shape) if _is_tokens(port) else np.ones(shape)


def _is_cache(port: Port) -> bool:
    named = re.search("past|cache", port.name.lower()) and ".encoder." not in port.name
    return bool(named) and len(port.shape or ()) >= 3


def _is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def _is_tokens(port: Port) -> bool:
    """Whether this looks like a decoder's or an encoder's new tokens, or their embeddings."""
    named = re.search("input_ids|token_ids|tokens|inputs_embeds", port.name.lower())
    return bool(named) and len(port.shape or ()) >= 2
