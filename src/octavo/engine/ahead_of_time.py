"""Work that is done before a model is deployed: packing its weights, and compiling for others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from octavo.compiler.fusion import has_trait
from octavo.compiler.pipeline import schedule_stage
from octavo.compiler.weights import compile_packers
from octavo.dtypes.elements import element, name_of
from octavo.engine.constants import load_packed, packings_among, read_directly
from octavo.engine.plan_cache import Types
from octavo.engine.program import Compiled, Program
from octavo.errors import OctavoError
from octavo.formats.packed_weights import Packed
from octavo.graph.copying import all_nodes
from octavo.graph.dims import Undecided, symbol
from octavo.graph.examples import Example, NeedsExample, blank_example
from octavo.graph.nodes import Graph, Node, TensorType, Value
from octavo.jit import cache, targets
from octavo.jit.targets.target import Target
from octavo.ops.core.table import Trait, lookup
from octavo.runtime.array_addresses import load_address_writer
from octavo.runtime.pool import load_entry_point


def pack_weights(graph: Graph, values: Sequence[Value], stages: Sequence[Compiled]) -> None:
    """Replace by their packed forms the weights that these stages read, and any matrix product's.

    The choice is the generic target's, so that the result is the same on every machine.
    """
    for value in values:
        if isinstance(value.load, Packed):
            value.load = partial(value.load)  # Forget what has been chosen for this machine.
    constants = []
    for stage in dict.fromkeys((part, tuple(types), example) for part, types, example in stages):
        with suppress(OctavoError, Undecided):  # It may be an assumption; real inputs will show.
            constants += _constants(*stage)
    covered = {packing.sources[0].value for packing in packings_among(constants).values()}
    for node in all_nodes(graph):
        if (
            has_trait(node, Trait.LOOKUP) and node.operands[0].is_constant
        ):  # A table tied to some weights.
            constants.append(node.operands[0])
        if has_trait(node, Trait.MATRIX_PRODUCT) and node.input(1) not in covered:
            with suppress(OctavoError, Undecided):
                constants += packings_among(_constants_alone(node))
    packings = packings_among(constants)
    kept = read_directly(constants, packings)
    for value, packing in packings.items():
        load_packed(value, packing, {}, kept)


def compile_for(target: Target, program: Program) -> None:
    """Cache what a machine with this target needs for the plans that a program has so far."""
    assert program.plans
    with cache.compiling():
        load_entry_point(target)
        load_address_writer(target)
        if program.is_deferred:  # The cache has to know that, too.
            with suppress(NeedsExample):
                program.plans.plan(
                    program.graph, program.hints, target, blank_example(program.hints)
                )
        for graph, input_types, example in program.compiled():
            _, plan = program.plans.plan(graph, input_types, target, example)
            compile_packers(plan.constants, target)


def _constants(graph: Graph, input_types: Types, example: Example | None = None) -> list[Value]:
    """Return what the first stage would read."""
    stage, schedule, _ = schedule_stage(graph, input_types, targets.named("generic"), example)
    operands = [value for node in stage.dynamic for value in node.operands if value.is_constant]
    return [*schedule.constants(), *operands]


def _constants_alone(product: Node) -> list[Value]:
    """Return what a product would read, although its place in the graph has no types yet."""
    weights, others = product.operands[1], product.inputs[1:]
    if not weights.is_constant or weights.ndim < 2:
        return []
    accepted = lookup(product.op).accepts
    if "float32" not in accepted:  # Zero points do not change how integers are packed.
        others = [weights]
    elif not all(value is None or value.is_constant for value in others):
        return []
    x, depth = Value(), product.attributes.get("K", weights.shape[-2])
    alone = Node(product.op, [x, *others], [Value()], product.attributes)
    dtype = weights.dtype if name_of(weights.dtype) in accepted else element("float32")
    known = TensorType(dtype, (symbol("rows"), depth))
    return _constants(Graph([x], alone.outputs), [known])
