"""Turn steps over symbolic buffers into a plan: compile kernels and place the buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octavo.dtypes.elements import name_of
from octavo.graph.dims import Index, Shape, Size, symbol, symbols_in
from octavo.jit import cache
from octavo.jit.indices import planned
from octavo.jit.targets.target import Target
from octavo.runtime import arena, frame
from octavo.runtime.buffers import Address, Buffer, View
from octavo.runtime.kernel import Kernel, compile_kernel, scratch_bytes
from octavo.runtime.plan import (
    SETTINGS,
    THREADS,
    HostStep,
    JumpStep,
    NativeStep,
    Plan,
    Summary,
    Tensor,
)
from octavo.runtime.sizes import SizeCompiler
from octavo.runtime.staging import split_arguments


@dataclass(frozen=True)
class HostCall:
    function: Any
    inputs: Sequence[View]
    outputs: Sequence[View]


@dataclass(eq=False)
class Jump:
    """Go on at `target`, unless there is a `condition`, a byte, that is set. Without a target it
    only marks a place."""

    condition: Address | None = None
    target: Step | None = None


@dataclass(frozen=True, eq=False)
class Step:
    """One action, with the fields of its `Summary`."""

    action: Kernel | HostCall | Jump
    kind: str = ""
    arithmetic: str = ""
    name: str = ""
    reason: str = ""
    shape: Shape = ()
    multiply_adds: Index = 0

    @cached_property
    def split(self) -> tuple[Any, list[Size | Address]]:
        """A kernel's template and its arguments."""
        return split_arguments(self.action)

    @cached_property
    def buffers(self) -> list[Buffer]:
        if isinstance(self.action, Jump):
            return [self.action.condition.buffer] if self.action.condition else []
        if isinstance(self.action, HostCall):
            return [view.buffer for view in (*self.action.inputs, *self.action.outputs)]
        return [field.buffer for field in self.split[1] if isinstance(field, Address)]


def assemble(
    steps: Sequence[Step],
    inputs: Sequence[View],
    outputs: Sequence[View],
    guards: Iterable[Size],
    target: Target,
    shapes: Sequence[Shape] | None = None,
    caches: Sequence[tuple[int, int]] = (),
    results: Mapping[Step, Mapping[str, View]] = {},
    scalars: Sequence[int] = (),
) -> Plan:
    """Inputs and outputs are whole buffers, and contiguous but for `caches`. Each symbol stands
    alone in `shapes`, which are the inputs' shapes before any of their symbols was solved.
    `results` has the model's named values that each step completes. For `scalars`, see `Plan`."""
    shapes = shapes or [view.shape for view in inputs]
    given = [*shapes, SETTINGS]
    axes = {size: (i, axis) for i, shape in enumerate(given) for axis, size in enumerate(shape)}
    names = list(dict.fromkeys(name for size in axes for name in symbols_in(size)))
    sizes = SizeCompiler(names)

    numbers = {step: number for number, step in enumerate(steps)}
    uses = _uses(numbers)
    constants = list(dict.fromkeys(b for used in uses for b in used if b.kind == "constant"))
    arrays = [view.buffer for view in (*inputs, *outputs)]
    bases = {b: frame.FRAME_HEADER + i for i, b in enumerate([*constants, *arrays])}
    starts, zeroed_bytes, scratch_start = arena.lay_out(uses, sizes)

    assembler = _Assembler(target, sizes, bases, starts, numbers)
    with cache.compiling():
        assembled = [assembler.step(step, results.get(step, {})) for step in steps]
    indices = assembler.indices
    # A spare cache line keeps the threads' scratch memory apart.
    stride = sizes.combine("max", indices(assembler.scratch_bytes))
    stride = sizes.combine("add", [stride, sizes.index_of(8 * frame.LINE)])
    scratch = sizes.combine("mul", [stride, sizes.index_of(THREADS)])
    return Plan(
        inputs=list(map(indices, shapes)),
        settings=list(indices(SETTINGS)),
        symbols=[axes[symbol(name)] for name in names],
        guards=list(indices(guards)),
        sizes=sizes.program,
        outputs=[(name_of(view.dtype), indices(view.shape)) for view in outputs],
        steps=assembled,
        zeroed_bytes=zeroed_bytes,
        scratch_start=scratch_start,
        scratch_stride=stride,
        arena_bytes=sizes.combine("add", [scratch_start, scratch]),
        constants=[buffer.source for buffer in constants],
        functions=assembler.functions,
        caches=caches,
        scalars=scalars,
    )


def _uses(numbers: Mapping[Step, int]) -> list[list[Buffer]]:
    """Return each step's buffers. One that a loop shares with the steps around it has to last
    through every iteration, so both ends of the loop use it."""
    uses = [[buffer.owner for buffer in step.buffers] for step in numbers]
    for step, last in numbers.items():
        target = step.action.target if isinstance(step.action, Jump) else None
        if target and (first := numbers[target]) < last:
            outside = {buffer for used in (*uses[:first], *uses[last:]) for buffer in used}
            shared = dict.fromkeys(b for used in uses[first:last] for b in used if b in outside)
            uses[first], uses[last] = [*uses[first], *shared], [*shared]
    return uses


def _following_streams(steps: Sequence[Step]) -> dict[Step, tuple[Any, ...]]:
    """Give each step that has a stream the next one of constants, and that step's number of tasks.
    The last gets the first, for the next run."""
    streams: dict[Step, tuple[Any, ...]] = {
        step: (*stream, step.action.tasks())
        for step in steps
        if isinstance(step.action, Kernel) and (stream := step.action.stream())
    }
    constant = {step: x for step, x in streams.items() if x[0].buffer.kind == "constant"}
    following, upcoming = {}, next(iter(constant.values()), None)
    for step in reversed(streams):
        following[step] = upcoming or streams[step]
        upcoming = constant.get(step, upcoming)
    return following


class _Assembler:
    """Puts steps in a plan's terms. A buffer has a base, or else a start in the arena."""

    def __init__(
        self,
        target: Target,
        sizes: SizeCompiler,
        bases: Mapping[Buffer, int],
        starts: Mapping[Buffer, int],
        numbers: Mapping[Step, int],
    ) -> None:
        self._numbers, self._following = numbers, _following_streams(list(numbers))
        self._target, self._sizes, self._bases, self._starts = target, sizes, bases, starts
        self.functions: list[Any] = []
        self.scratch_bytes: dict[Index, None] = {0: None}
        # The code, tasks and cycles of each kernel and its sizes. A model's layers repeat them.
        self._known: dict[tuple[Any, ...], tuple[str, int, int]] = {}

    def indices(self, shape: Iterable[Index]) -> tuple[int, ...]:
        return tuple([self._sizes.index_of(planned(size)) for size in shape])

    def step(self, step: Step, results: Mapping[str, View]) -> NativeStep | HostStep | JumpStep:
        named = tuple((name, self._tensor(view)) for name, view in results.items())
        shape, (work,) = self.indices(step.shape), self.indices([step.multiply_adds])
        summary = Summary(step.kind, step.arithmetic, step.name, step.reason, shape, work, named)
        if isinstance(action := step.action, HostCall):
            ends = (tuple(map(self._tensor, views)) for views in (action.inputs, action.outputs))
            self.functions.append(action.function)
            return HostStep(summary, len(self.functions) - 1, *ends)
        if isinstance(action, Jump):
            target = self._numbers[action.target] if action.target else self._numbers[step] + 1
            return JumpStep(
                summary, target, self._slot(action.condition) if action.condition else ()
            )
        template, arguments = step.split
        signature = (template, *[x for x in arguments if not isinstance(x, Address)])
        if (known := self._known.get(signature)) is None:
            tasks, cycles = self.indices((action.tasks(), action.cycles()))
            known = self._known[signature] = compile_kernel(template, self._target), tasks, cycles
            self.scratch_bytes[scratch_bytes(action)] = None
        arguments = [*arguments, *self._following.get(step, ())]
        return NativeStep(summary, *known, tuple([i for x in arguments for i in self._slot(x)]))

    def _slot(self, field: Size | Address) -> tuple[int, int]:
        """Return a base, and the index of the offset from it. A size has only the index."""
        index_of = self._sizes.index_of
        if not isinstance(field, Address):
            return 0, index_of(field)
        buffer, within = field.buffer, field.offset * field.dtype.itemsize
        while home := buffer.home:
            buffer, within = home.buffer, within + home.offset * home.dtype.itemsize
        if buffer in self._bases:
            return self._bases[buffer], index_of(within)
        start = self._starts[buffer]
        if within == 0:
            return frame.ARENA, start
        return frame.ARENA, self._sizes.combine("add", [start, index_of(within)])

    def _tensor(self, view: View) -> Tensor:
        strides = self.indices(stride * view.dtype.itemsize for stride in view.strides)
        shape = self.indices(view.shape)
        return Tensor(name_of(view.dtype), *self._slot(view.address), shape, strides)
