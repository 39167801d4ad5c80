"""What lowering a chain takes beyond its anchor's own kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from octavo.compiler.fusion import Chain
from octavo.compiler.lowering import maps
from octavo.compiler.lowering.indexing import look_up
from octavo.compiler.lowering.schedule import Schedule
from octavo.compiler.passes.merging import expression_of
from octavo.graph.dims import product
from octavo.graph.expression import Expr, evaluate, operand, with_operands
from octavo.graph.nodes import Value
from octavo.kernels.access import Access
from octavo.kernels.elementwise.reciprocals import suits, without_division
from octavo.kernels.gemm.epilogue import Epilogue
from octavo.runtime.buffers import Address, View


class Tail(NamedTuple):
    """What a kernel does with its accumulators: it stores `result`, which is an expression of them
    and of `inputs`, or that expression's entry in a `table`, and may observe its range."""

    expression: Expr
    inputs: Sequence[View]
    result: Value
    observed_range: Address | None
    table: Address | None = None

    def epilogue(self, inputs: Iterable[Access], output: Access) -> Epilogue:
        """`inputs` and `output` are in the kernel's axes."""
        return Epilogue(self.expression, tuple(inputs), output, self.observed_range, self.table)


def whole_tail(schedule: Schedule, chain: Chain, unplaced: Mapping[Value, View] = {}) -> Tail:
    """`unplaced` has the results of the earlier chains that will be in the same step."""
    observed = schedule.observed_range(chain)
    if chain.epilogue is None:
        return bare_tail(chain)._replace(observed_range=observed)
    sums, operands, result = chain.anchor.outputs[0], chain.epilogue.operands, chain.result
    order = [sums, *(value for value in operands if value is not sums)]
    renumbered = [operand(order.index(value), value.dtype) for value in operands]
    (expression,) = with_operands([expression_of(chain.epilogue)], renumbered)
    expression = _without_constant_divisors(schedule, expression, order)
    views = (unplaced.get(value) or schedule.view(value) for value in order[1:])
    table = schedule.view(chain.table.operands[1]).as_bits().address if chain.table else None
    return Tail(expression, [x.broadcast_to(result.shape) for x in views], result, observed, table)


def _without_constant_divisors(
    schedule: Schedule, expression: Expr, operands: Sequence[Value]
) -> Expr:
    """Quantize by multiplying, if the scales are known to allow it. Many processors take as long to
    divide as to do all the rest of an epilogue."""
    scalars = [i for i, x in enumerate(operands) if x.is_constant and product(x.shape) == 1]
    quicker, scales = without_division(expression, scalars)
    arrays: Any = {i: operands[i].constant for i in scalars}
    known: Any = evaluate(scales, arrays)
    return quicker if schedule.target.has_fma and all(map(suits, known)) else expression


def bare_tail(chain: Chain) -> Tail:
    """Return the tail that only stores the anchor's result, for when layouts allow no more."""
    result = chain.anchor.outputs[0]
    return Tail(operand(0, result.dtype), [], result, None)


def complete(schedule: Schedule, chain: Chain, tail: Tail, output: View) -> None:
    """Record what the step that was just added wrote, and lower what its tail left out."""
    if tail.result is chain.result:
        schedule.place_results(chain, output, tail.observed_range)
    else:
        assert chain.epilogue
        schedule.place(tail.result, output)
        maps.lower_map(schedule, [Chain(chain.epilogue, observer=chain.observer)])
        if chain.table:
            look_up(schedule, chain.table)
