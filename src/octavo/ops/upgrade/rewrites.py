"""Rewrite nodes of older opsets in today's form.

Most changes only turned an attribute into an input of the same name, and one rule covers those. An
upgrade that needs to know shapes becomes one of the composites in `old_forms`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import ONNX_NAMES
from octavo.errors import InvalidModelError, UnsupportedError
from octavo.graph.model import SPELLINGS
from octavo.graph.nodes import Node, Value, constant, untyped
from octavo.ops.core.signatures import check_node, signature
from octavo.ops.core.table import find

NEWEST_OPSET = 29
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_RETIRED = ("Scatter", "Upsample")
_OLD_FORMS = ("AlignAt", "BatchedScan", "OverTrailingAxes", "PerChannel", "ResizeFromCorner")
# The attribute in which each classifier lists labels that are integers.
_CLASSIFIERS = {
    "ai.onnx.ml.LinearClassifier": "classlabels_ints",
    "ai.onnx.ml.SVMClassifier": "classlabels_ints",
    "ai.onnx.ml.TreeEnsembleClassifier": "classlabels_int64s",
}

Upgrade = Callable[[Node], Sequence[Value] | None]
_upgrades: dict[str, list[tuple[int, Upgrade]]] = {}


def is_known(name: str) -> bool:
    """Return whether a model file may use this operator."""
    return not name.startswith("octavo.") and (name in _RETIRED or find(name) is not None)


def upgrade(node: Node, version: int) -> Sequence[Value]:
    """Return the values that stand for the outputs of a node from this opset of its domain."""
    outputs: Sequence[Value] = node.outputs
    node.attributes.pop("consumed_inputs", None)  # A hint about buffers, before opset 6.
    for changed_in, change in _upgrades.get(node.op, ()):
        if version < changed_in:
            outputs = change(node) or outputs
    if "." not in node.op:
        for position, parameter in enumerate(signature(node.op)[0]):
            if parameter.name in node.attributes:
                _set_input(node, position, _array(node.attributes.pop(parameter.name)))
    check_node(node)
    return outputs


def check_upgraded(node: Node) -> None:
    """Refuse a node that `upgrade` could not have given."""
    old_form = node.op in (f"octavo.{name}" for name in _OLD_FORMS)
    if not old_form and (not is_known(node.op) or node.op in _RETIRED):
        raise UnsupportedError(f"operator {node.op} is not supported")
    if node.attributes.get("operator", "Softmax") not in ("Softmax", "LogSoftmax", "Hardmax"):
        raise InvalidModelError("attribute operator must name Softmax or one of its kin")
    check_node(node)


def _array(data: Any) -> Value:
    array = np.array(data, np.float32 if np.size(data) and np.array(data).dtype == float else None)
    array = array if array.size else array.astype(np.int64)
    array.flags.writeable = False
    return constant(array)


def _set_input(node: Node, position: int, value: Value) -> None:
    if node.input(position) is not None:
        raise InvalidModelError(f"input {position} is also given as an attribute")
    node.inputs += [None] * (position + 1 - len(node.inputs))
    node.inputs[position] = value


def _before(version: int, *names: str) -> Callable[[Upgrade], Upgrade]:
    """Register a change to a node. It may return other values to use as the node's outputs."""

    def register(change: Upgrade) -> Upgrade:
        for name in names:
            _upgrades.setdefault(name, []).append((version, change))
        return change

    return register


def _defaults_before(version: int, name: str, **defaults: Any) -> None:
    _before(version, name)(lambda node: node.attributes.update(defaults | node.attributes))


_defaults_before(4, "Concat", axis=1)
_defaults_before(6, "Selu", alpha=1.6732, gamma=1.0507)
_defaults_before(11, "Clip", min=-_LARGEST_FLOAT, max=_LARGEST_FLOAT)
_defaults_before(16, "RoiAlign", coordinate_transformation_mode="output_half_pixel")
_defaults_before(20, "DFT", axis=1)
_defaults_before(29, "HammingWindow", alpha=25 / 46, beta=21 / 46)


@_before(7, "BatchNormalization", "Dropout", "Gemm", "GRU", "LSTM", "RNN")
def _drop_hints(node: Node) -> None:
    """These said what the number of outputs and the shapes say too."""
    for name in ("is_test", "broadcast", "output_sequence"):
        node.attributes.pop(name, None)


@_before(7, "Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
def _broadcast_from_axis(node: Node) -> None:
    axis = node.attributes.pop("axis", None)
    if node.attributes.pop("broadcast", 0) and axis is not None and len(node.operands) == 2:
        node.inputs[1] = untyped("octavo.AlignAt", *node.inputs, axis=axis)


@_before(7, "PRelu")
def _slope_for_each_channel(node: Node) -> None:
    if len(node.operands) == 2:
        node.inputs[1] = untyped("octavo.AlignAt", *node.inputs, axis=1)


@_before(6, "Cast")
def _cast_to_name(node: Node) -> None:
    if "to" in node.attributes:
        codes = {spelling.upper(): ONNX_NAMES.index(name) for name, spelling in SPELLINGS.items()}
        if (name := node.attributes["to"]) not in codes:
            raise InvalidModelError(f"there is no data type called {name!r}")
        node.attributes["to"] = codes[name]


@_before(18, "Squeeze", "Split", "Slice")
def _drop_empty_lists(node: Node) -> None:
    for name in ("axes", "split"):
        if node.attributes.get(name) == ():
            del node.attributes[name]


@_before(18, "Split")
def _split_evenly(node: Node) -> None:
    if "split" not in node.attributes and node.input(1) is None:
        node.attributes["num_outputs"] = len(node.outputs)


@_before(10, "TopK")
def _count_as_input(node: Node) -> None:
    if "k" in node.attributes:
        _set_input(node, 1, _array([node.attributes.pop("k")]))


@_before(2, "Pad")
def _rename_paddings(node: Node) -> None:
    if "paddings" in node.attributes:
        node.attributes["pads"] = node.attributes.pop("paddings")


@_before(11, "Clip", "Pad")
def _scalars_as_inputs(node: Node) -> None:
    for name, position in ({"min": 1, "max": 2} if node.op == "Clip" else {"value": 2}).items():
        if name in node.attributes and node.input(0):
            scalar = _array(node.attributes.pop(name))
            _set_input(node, position, untyped("CastLike", scalar, node.inputs[0]))


@_before(10, "Dropout")
def _mask_like_data(node: Node) -> list[Value]:
    return [*node.outputs[:1], *(untyped("CastLike", m, node.input(0)) for m in node.outputs[1:])]


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _flatten_from_axis(node: Node) -> None:
    if (axis := node.attributes.get("axis", 1)) != -1:
        node.attributes |= {"axis": axis, "operator": node.op}
        node.op = "octavo.OverTrailingAxes"


@_before(NEWEST_OPSET + 1, "Scatter")
def _rename_scatter(node: Node) -> None:
    node.op = "ScatterElements"


@_before(NEWEST_OPSET + 1, "Upsample")
@_before(11, "Resize")
def _resize_from_corner(node: Node) -> None:
    attributes = node.attributes
    if "height_scale" in attributes and "width_scale" in attributes:
        attributes["scales"] = (1.0, 1.0, *map(attributes.pop, ("height_scale", "width_scale")))
    if "scales" in attributes:
        _set_input(node, 1, _array(attributes.pop("scales")))
    if attributes.get("mode") == "bilinear":
        attributes["mode"] = "linear"
    node.op = "octavo.ResizeFromCorner"


@_before(20, "GridSample")
def _rename_modes(node: Node) -> None:
    if node.attributes.get("mode") in ("bilinear", "bicubic"):
        node.attributes["mode"] = node.attributes["mode"].removeprefix("bi")


@_before(14, "BatchNormalization")
def _training_by_outputs(node: Node) -> list[Value] | None:
    if len(node.outputs) > 3:
        raise UnsupportedError("the outputs saved_mean and saved_var are not supported")
    if len(node.outputs) > 1:
        node.attributes["training_mode"] = 1
    if node.attributes.pop("spatial", 1):
        return None
    if len(node.outputs) != 1 or len(node.operands) != 5:
        raise UnsupportedError("spatial=0 is supported only with five inputs and one output")
    x, *statistics = node.operands
    node.inputs = [
        untyped("Flatten", x),
        *(untyped("Reshape", s, _array([-1])) for s in statistics),
    ]
    return [untyped("Reshape", node.outputs[0], untyped("Shape", x), allowzero=1)]


@_before(21, "GroupNormalization")
def _parameters_for_each_channel(node: Node) -> None:
    node.inputs[1:] = [
        p and untyped("octavo.PerChannel", node.inputs[0], p) for p in node.inputs[1:]
    ]


@_before(9, "MeanVarianceNormalization")
def _axes_from_across_channels(node: Node) -> list[Value] | None:
    axes = (0, 1, 2, 3) if node.attributes.pop("across_channels", 0) else (0, 2, 3)
    axes = node.attributes.setdefault("axes", axes)
    if node.attributes.pop("normalize_variance", 1):
        return None
    return [untyped("Sub", x, untyped("ReduceMean", x, _array(axes))) for x in node.operands]


@_before(9, "Scan")
def _scan_each_batch(node: Node) -> None:
    node.op = "octavo.BatchedScan"


@_before(NEWEST_OPSET + 1, *_CLASSIFIERS)
def _look_up_string_labels(node: Node) -> list[Value] | None:
    """Strings never enter a plan. With numbers for labels, all but the last look-up compiles."""
    names, numbered = node.attributes.get("classlabels_strings"), _CLASSIFIERS[node.op]
    if not names or node.attributes.get(numbered) or not node.outputs:
        return None
    node.attributes |= {"classlabels_strings": (), numbered: tuple(range(len(names)))}
    label, *scores = node.outputs
    return [untyped("Gather", constant(np.array(names, object)), label), *scores]
