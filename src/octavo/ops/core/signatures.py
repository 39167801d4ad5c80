"""Hold a node from a file to its operator's declaration."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import Parameter
from types import UnionType
from typing import Any, Union, get_args, get_origin

from octavo.errors import InvalidModelError, UnsupportedError
from octavo.graph.nodes import Graph, Node
from octavo.ops.core.table import lookup


@cache
def signature(name: str) -> tuple[list[Parameter], dict[str, Parameter], set[Any]]:
    """Return an operator's named inputs, its attributes, and the kinds of all its parameters."""
    parameters = lookup(name).parameters.values()
    inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    attributes = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "outputs"}
    return inputs, attributes, {p.kind for p in parameters}


def check_node(node: Node) -> None:
    """Also fill in, as None, the omitted inputs that the declaration gives no default."""
    inputs, attributes, kinds = signature(node.op)
    if len(node.inputs) > len(inputs) and Parameter.VAR_POSITIONAL not in kinds:
        raise UnsupportedError(f"it has {len(node.inputs)} inputs, but takes at most {len(inputs)}")
    for position, parameter in enumerate(inputs):
        required = parameter.default is parameter.empty
        if required and node.input(position) is None:
            if "None" not in str(parameter.annotation):
                raise InvalidModelError(f"input {parameter.name} is missing")
            node.inputs += [None] * (position + 1 - len(node.inputs))
    if None in node.inputs[len(inputs) :] and not isinstance(None, lookup(node.op).input_kinds[-1]):
        raise InvalidModelError(f"input {node.inputs.index(None, len(inputs))} is missing")
    unknown = sorted(node.attributes.keys() - attributes.keys())
    if unknown and Parameter.VAR_KEYWORD not in kinds:
        raise UnsupportedError(f"attribute {', '.join(unknown)} is not supported")
    for name, parameter in attributes.items():
        if parameter.default is parameter.empty and name not in node.attributes:
            raise InvalidModelError(f"attribute {name} is missing")
        if name in node.attributes and not _has_type(node.attributes[name], parameter.annotation):
            raise InvalidModelError(f"attribute {name} has a value of the wrong type")


def _has_type(attribute: Any, annotation: Any) -> bool:
    """Only ONNX's own operators have a schema, so an attribute is held to its declaration too."""
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (UnionType, Union):
        return any(_has_type(attribute, choice) for choice in arguments)
    if kind in (Sequence, list):
        listed = isinstance(attribute, tuple | list)
        return listed and all(_has_type(item, arguments[0]) for item in attribute)
    if kind is int:
        return isinstance(attribute, int) and -(2**63) <= attribute < 2**63
    if kind is Any or isinstance(kind, str):
        return True
    return isinstance(
        attribute, Graph if kind is Callable else int | float if kind is float else kind
    )
