"""Attention over long sequences in eight bits, with ranges that are found as the model runs.

Each query and each key has a scale, and so has each feature of the values. The keys' mean is taken
out first, which a softmax ignores (as in SageAttention, by Zhang and others). A query's weights are
rounded to 255ths of its largest, and divided by their own sum. The compiler recognises all this.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from octavo.compiler.rewriting import made_by
from octavo.dtypes.elements import Array
from octavo.graph.nodes import Node, Value
from octavo.ops.internal.integer_attention import HEAVIEST, ZERO_POINT
from octavo.quantizer.context import Context
from octavo.quantizer.editing import Editor
from octavo.quantizer.links import Links
from octavo.quantizer.running import Feeds, Runner, Tap

# With fewer, finding the ranges takes about as long as the integer products save.
_MIN_QUERIES, _MIN_KEYS = 128, 256
_TINY = np.float32(2**-80)


@dataclass(frozen=True, eq=False)
class Attention:
    """The two products around a softmax, and their multiply-adds in one run."""

    scoring: Node
    weighing: Node
    multiply_adds: int

    def quantize(self, editor: Editor) -> None:
        add, (q, kt), (shares, v) = editor.add, self.scoring.operands, self.weighing.operands
        centred = add("Sub", kt, editor.reduce("ReduceMean", kt, [-1]))
        rounded = (add("Mul", *_rounded(editor, x, axis)) for x, axis in ((q, -1), (centred, -2)))
        editor.replace_inputs(self.scoring, dict(enumerate(rounded)))
        peak = add("Max", editor.reduce("ReduceMax", shares, [-1]), _TINY)
        weights = _whole(editor, add("Mul", shares, add("Div", np.float32(HEAVIEST), peak)), 0)
        total = add("Max", editor.reduce("ReduceSum", weights, [-1]), np.float32(1))
        steps, scales = _rounded(editor, v, -2)
        mean = add("Div", add("MatMul", weights, steps), total, name=self.weighing.name)
        editor.replace(self.weighing.outputs[0], add("Mul", mean, scales))


def long_attention(context: Context, feeds: Feeds) -> list[Attention]:
    """Return the float32 attention that is long enough on these feeds to gain from integers."""
    links = context.links
    # One of an old opset has become another operator, which names it.
    softmaxes = (x for x in links.nodes if x.attributes.get("operator", x.op) == "Softmax")
    found = {x: pair for x in softmaxes if (pair := _around(links, x))}
    shapes: dict[Value, tuple[int, ...]] = {}
    calls = Counter[Value]()

    def note(value: Value, array: Array) -> None:
        calls[value] += 1
        shapes[value] = array.shape if array.dtype == np.float32 else ()

    operands = {x: (*pair[0].operands, pair[1].operands[1]) for x, pair in found.items()}
    if watched := dict.fromkeys(x for values in operands.values() for x in values):
        context.progress("Sizing attention", 0, 0)
        Runner(context.model, context.threads, [Tap(x, partial(note, x)) for x in watched])(feeds)
    chosen = []
    for softmax, values in operands.items():
        q, kt, v = (shapes.get(x, ()) for x in values)
        if len(q) not in (3, 4) or softmax.attributes.get("axis", -1) % len(q) != len(q) - 1:
            continue
        if q[:-2] == kt[:-2] == v[:-2] and q[-2] >= _MIN_QUERIES and kt[-1] >= _MIN_KEYS:
            work = int(np.prod(q[:-1])) * kt[-1] * (q[-1] + v[-1]) * calls[values[0]]
            chosen.append(Attention(*found[softmax], work))
    return chosen


def _around(links: Links, softmax: Node) -> tuple[Node, Node] | None:
    """Find the products, if nothing else sees the scores, whose mean will change."""
    shares = softmax.outputs[0]
    # An export that can also give the weights reshapes them by head, and back.
    if (split := links.only_reader(shares, "Reshape")) and (
        merge := links.only_reader(split.outputs[0], "Reshape")
    ):
        shares = merge.outputs[0]
    if [x and x.op for x in links.readers[shares]] == ["IsNaN", "Where"]:
        shares = next(filter(None, links.readers[shares][1:])).outputs[0]
    weighing = links.only_reader(shares, "MatMul")
    scoring = _scoring(links, softmax.operands[0])
    if not scoring or not weighing or weighing.operands[0] is not shares:
        return None
    has_weights = any(map(links.weights, (*scoring.operands, *weighing.operands)))
    return None if has_weights else (scoring, weighing)


def _scoring(links: Links, scores: Value) -> Node | None:
    """Look through a constant factor and any biases."""
    node = made_by(scores, "MatMul", "Add", "Mul", "Div")
    if not node or len(links.readers[scores]) > 1:
        return None
    if node.op == "MatMul":
        return node
    for inner, other in (node.operands, node.operands[::-1])[: 1 if node.op == "Div" else 2]:
        is_number = (factor := links.weights(other)) and factor.value.constant.size == 1
        if (node.op == "Add" or is_number) and (found := _scoring(links, inner)):
            return found
    return None


def _rounded(editor: Editor, x: Value, axis: int) -> tuple[Value, Value]:
    """Return whole numbers within 127 of zero, and their scales, which are shared along an axis."""
    add = editor.add
    reach = add("Max", editor.reduce("ReduceMax", add("Abs", x), [axis]), _TINY)
    steps = _whole(editor, add("Mul", x, add("Div", np.float32(127), reach)), ZERO_POINT)
    return steps, add("Div", reach, np.float32(127))


def _whole(editor: Editor, x: Value, zero_point: int) -> Value:
    unit = np.float32(1), np.uint8(zero_point)
    return editor.add("DequantizeLinear", editor.add("QuantizeLinear", x, *unit), *unit)
