"""`onnxruntime.transformers.io_binding_helper`: type names and bindings for PyTorch programs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from octavo.compat.absent import absent_class
from octavo.compat.binding import IOBinding
from octavo.compat.inference import InferenceSession
from octavo.dtypes.elements import ONNX_NAMES, element, name_of
from octavo.errors import InvalidValueError
from octavo.graph.model import SPELLINGS, Port

__all__ = ["CudaSession", "GpuBinding", "GpuBindingManager", "IOBindingHelper", "TypeHelper"]

_NAMES = {f"tensor({spelling})": name for name, spelling in SPELLINGS.items()}

Shapes = Mapping[str, Sequence[int]]

CudaSession = absent_class("CudaSession", "it runs on the CPU")
GpuBinding = absent_class("GpuBinding", "it runs on the CPU")
GpuBindingManager = absent_class("GpuBindingManager", "it runs on the CPU")


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _numpy_type(_name_of(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_name_of(ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return ONNX_NAMES.index(_name_of(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(name_of(np.dtype(numpy_type)))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return _numpy_type(str(torch_type).removeprefix("torch."))

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {p.name: TypeHelper.ort_type_to_numpy_type(p.type) for p in _ports(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {p.name: TypeHelper.ort_type_to_torch_type(p.type) for p in _ports(ort_session)}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {p.name: TypeHelper.ort_type_to_onnx_type(p.type) for p in _ports(ort_session)}


class IOBindingHelper:
    """Binds a decoder like GPT-2 to flat tensors, each with room for one output."""

    @staticmethod
    def get_output_buffers(
        ort_session: InferenceSession, output_shapes: Shapes, device: Any
    ) -> dict[str, Any]:
        torch, types = import_module("torch"), TypeHelper.get_io_torch_type_map(ort_session)
        return {
            name: torch.empty(math.prod(shape), dtype=types[name], device=device)
            for name, shape in output_shapes.items()
        }

    @staticmethod
    def prepare_io_binding(
        ort_session: InferenceSession,
        input_ids: Any,
        position_ids: Any,
        attention_mask: Any,
        past: Sequence[Any] | None,
        output_buffers: Mapping[str, Any],
        output_shapes: Shapes,
    ) -> IOBinding:
        binding, types = ort_session.io_binding(), TypeHelper.get_io_onnx_type_map(ort_session)
        inputs = {f"past_{layer}": cache for layer, cache in enumerate(past or ())}
        inputs.update(input_ids=input_ids, position_ids=position_ids, attention_mask=attention_mask)
        for name, x in inputs.items():
            if x is not None:
                binding.bind_input(name, *_place(name, x, types[name], x.shape))
        for name in (port.name for port in ort_session.get_outputs()):
            place = _place(name, output_buffers[name], types[name], output_shapes[name])
            binding.bind_output(name, *place)
        return binding

    @staticmethod
    def get_outputs_from_io_binding_buffer(
        ort_session: InferenceSession,
        output_buffers: Mapping[str, Any],
        output_shapes: Shapes,
        return_numpy: bool = True,
    ) -> list[Any]:
        shapes = {port.name: output_shapes[port.name] for port in ort_session.get_outputs()}
        copies = [output_buffers[n][: math.prod(s)].reshape(s).clone() for n, s in shapes.items()]
        return [copy.numpy() for copy in copies] if return_numpy else copies


def _place(
    name: str, tensor: Any, code: int, shape: Sequence[int]
) -> tuple[str, int, int, Sequence[int], int]:
    """Return the arguments that bind a tensor's memory."""
    fits = tensor.is_contiguous() and tensor.numel() >= math.prod(shape)
    if not fits or tensor.dtype != _torch_type(ONNX_NAMES[code]):
        raise InvalidValueError(
            f'"{name}" needs a contiguous tensor of {ONNX_NAMES[code]} with room for {list(shape)}'
        )
    return tensor.device.type, 0, code, shape, tensor.data_ptr()


def _ports(session: InferenceSession) -> list[Port]:
    return [*session.get_inputs(), *session.get_outputs()]


def _type_of(ports: Sequence[Port], name: str) -> str:
    if name not in (types := {port.name: port.type for port in ports}):
        raise InvalidValueError(f'the model has no "{name}"; it has {", ".join(types)}')
    return types[name]


def _name_of(ort_type: str) -> str:
    if ort_type not in _NAMES:
        raise InvalidValueError(f"{ort_type} is not the type of a tensor")
    return _NAMES[ort_type]


def _numpy_type(name: str) -> Any:
    return bool if name == "bool" else element(name).type


def _torch_type(name: str) -> Any:
    if (dtype := getattr(import_module("torch"), name, None)) is None:
        raise InvalidValueError(f"PyTorch has no type for {name}")
    return dtype
