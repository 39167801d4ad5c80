"""The plans behind a library's `quantize` and `dequantize`, from the graphs of eager tensors."""

from __future__ import annotations

from octavo.dtypes.elements import element, to_onnx
from octavo.engine.plan_cache import compile_plan
from octavo.graph.dims import symbol
from octavo.graph.nodes import Graph, TensorType, Value, untyped
from octavo.jit.targets.target import Target
from octavo.jit.values import F32, I32
from octavo.runtime.plan import Plan
from octavo.tensors.core.codec import dequantizing, quantizing

# Every library converts these, and the others only if an input or an output has them.
USUAL_TYPES = ("int8", "uint8", "int32")
STORAGE_TYPES = (*USUAL_TYPES, "int16", "uint16")


def conversion_plans(storage: str, target: Target, *, to_integers: bool) -> list[Plan]:
    """The inputs are `[outer, channels, inner]` or `[outer, channels]`, and then a scale and an
    int32 zero point for each channel."""
    integers, shape = element(storage), tuple(map(symbol, ("outer", "channels", "inner")))
    plans = []
    for rank in (3, 2):
        types = [
            TensorType(F32 if to_integers else integers, shape[:rank]),
            *(TensorType(dtype, shape[1:2]) for dtype in (F32, I32)),
        ]
        x, scales, zero_points = inputs = [Value("", known) for known in types]
        narrow = untyped("Cast", zero_points, to=to_onnx(integers))
        narrow.type = TensorType(integers, shape[1:2])
        if to_integers:
            result = quantizing(x, scales, narrow, dtype=f"q{storage}")
        else:
            result = dequantizing(x, scales, narrow)
        stage, plan = compile_plan(Graph(inputs, [result]), types, target)
        assert stage.rest is None and not plan.functions
        plans.append(plan)
    return plans
