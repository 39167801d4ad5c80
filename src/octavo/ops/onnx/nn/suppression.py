"""NonMaxSuppression: a search with an output of fixed size, and then the list of what it found."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import evaluate
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import WIDE_FLOATS, require_shape
from octavo.ops.core.staged import Evaluate, carrying_sizes
from octavo.ops.core.table import operator


def _non_max_suppression(
    run: Evaluate,
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    check_choice("center_point_box", center_point_box, (0, 1))
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise InvalidValueError(
            f"boxes and scores have shapes {list(boxes.shape)} and {list(scores.shape)}, "
            "but must be [images, boxes, 4] and [images, classes, boxes]"
        )
    max_boxes = 0 if max_output_boxes_per_class is None else max_output_boxes_per_class.item()
    overlap = 0 if iou_threshold is None else iou_threshold.item()
    if not 0 <= overlap <= 1:
        raise InvalidValueError(f"iou_threshold is {overlap}, but must be from 0 to 1")
    if max_boxes <= 0 or not scores.size:
        return np.empty((0, 3), np.int64)
    boxes, scores = widened(boxes), widened(scores)
    floor = None if score_threshold is None else np.array(score_threshold.item(), scores.dtype)
    capacity = carrying_sizes([min(max_boxes, scores.shape[2])])
    inputs = [boxes, scores, capacity, np.array(overlap, boxes.dtype), floor]
    kept, counts = run("octavo.SuppressBoxes", inputs, {"centered": center_point_box}, 2)
    kept = kept[..., : counts.max()]
    image, kind, rank = np.nonzero(np.arange(kept.shape[2]) < counts[..., None])
    return np.stack([image, kind, kept[image, kind, rank]], axis=1, dtype=np.int64)


operator("NonMaxSuppression", WIDE_FLOATS, staged=_non_max_suppression)(
    partial(_non_max_suppression, evaluate)
)


def _suppress_rule(
    boxes: Value, scores: Value, capacity: Value, *thresholds: Value | None, centered: int
) -> tuple[TensorType, TensorType]:
    images, classes, count = scores.shape
    require_shape(boxes, (images, count, 4), "boxes")
    kept = TensorType(np.dtype(np.int32), (images, classes, capacity.shape[1]))
    return kept, TensorType(np.dtype(np.int64), (images, classes))


@operator("octavo.SuppressBoxes", rule=_suppress_rule)
def suppress_boxes(
    boxes: Array,
    scores: Array,
    capacity: Array,
    iou_threshold: Array,
    score_threshold: Array | None = None,
    *,
    centered: int,
) -> tuple[Array, Array]:
    """Return, for each image and class, the boxes that are kept and how many they are.

    `capacity` carries how many there may be. Zeros fill the rest. A score of NaN ranks lowest.
    """
    a, b = np.split(boxes.mT, 2, axis=1)
    ends = (a - b / 2, a + b / 2) if centered else (np.minimum(a, b), np.maximum(a, b))
    corners, max_boxes = np.concatenate(ends, axis=1), capacity.shape[1]
    kept, counts = np.zeros((*scores.shape[:2], max_boxes), "i4"), np.zeros(scores.shape[:2], "i8")
    for image, kind in np.ndindex(scores.shape[:2]):
        row = scores[image, kind]
        order = np.arange(len(row))
        if score_threshold is not None:
            order = order[row > score_threshold]
        order = order[np.argsort(-row[order], kind="stable")]
        found = list(_survivors(corners[image], order, max_boxes, iou_threshold))
        kept[image, kind, : len(found)], counts[image, kind] = found, len(found)
    return kept, counts


def _survivors(corners: Array, order: Array, max_boxes: int, threshold: Any) -> Iterator[int]:
    """Yield the best box and drop those that overlap it too much, again and again."""
    boxes = corners[:, order]
    boxes = np.vstack([boxes, (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])])
    for _ in range(max_boxes):
        if not order.size:
            return
        yield order[0]
        best, boxes, order = boxes[:, :1], boxes[:, 1:], order[1:]
        sides = np.minimum(boxes[2:4], best[2:4]) - np.maximum(boxes[:2], best[:2])
        shared = np.maximum(sides, 0).prod(axis=0)
        kept = ~(shared / (boxes[4] + best[4] - shared) > threshold)
        boxes, order = boxes[:, kept], order[kept]
