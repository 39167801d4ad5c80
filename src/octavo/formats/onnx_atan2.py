"""Give a spelled-out atan2 its value at the origin, and a phase its value on the branch cut.

ONNX has no atan2, so exporters write `Atan(y / x)` and then correct the quadrant. Where both are
zero, or both infinite, that is NaN, although the function that was exported has a value there. The
phase of a silent frequency bin is such a case, and one NaN spreads to a model's whole output.

Exporters also give -pi where y is zero and x is negative, and the function gives pi. That matters
for a real signal's first and last frequency bins, whose y is always zero. ONNX Runtime's transform
leaves rounding noise there, which mostly hides the fault. Octavo's is exact, like the source's.

Spellings differ, so an atan2 is known by what it computes on a few points of every quadrant. No
other finite value changes. A bare `Atan(y / x)` is left alone, as is a NaN that a graph tests for.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.nodes import Graph, Node, Value, constant, untyped
from octavo.ops.core.interpreter import run_node
from octavo.ops.core.table import find

_CONVERSIONS = ("Cast", "CastLike", "Identity")
_MOVEMENTS = (*_CONVERSIONS, "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose")
# No spelling is this long. The limit keeps the search linear in the size of the graph.
_MAX_NODES = 64
_GRID = np.meshgrid([-7, -0.25, 0.5, 3], [-5, -0.125, 0.75, 2])
_Y, _X = np.append(_GRID[0], 0), np.append(_GRID[1], -1)  # The last point is on the branch cut.
_TOLERANCE = 0.01  # Enough for float16, and for a pi of three digits.


def complete_atan2(graph: Graph) -> Graph:
    """Change the graph in place, and return it. Doing so again changes nothing."""
    nodes = graph.nodes()
    slopes = [_source(node.operands[0]).producer for node in nodes if node.op == "Atan"]
    divisions = [node for node in dict.fromkeys(slopes) if node and node.op == "Div"]
    if not divisions:
        return graph
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in filter(_is_pointwise, nodes):
        for value in node.operands:
            readers[value].append(node)
    for division in divisions:
        y, x = map(_source, division.operands)
        # Values have no types yet, so try each that the graph's constants may have.
        for dtype in (np.float32, np.float16, np.float64):
            probed = _probe(division, {y: _Y.astype(dtype), x: _X.astype(dtype)}, readers)
            if angles := [value for value in probed if _is_atan2(probed[value])]:
                corners = not any(node.op == "IsNaN" for v in probed for node in readers[v])
                cut = _is_spectrum(y) and not any(probed[angle][-1] > 3 for angle in angles)
                if corners or cut:
                    _complete(angles[0], y, x, corners=corners, cut=cut)
                break
    return graph


def _source(value: Value, through: Sequence[str] = _CONVERSIONS) -> Value:
    """Look back through these operators."""
    for _ in range(_MAX_NODES):
        if not value.producer or value.producer.op not in through:
            break
        value = value.producer.operands[0]
    return value


def _is_spectrum(value: Value) -> bool:
    producer = _source(value, _MOVEMENTS).producer
    return producer is not None and producer.op in ("DFT", "STFT")


def _is_pointwise(node: Node) -> bool:
    declared = find(node.op)
    pointwise = node.op in (*_CONVERSIONS, "Where") or (declared and declared.form == "elementwise")
    return bool(pointwise) and len(node.outputs) == 1 and 0 < len(node.inputs) <= 3


def _probe(
    division: Node, points: Mapping[Value, Any], readers: Mapping[Value, Sequence[Node]]
) -> dict[Value, Any]:
    """Compute the values after the division that depend only on `points` and on scalars."""
    known = dict(points)
    visited: set[Node] = set()

    def compute(value: Value) -> Any:
        node = value.producer
        if value.is_constant and np.size(value.constant) == 1:
            return np.reshape(value.constant, ())
        if value not in known and node and node not in visited and len(visited) < _MAX_NODES:
            visited.add(node)
            if _is_pointwise(node) and all(compute(v) is not None for v in node.operands):
                with suppress(OctavoError):
                    (known[value],) = run_node(node, [v and compute(v) for v in node.inputs])
        return known.get(value)

    later = list(division.outputs)
    for value in later:
        if compute(value) is not None:
            for reader in readers[value][:_MAX_NODES]:
                later += [output for output in reader.outputs if output not in later]
    return {value: known[value] for value in later if value in known}


def _is_atan2(angles: Any) -> bool:
    if angles.dtype.kind != "f" or angles.shape != _Y.shape:
        return False
    return np.allclose(angles[:-1], np.arctan2(_Y, _X)[:-1], rtol=0, atol=_TOLERANCE)


def _complete(angle: Value, y: Value, x: Value, *, corners: bool, cut: bool) -> None:
    """Make `angle` what IEEE 754 says at the `corners`, which are two zeros or two infinities, and
    on the branch `cut`. It keeps its readers."""
    assert angle.producer
    spelled = Value()
    spelled.producer, angle.producer.outputs = angle.producer, [spelled]
    y, x, pi, quarter_pi, zero = (
        untyped("CastLike", value, spelled)
        for value in (y, x, *map(constant, np.array([np.pi, np.pi / 4, 0])))
    )

    def sign(value: Value) -> Value:
        """The reciprocal tells -0 from +0."""
        return untyped("Sign", untyped("Add", value, untyped("Reciprocal", value)))

    on_axis = untyped("Equal", y, zero)
    acute = untyped("Where", on_axis, zero, quarter_pi)
    magnitude = untyped("Where", untyped("Less", sign(x), zero), untyped("Sub", pi, acute), acute)
    places = []
    if corners:
        diagonal = untyped("Equal", untyped("Abs", y), untyped("Abs", x))
        places.append(untyped("And", untyped("IsNaN", spelled), diagonal))
    if cut:
        places.append(untyped("And", on_axis, untyped("Less", x, zero)))
    replaced = untyped("Or", *places) if len(places) > 1 else places[0]
    Node("Where", [replaced, untyped("Mul", sign(y), magnitude), spelled], [angle])
