"""The functions of the header, which says what each does."""

from __future__ import annotations

from collections.abc import Callable

from octavo.export.glue.handles import destroy_model, map_weights, new_model, refuse_truncated
from octavo.export.glue.language import Function, Glue, LibraryModule, Status, as_int
from octavo.export.glue.processor import best_target, required_target
from octavo.export.glue.quantizing import dequantize, quantize
from octavo.export.glue.records import ANY_SIZE, Model, Port, TargetCode, Tensor, library_of
from octavo.export.glue.running import execute
from octavo.export.glue.tensors import (
    byte_count,
    check_tensor,
    copy_densely,
    free_tensors,
    scalar_type,
)
from octavo.jit.memory import Pointer
from octavo.jit.values import U8, Index, Vec

MAX_THREADS = 1024
_LABEL_BYTES = 200
_INVALID = Status.INVALID_ARGUMENT


def define_interface(module: LibraryModule, prefix: str) -> None:
    functions: dict[str, Callable[..., Index | None]] = {
        "open": _open,
        "close": _close,
        "target": _target,
        "inputs": _inputs,
        "outputs": _outputs,
        "run": _run,
        "free": _free,
        "copy": _copy,
        "quantize": quantize,
        "dequantize": dequantize,
    }
    for name, emit in functions.items():
        module.define(emit, f"{prefix}_{name}")


def _open(b: Glue, path: Vec, threads: Vec, result: Pointer, error: Vec) -> Vec:
    b.clear_message()
    b.refuse_if(result.address.equals(0), _INVALID, "the place for the handle is null")
    result[0] = 0
    b.refuse_if(path.equals(0), _INVALID, "the path of the weights is null")
    count = b.variable(as_int(threads))
    message = f"threads is %lld, but must be from 1 to {MAX_THREADS}, or 0 for every core"
    b.refuse_if((count.value < 0) | (count.value > MAX_THREADS), _INVALID, message, count.value)
    with b.when(count.value.equals(0)):
        count.value = b.system.core_count(b).at_least(1).at_most(MAX_THREADS)
    model = new_model(b, required_target(b).model, count.value)
    model.cache_bytes = b.system.cache_bytes(b)
    status = map_weights(b, model, path, error)
    with b.branch(status.equals(Status.OK)) as (opened, failed):
        with opened:
            result[0] = model.address
        with failed:
            destroy_model(b, model)
    return status


def _close(b: Glue, model: Model) -> None:
    with b.when(~model.is_null):
        destroy_model(b, model)


def _target(b: Glue) -> Vec:
    code = TargetCode(best_target(b))
    b.return_if(code.is_null)
    return code.name


def _inputs(b: Glue, count: Pointer) -> Vec:
    with b.when(count.address.differs(0)):
        count[0] = library_of(b).input_count
    return library_of(b).inputs.address


def _outputs(b: Glue, count: Pointer) -> Vec:
    with b.when(count.address.differs(0)):
        count[0] = library_of(b).output_count
    return library_of(b).outputs.address


def _run(
    b: Glue,
    model: Model,
    inputs: Tensor,
    input_count: Vec,
    outputs: Tensor,
    output_count: Vec,
    error: Vec,
) -> Vec:
    library = library_of(b)
    b.clear_message()
    for side, tensors, count, expected in (
        ("outputs", outputs, output_count, library.output_count),
        ("inputs", inputs, input_count, library.input_count),
    ):
        message = f"the model has %lld {side}, but the array given for them has %lld"
        b.refuse_if(count.differs(expected), _INVALID, message, expected, count)
        b.refuse_if(tensors.is_null & (count > 0), _INVALID, f"the array of {side} is null")
    first = inputs.address.at_least(outputs.address)
    last = inputs.item(input_count).address.at_most(outputs.item(output_count).address)
    b.refuse_if(first < last, _INVALID, "the arrays of inputs and of outputs overlap")
    for _, output in outputs.each(output_count):
        output.clear()
    b.refuse_if(model.is_null, _INVALID, "the handle is null")
    is_own = model.program.address.equals(required_target(b).model.address)
    b.refuse_if(~is_own, _INVALID, "the handle belongs to another library")
    for position, port in library.inputs.each(input_count):
        tensor = inputs.item(position)
        with b.when(_check_input(b, port, tensor, port.name, 0).differs(Status.OK)):
            label = b.stack(U8, _LABEL_BYTES)  # Formatting this is too slow for every run.
            b.print(label, _LABEL_BYTES, f'input "%.{_LABEL_BYTES - 10}s"', port.name)
            b.ret(_check_input(b, port, tensor, label, error))
    refuse_truncated(b, model)
    return execute(b, model, inputs, outputs, error)


@Function
def _check_input(b: Glue, port: Port, tensor: Tensor, label: Vec, error: Vec) -> None:
    b.check(check_tensor(b, tensor, label, error))
    given = scalar_type(b, tensor.dtype)
    b.refuse_if(
        given.storage.differs(port.dtype),
        Status.WRONG_DTYPE,
        "%s is %s, but the model takes %s",
        *(label, given.name, scalar_type(b, port.dtype).name),
    )
    b.refuse_if(
        port.rank.differs(ANY_SIZE) & port.rank.differs(tensor.rank),
        Status.WRONG_SHAPE,
        "%s has rank %lld, but the model takes rank %lld",
        *(label, tensor.rank, port.rank),
    )
    for axis in b.range(port.rank):
        size, declared = tensor.shape[axis], port.shape[axis]
        b.refuse_if(
            declared.differs(ANY_SIZE) & declared.differs(size),
            Status.WRONG_SHAPE,
            "%s has length %lld on axis %lld, but the model takes %lld",
            *(label, size, axis, declared),
        )


def _free(b: Glue, tensors: Tensor, count: Vec) -> None:
    free_tensors(b, tensors, count)


def _copy(b: Glue, tensor: Tensor, destination: Vec, size: Vec, error: Vec) -> None:
    b.clear_message()
    b.check(check_tensor(b, tensor, "the tensor", error))
    needed = byte_count(b, tensor, 0)
    message = "the destination has %lld bytes, but the elements take %lld"
    b.refuse_if(size < needed, _INVALID, message, size, needed)
    b.refuse_if((needed > 0) & destination.equals(0), _INVALID, "the destination is null")
    copy_densely(b, tensor, destination)
