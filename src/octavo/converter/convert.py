"""`convert_torch`: one call from a quantized module to a file."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.compat.inference import InferenceSession
from octavo.errors import InvalidTypeError, InvalidValueError, OctavoError, UnsupportedError
from octavo.files import FilePath, has_extension
from octavo.session.packing import pack
from octavo.tensors.interop.pytorch import loaded_torch

if TYPE_CHECKING:
    from onnx import ModelProto

    from octavo.converter.signature import Call, DynamicAxes


@dataclass(frozen=True)
class Conversion:
    """`inputs` has each input's shape, with names for the axes whose size may vary. `errors` has
    each output's distance from the module's, relative to the norm of that."""

    path: Path
    inputs: dict[str, list[int | str | None]]
    errors: dict[str, float]


def convert_torch(
    module: Any,
    example_inputs: Any,
    path: FilePath,
    *,
    dynamic_axes: Mapping[str, Any] | None = None,
    max_error: float | None = None,
) -> Conversion:
    """Write a quantized `torch.nn.Module` as an ONNX file, or as a packed one if `path` ends in
    `.octavo`. Nothing is written unless the result agrees with the module.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Unless
    `dynamic_axes` is given, every axis is dynamic on which the module and the converted model agree
    at another size. `max_error` replaces the limit that the module's own sensitivity sets.
    """
    torch = loaded_torch()
    if torch is None or not isinstance(module, torch.nn.Module):
        raise InvalidTypeError(
            f"convert_torch takes a torch.nn.Module, not {type(module).__name__}"
        )
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"a path is a str or an os.PathLike, not {type(path).__name__}")
    if max_error is not None and not (isinstance(max_error, int | float) and max_error >= 0):
        raise InvalidValueError(f"max_error is {max_error!r}, but must be a number such as 0.05")
    from octavo.converter.signature import Call
    from octavo.formats.onnx_document import read_document
    from octavo.formats.onnx_writer import write_onnx

    call, is_packed = Call(module, example_inputs), has_extension(path, ".octavo")
    with torch.no_grad(), _evaluating(module), _quietly():
        try:
            outputs = list(call(call.inputs))
        except Exception as error:
            raise InvalidValueError(f"the module fails on the example inputs: {error}") from error
        if not outputs:
            raise InvalidValueError("the module returns no tensor, so there is nothing to convert")
        *hopes, last = _choices(call) if dynamic_axes is None else [call.checked_axes(dynamic_axes)]
        for axes in (*hopes, last):
            try:
                model, inputs, errors = _converted(call, outputs, axes, max_error)
                break
            except OctavoError:
                if axes is last:
                    raise
    if is_packed:
        pack(model, path)
    else:
        write_onnx(read_document(model), Path(path))
    return Conversion(Path(path), inputs, errors)


def _choices(call: Call) -> list[DynamicAxes]:
    """A trace may hold a size as a constant. Then only the batch is dynamic, or else nothing."""
    free = call.free_axes()
    batch = {name: {0: axes[0]} for name, axes in free.items() if 0 in axes}
    choices = [free, batch, {}]
    return [axes for i, axes in enumerate(choices) if axes not in choices[:i]]


def _converted(
    call: Call, outputs: list[str], axes: DynamicAxes, max_error: float | None
) -> tuple[ModelProto, dict[str, list[int | str | None]], dict[str, float]]:
    import torch

    from octavo.converter import dynamo, torchscript
    from octavo.converter.checking import (
        ALWAYS_ALLOWED,
        check_by_step,
        output_errors,
        require_within,
    )

    other = call.other_example(axes) if axes else None
    is_scripted = isinstance(call.module, torch.jit.ScriptModule)
    try:
        if is_scripted or torchscript.uses_quantized_tensors(call):
            model, steps = torchscript.export(call, outputs, axes)
        else:
            model, steps = dynamo.export(call, outputs, axes, other or call.inputs), {}
    except OctavoError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch's exporter cannot export the module: {cause}") from error
    examples = [call.inputs, other] if other else [call.inputs]
    with InferenceSession(model) as session:
        inputs = {port.name: list(port.shape or ()) for port in session.get_inputs()}
        found = [output_errors(call, session, example) for example in examples]
    errors = {name: max(each.get(name, 0) for each in found) for name in outputs}
    if max_error is not None:
        require_within(errors, dict.fromkeys(errors, max_error))
    elif max(errors.values()) > ALWAYS_ALLOWED:
        check_by_step(call, model, steps, examples)
    return model, inputs, errors


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """A PT2E module refuses `eval()`, so the flags are set directly."""
    training = [part for part in module.modules() if getattr(part, "training", False)]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of what might go wrong, which the check then settles."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
