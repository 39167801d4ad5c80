"""Shuffles of the channels and pixels of images, in either of their usual layouts."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import Shape, checked_integer
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, constant, untyped
from octavo.ops.core.operands import check_choice
from octavo.tensors.core.programs import Plan, cached_plans, one_operator, plan
from octavo.tensors.core.tensor import Tensor
from octavo.tensors.ops.fused import in_usual_order
from octavo.tensors.ops.movement import movement
from octavo.tensors.ops.nn.images import laid_out
from octavo.tensors.ops.nn.layers import Kind, Layer, layer

__all__ = ["channel_shuffle", "depth_to_space", "space_to_depth"]


def _applied(x: Value, *, order: Shape, **attributes: Any) -> Value:
    return one_operator(in_usual_order(x, order), **attributes)


def _shuffled(name: str, x: Array, blocksize: int, mode: str) -> Array:
    source, order = laid_out(x)
    blocksize = checked_integer(blocksize, "blocksize", min_value=1)
    check_choice("mode", mode, ("DCR", "CRD"))
    shuffle = _shuffle_plan(name, x.itemsize, source.shape, order, blocksize, mode)
    return shuffle.run((source,), [np.empty(shuffle.shape, x.dtype)])[0]


@cached_plans
def _shuffle_plan(
    name: str, width: int, shape: Shape, order: Shape, blocksize: int, mode: str
) -> Plan:
    """Types of one width share a kernel."""
    attributes = (("name", name), ("order", order), ("blocksize", blocksize), ("mode", mode))
    return plan(_applied, attributes, ((np.dtype(f"u{width}"), shape),), ((3 if order else 1,),))


@movement("DepthToSpace", selects=False)
def depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    """Move channels into blocks of pixels. PyTorch's `pixel_shuffle` is mode "CRD"."""
    return _shuffled("DepthToSpace", x, blocksize, mode)


@movement("SpaceToDepth", selects=False)
def space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    """Undo `depth_to_space`."""
    return _shuffled("SpaceToDepth", x, blocksize, mode)


def _interleaved(x: Value, *, groups: int, size: int, rank: int) -> Value:
    order = (0, *range(2, rank), 1)
    pixels = untyped("Transpose", x, perm=order)
    split = untyped("Reshape", pixels, constant(np.array([*[0] * (rank - 1), groups, size])))
    swapped = untyped("Transpose", split, perm=(*range(rank - 1), rank, rank - 1))
    merged = untyped("Reshape", swapped, constant(np.array([*[0] * (rank - 1), groups * size])))
    return in_usual_order(merged, order)


@layer()
def channel_shuffle(x: Tensor, groups: int) -> Layer:
    """Interleave `groups` equal runs of the channels of `[N, C, ...]`."""
    shape, groups = x._data.shape, checked_integer(groups, "groups", min_value=1)
    if len(shape) < 3 or shape[1] % groups:
        raise InvalidValueError(f"{list(shape)} is not [N, C, ...] with {groups} equal groups of C")
    attributes = (("groups", groups), ("size", shape[1] // groups), ("rank", len(shape)))
    return Layer(_interleaved, attributes, (), (1,), Kind.MOVEMENT)
