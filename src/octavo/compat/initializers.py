"""Give a model the weights that its session's options hold."""

from collections.abc import Mapping

from octavo.dtypes.elements import Array, from_onnx
from octavo.errors import InvalidValueError
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_file import locate
from octavo.formats.onnx_protobuf import ModelProto
from octavo.formats.onnx_reader import Source, checked_source


def with_initializers(source: Source, files: ModelFiles, given: Mapping[str, Array]) -> ModelProto:
    """Return a message whose other large tensors are still to be read through `files`."""
    from onnx import numpy_helper

    model = ModelProto()
    source = checked_source(source)
    model.CopyFrom(source if isinstance(source, ModelProto) else locate(source, files))
    for tensor in model.graph.initializer:
        if (array := given.get(tensor.name)) is None:
            continue
        dtype, shape = from_onnx(tensor.data_type), tuple(tensor.dims)
        if (array.dtype, array.shape) != (dtype, shape):
            raise InvalidValueError(
                f'initializer "{tensor.name}" is {dtype}{list(shape)}, '
                f"but the options give {array.dtype}{list(array.shape)}"
            )
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model
