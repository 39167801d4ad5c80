"""What an ONNX graph declares about its inputs and outputs."""

import numpy as np

from octavo.dtypes.elements import Array, from_onnx, name_of
from octavo.formats.onnx_protobuf import TensorProto, TypeProto, ValueInfoProto
from octavo.graph.model import SPELLINGS, Port


def read_port(info: ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    dtype = name_of(from_onnx(tensor.elem_type)) if tensor.elem_type else ""
    shape: list[int | str | None] | None = None
    if tensor.HasField("shape"):
        # Some exporters write -1 for a dimension that is not known.
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        ]
    return Port(info.name, describe_type(info.type), shape, dtype)


def describe_type(declared: TypeProto) -> str:
    """Spell a type as ONNX's schemas do. It is empty if nothing is declared."""
    match declared.WhichOneof("value"):
        case "tensor_type" if declared.tensor_type.elem_type:
            return f"tensor({_element_name(declared.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(declared.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({describe_type(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({describe_type(declared.optional_type.elem_type)})"
        case "map_type":
            key = _element_name(declared.map_type.key_type)
            return f"map({key},{describe_type(declared.map_type.value_type)})"
    return ""


def empty_stack(info: ValueInfoProto) -> Array:
    """Return what stacking no values of this type gives, as a loop that never runs must."""
    port = read_port(info)
    shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
    return np.empty((0, *shape), from_onnx(info.type.tensor_type.elem_type or TensorProto.FLOAT))


def scalar_rank(info: ValueInfoProto) -> int:
    """Return the rank of a value that has one element: 1 if it is declared with any axis."""
    return min(1, len(info.type.tensor_type.shape.dim))


def _element_name(code: int) -> str:
    return SPELLINGS[name_of(from_onnx(code))]
