"""Hold a node to ONNX's schema for its operator.

The schemas are in onnx's C++ library, which is slow to import. An operator's own declaration checks
its inputs and attributes, so they are consulted only to explain a refusal, or for an unusual node.
"""

import math
from collections.abc import Mapping
from typing import Any

from octavo.errors import InvalidModelError
from octavo.formats.onnx_protobuf import AttributeProto, NodeProto

_DOMAINS = ("", "ai.onnx.ml")
# How many outputs the common operators that have several may have, in every opset.
USUAL_OUTPUTS = {
    **dict.fromkeys(("Dropout", "GRU", "RNN", "TopK"), 2),
    **dict.fromkeys(("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"), 2),
    **dict.fromkeys(("DynamicQuantizeLinear", "LSTM", "LayerNormalization"), 3),
    **dict.fromkeys(("Attention", "Unique"), 4),
    **dict.fromkeys(("If", "Loop", "Scan", "Split"), math.inf),
}


def is_usual(node: NodeProto) -> bool:
    has_inputs = bool(node.input) or node.op_type == "Constant"
    return has_inputs and len(node.output) <= USUAL_OUTPUTS.get(node.op_type, 1)


def check_against_schema(
    node: NodeProto, given: Mapping[str, AttributeProto], domain: str, version: int
) -> None:
    if domain not in _DOMAINS:
        return
    from onnx import defs

    if not defs.has(node.op_type, version, domain):
        return
    schema = defs.get_schema(node.op_type, version, domain)
    if len(node.input) < schema.min_input:
        raise InvalidModelError(f"input {schema.inputs[len(node.input)].name} is missing")
    if any(node.output[schema.max_output :]):
        raise InvalidModelError(
            f"it has {len(node.output)} outputs, but gives at most {schema.max_output}"
        )
    for name, attribute in given.items():
        declared: Any = schema.attributes.get(name)
        if declared and (expected := declared.type.value) != attribute.type:
            kinds = [AttributeProto.AttributeType.Name(kind) for kind in (attribute.type, expected)]
            raise InvalidModelError(f"attribute {name} is {kinds[0]}, but must be {kinds[1]}")
