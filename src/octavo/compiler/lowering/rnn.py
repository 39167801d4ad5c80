"""Lower the loop of a recurrent layer."""

from __future__ import annotations

from operator import index

from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.dtypes.elements import name_of
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32, I8, I32, LANES, U8
from octavo.kernels.access import Access
from octavo.kernels.elementwise.expressions import obstacle
from octavo.kernels.gemm.layouts.byte_panels import STRETCH
from octavo.kernels.gemm.microkernel import Problem
from octavo.kernels.gemm.microkernels import choose_microkernel
from octavo.kernels.gemm.microkernels.int8 import Int8Microkernel
from octavo.kernels.rnn import Recurrence
from octavo.ops.core.build import op
from octavo.ops.core.shorthand import transpose
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped


def recurrence(schedule: Schedule, node: Node) -> None:
    (x, r, vectors, initial, lengths), attributes = node.operands, node.attributes
    if x.dtype != F32 or not r.is_constant or 0 in r.shape:
        raise NoKernel("the kernel takes float32 and constant recurrent weights")
    if reason := max(obstacle(expr, schedule.target) for expr in attributes["expressions"]):
        raise NoKernel(reason)
    weights, column_sums = (_float_weights(r), None) if r.dtype == F32 else _byte_weights(r)
    outputs = list(map(schedule.allocate, node.outputs))

    def access(value: Value) -> Access:
        return Access.of(schedule.view(value))

    size, activations = index(r.shape[1]), F32 if r.dtype == F32 else U8
    microkernel = choose_microkernel(schedule.target, Problem(activations, m=1, n=size, k=size))
    if issubclass(microkernel, Int8Microkernel):
        activations = microkernel.activations(schedule.target)
    kernel = Recurrence(
        microkernel=microkernel,
        activations=activations,
        steps=x.shape[0],
        batch=x.shape[1],
        size=size,
        backward=tuple(attributes["backward"]),
        ends=tuple(attributes["ends"]),
        expressions=tuple(attributes["expressions"]),
        quantizer=tuple(attributes["quantizer"]),
        vector_count=index(vectors.shape[1]),
        x=access(x),
        weights=access(weights),
        column_sums=access(column_sums) if column_sums else None,
        weight_offset=128 * (r.dtype == U8),
        vectors=access(vectors),
        initial=access(initial),
        lengths=access(lengths),
        y=Access.of(outputs[0]),
        final=Access.of(outputs[1]),
    )
    arithmetic = f"{'float32' if r.dtype == F32 else 'uint8'} x {name_of(r.dtype)}"
    work = kernel.multiply_adds()
    schedule.add(kernel, "recurrence", *outputs, arithmetic=arithmetic, multiply_adds=work)
    for value, view in zip(node.outputs, outputs, strict=True):
        schedule.place(value, view)


def _float_weights(r: Value) -> Value:
    return transpose(_in_groups(r, 1, 1), (0, 4, 3, 1, 5, 2))


def _byte_weights(r: Value) -> tuple[Value, Value]:
    """Return the weights as int8, and the sum of each column of those."""
    signed = op.Sub(cast_to(r, I32), I32.type(128)) if r.dtype == U8 else r
    groups = _in_groups(cast_to(signed, I8), 4, STRETCH)
    column_sums = op.ReduceSum(cast_to(groups, I32), [1, 2], keepdims=0)
    return transpose(groups, (0, 4, 3, 1, 5, 2)), transpose(column_sums, (0, 2, 1, 3))


def _in_groups(r: Value, together: int, multiple: int) -> Value:
    """Pad with zeros to `[direction, group of rows, row, gate, sixteen units, 16]`."""
    count, size, gates, _ = map(index, r.shape)
    padded = op.Pad(r, [0, 0, 0, 0, 0, -size % multiple, 0, -size % LANES])
    _, rows, _, units = padded.shape
    return reshaped(padded, (count, rows // together, together, gates, units // LANES, LANES))
