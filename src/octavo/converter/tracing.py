"""Put fragments of ONNX into a TorchScript trace, as placeholders that are replaced afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from onnx import ModelProto

from octavo.converter.fragments import Fragment, Splicer

DOMAIN = "octavo.placeholder"

# Returns the shape of each float32 output from that of the first input, in which None is unknown.
Shapes = Callable[[list[Any]], Sequence[Sequence[int | None]]]
# For the n-th call of a dynamically quantized Linear, the model's value that is its input.
Steps = dict[int, str]
STEP_OPERATORS = ("linear_dynamic", "linear_relu_dynamic")


def operator_name(function: Any) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


@contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


class Placeholders:
    """The fragments of one export."""

    def __init__(self) -> None:
        self._fragments: list[Fragment] = []
        self._steps: list[int] = []

    def begin_step(self) -> None:
        """Mark the next fragment as one at whose input the model is compared with the module."""
        self._steps.append(len(self._fragments))

    def emit(self, fragment: Fragment, shapes: Shapes, *inputs: torch.Tensor) -> Any:
        """Trace a fragment, and return zeros that stand for its output or its tuple of outputs."""
        self._fragments.append(fragment)
        number = len(self._fragments) - 1

        class Placeholder(torch.autograd.Function):
            @staticmethod
            def forward(_: Any, *given: torch.Tensor) -> Any:
                with untraced():
                    zeros = [torch.zeros(*[shape]) for shape in shapes(list(given[0].shape))]  # type: ignore[arg-type]
                return zeros[0] if len(zeros) == 1 else tuple(zeros)

            @staticmethod
            def symbolic(graph: Any, *given: Any) -> Any:
                count, known = len(fragment.outputs), given[0].type()
                used = given[: len(fragment.inputs)]
                made = graph.op(f"{DOMAIN}::Fragment", *used, number_i=number, outputs=count)
                sizes = known.varyingSizes() or [None] * rank
                for value, shape in zip(made if count > 1 else [made], shapes(sizes), strict=True):
                    value.setType(known.with_dtype(torch.float32).with_sizes(list(shape)))
                return made

        with untraced():
            inputs = inputs or (torch.zeros(()),)  # A traced function needs an input.
            rank = inputs[0].ndim
        return Placeholder.apply(*inputs)  # type: ignore[no-untyped-call]

    def replace_in(self, model: ModelProto) -> Steps:
        splicer, nodes, inputs = Splicer(model.graph), [], {}
        for node in model.graph.node:
            if node.domain == DOMAIN:
                number = node.attribute[0].i
                inputs[number] = next(iter(node.input), "")
                nodes += splicer.nodes(self._fragments[number], node.input, node.output)
            else:
                nodes.append(node)
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        opsets = [opset for opset in model.opset_import if opset.domain != DOMAIN]
        model.ClearField("opset_import")
        model.opset_import.extend(opsets)
        return {step: inputs[n] for step, n in enumerate(self._steps) if n in inputs}
