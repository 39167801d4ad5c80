"""SmoothQuant-style equalization with no samples: from the weights and the normalizations alone.

`(x / f) @ (f * w)` is the same product for any factor `f` on each input channel. A channel that is
large in `x` coarsens its whole row, and one that is large in `w` coarsens every column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.compiler.rewriting import made_by
from octavo.dtypes.elements import Array
from octavo.graph.nodes import Node, Value
from octavo.quantizer.layers import Layer
from octavo.quantizer.links import Links

# The positions of the gain and of any shift among each normalization's inputs. Those before them
# are added together and normalized.
_NORMALIZATIONS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "com.microsoft.SkipLayerNormalization": (2, 3),
    "com.microsoft.SkipSimplifiedLayerNormalization": (2,),
}
# A normalized value reaches about twice its deviation, so a shift counts for half a gain.
_SHIFT_WEIGHT = 0.5
# A channel's weights may grow to this many times the typical channel's.
_MAX_GROWTH = 2
_MAX_RATIO = 16


class _Normalization(NamedTuple):
    """The sizes of the gain and the shift, and the values whose sum is normalized, if known."""

    gain: Array
    shift: Array | float
    terms: Sequence[Value]


def equalizing_factors(links: Links, readers: Sequence[Layer]) -> Array:
    """Return a factor for each channel of the input that these layers share."""
    heights = _relative(np.sqrt(sum(_row_energies(layer.array()) for layer in readers)))
    if (spread := _normalized_spread(links, readers[0].input, len(heights))) is None:
        # Nothing is known of the input, so it takes half of the weights' excess.
        return 1 / np.sqrt(np.maximum(heights, 1))
    return np.maximum(np.minimum(_relative(spread), _MAX_GROWTH / heights), 1)


def _row_energies(weights: Array) -> Array:
    """Sum the squares for each input channel, with each output channel at the same strength."""
    norms = np.einsum("nk,nk->n", weights, weights)
    strengths = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 1e-30)
    return np.einsum("nk,nk,n->k", weights, weights, strengths)


def _relative(sizes: Array) -> Array:
    if not 0 < (typical := np.median(sizes)) < np.inf:
        return np.ones(len(sizes), np.float32)
    return np.clip(sizes / typical, 1 / _MAX_RATIO, _MAX_RATIO).astype(np.float32)


def _normalized_spread(links: Links, value: Value, channels: int) -> Array | None:
    """If a normalization makes this value, say how far each of its channels reaches."""
    if not (own := _normalization(links, value, channels)):
        return None
    # In BERT and its kin, the residual comes from the normalization before, whose large channels
    # are therefore large again in this one's input.
    earlier = (_normalization(links, term, channels) for term in own.terms)
    inherited = next((np.maximum(_relative(x.gain), 1) for x in earlier if x and x.terms), 1)
    return own.gain * inherited + _SHIFT_WEIGHT * own.shift


def _normalization(links: Links, value: Value, channels: int) -> _Normalization | None:
    """Recognise a normalization that is one operator, or spelled out with a gain at its end."""

    def vector(values: Sequence[Value | None]) -> Array | None:
        found = map(links.weights, values)
        arrays = [w.value.constant for w in found if w and w.value.shape == (channels,)]
        return np.nan_to_num(np.abs(arrays[0].astype(np.float32))) if arrays else None

    node, shift = value.producer, None
    if node and node.outputs[0] is value and (places := _NORMALIZATIONS.get(node.op)):
        gain, shift, *_ = (*(vector([node.input(i)]) for i in places), None)
        terms = node.operands[: places[0]]
    else:
        if add := made_by(value, "Add"):
            shift = vector(add.inputs)
        if not (node := _maker(add.operands if add and shift is not None else [value], "Mul")):
            return None
        gain, terms = vector(node.inputs), []
        if division := _maker(node.operands, "Div"):
            terms = (made_by(division.operands[0], "Sub") or division).operands[:1]
    if total := len(terms) == 1 and made_by(terms[0], "Add"):
        terms = total.operands
    return None if gain is None else _Normalization(gain, 0 if shift is None else shift, terms)


def _maker(values: Sequence[Value], operator: str) -> Node | None:
    return next(filter(None, (made_by(value, operator) for value in values)), None)
