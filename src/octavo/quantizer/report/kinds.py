"""Tell what each of a model's outputs is, from its name, what makes it, and its values."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from octavo.compiler.rewriting import made_by
from octavo.dtypes.elements import Array, is_float
from octavo.graph.model import Model
from octavo.graph.nodes import Node, Value
from octavo.quantizer.masks import filled

Kind = Literal["logits", "probabilities", "embedding", "audio", "values", "labels", "cache"]

_CACHE_NAMES = re.compile(r"^present|past|cache|key_values")
_EMBEDDING_NAMES = re.compile(r"embed|hidden_state|pooler")
_VIEWS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_NORMALIZATIONS = ("LayerNormalization", "LpNormalization", "RMSNormalization")
# A sound has at least this many samples, and most of its energy in the lower frequencies.
_SHORTEST_SOUND = 4096
_TOLERANCE = 1e-2


class Output(NamedTuple):
    """`axis` is that of the classes, or of an embedding's components."""

    kind: Kind
    axis: int = -1


def classify_outputs(model: Model, examples: Sequence[Mapping[str, Any]]) -> dict[str, Output]:
    """`examples` are the float model's outputs on a few samples."""
    return {
        port.name: _classify(port.name.lower(), value, [x[port.name] for x in examples], model)
        for port, value in zip(model.outputs, model.graph.outputs, strict=True)
    }


def _classify(name: str, value: Value, examples: Sequence[Any], model: Model) -> Output:
    maker = _maker(value)
    if _CACHE_NAMES.search(name) or _extends_input(maker, model):
        return Output("cache")
    arrays = [x for x in examples if isinstance(x, np.ndarray) and x.size]
    if arrays and not is_float(arrays[0].dtype) and arrays[0].dtype.kind != "c":
        return Output("labels")
    if not arrays or arrays[0].dtype.kind == "c" or not arrays[0].ndim:
        return Output("values")
    arrays = [x.astype(np.float32, copy=False) for x in arrays]
    for axis in dict.fromkeys((-1, min(1, arrays[0].ndim - 1))):
        if all(x.ndim == arrays[0].ndim and x.shape[axis] > 1 for x in arrays):
            if all(x.min() >= 0 and _are_ones(x.sum(axis=axis)) for x in arrays):
                return Output("probabilities", axis)
            if all(x.max() <= 0 and _are_ones(np.exp(x).sum(axis=axis)) for x in arrays):
                return Output("logits", axis)
    if all(map(_is_sound, arrays)) and "logit" not in name:
        return Output("audio")
    # A map of classes has them where a convolution has its channels.
    axis = 1 if arrays[0].ndim > 3 else -1
    if any(x.ndim != arrays[0].ndim or x.shape[axis] < 2 for x in arrays):
        return Output("values")
    if "logit" in name:
        return Output("logits", axis)
    normalized = maker and maker.op in _NORMALIZATIONS
    if _EMBEDDING_NAMES.search(name) or normalized or all(map(_has_unit_rows, arrays)):
        return Output("embedding", axis)
    return Output("logits" if axis < 0 and _is_linear(maker) and _pick(arrays) else "values")


def _maker(value: Value) -> Node | None:
    while view := made_by(value, *_VIEWS):
        value = view.operands[0]
    return value.producer


def _extends_input(node: Node | None, model: Model) -> bool:
    """A cache of keys or values is an input of the model with the new ones after it."""
    if not node or node.op != "Concat" or node.operands[0] not in model.graph.inputs:
        return False
    shape = model.inputs[model.graph.inputs.index(node.operands[0])].shape or ()
    return len(shape) == 4 and node.attributes["axis"] % 4 > 1


def _are_ones(totals: Array) -> bool:
    return bool((np.abs(totals - 1) < _TOLERANCE).all())


def _has_unit_rows(x: Array) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return _are_ones(np.square(x).sum(axis=-1))


def _is_sound(x: Array) -> bool:
    channels = math.prod(x.shape[1:-1])
    if x.shape[-1] < _SHORTEST_SOUND or channels > 2 or not np.abs(x).max() <= 2:
        return False
    return bool(abs(x.mean()) < 0.2 * x.std() and np.diff(x).std() < x.std())


def _is_linear(node: Node | None) -> bool:
    if node and node.op == "Add":
        return any(made_by(value, "MatMul", "Conv") for value in node.operands)
    return bool(node and node.op in ("MatMul", "Gemm", "Conv"))


def _pick(arrays: Sequence[Array]) -> bool:
    """Whether the rows, taken as logits, each favour a few classes, and not always the same one.
    Quantities of unlike sizes, such as a box's corners, would favour one for certain."""
    winners, entropies = set(), []
    for x in arrays:
        fills = filled(x)
        rows = (x if fills is None else np.where(fills, -np.inf, x)).reshape(-1, x.shape[-1])
        rows = rows[np.isfinite(rows.max(axis=1))][:256]
        if not len(rows) or np.ptp(rows[np.isfinite(rows)]) > 100:
            return False
        shares = np.exp(rows - rows.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        entropies += (-(shares * np.log(shares + 1e-30)).sum(axis=1) / np.log(x.shape[-1])).tolist()
        winners.update(rows.argmax(axis=1).tolist())
    return len(winners) > 1 and bool(np.mean(entropies) < 0.75)
