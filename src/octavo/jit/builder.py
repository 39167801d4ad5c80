"""Modules, functions and control flow of the kernel language, written out as LLVM IR text.

`for i in b.range(n)` runs its body once in Python and emits a loop; `for i in range(n)` unrolls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from octavo.dtypes.elements import Element
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, I64, LANES, Index, Number, Vec, llvm_constant, llvm_type

# Receives a function that starts a new native function, given its name and number of arguments.
Generator = Callable[[Callable[[str, int], "Builder"]], None]


@dataclass(frozen=True)
class Span:
    """One vector's worth of a loop. `count` is None if every lane is in use."""

    start: Index
    lanes: int
    count: Index | None

    @property
    def used(self) -> Index:
        return self.lanes if self.count is None else self.count


class Module:
    """The functions of one object file. `imports` are the other modules that it calls, by their
    keys in the code cache. Each is compiled and cached by itself, so many modules can share it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.imports: dict[str, Generator] = {}
        self.functions: list[Builder] = []

    def function(self, name: str, arity: int) -> Builder:
        self.functions.append(Builder(self, name, arity))
        return self.functions[-1]

    def text(self) -> str:
        parts = [*self.declarations.values(), *(b.text() for b in self.functions)]
        return "\n".join([*parts, '!0 = !{!"branch_weights", i32 1, i32 99}'])


class Builder:
    """Emits one function, which takes and returns 64-bit integers."""

    def __init__(self, module: Module, name: str, arity: int) -> None:
        self.module, self.target, self.name = module, module.target, name
        self.arguments = [Vec(self, f"%a{i}", I64) for i in range(arity)]
        self.linkage, self.attributes = "external", "nounwind"
        self.block = "entry"
        # Strength reduction takes a quarter of LLVM's time. It pays only in innermost loops, and
        # only in those with many addresses, so a kernel that has none of them clears this.
        self.reduces_strength = True
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._registers = self._labels = self._loops = 0

    def text(self) -> str:
        arguments = ", ".join(argument.typed for argument in self.arguments)
        heading = f"define {self.linkage} i64 @{self.name}({arguments}) {self.attributes} {{"
        return "\n".join([heading, "entry:", *self._slots, *self._lines, "unreachable", "}"])

    def emit(self, instruction: str) -> str:
        """Add an instruction that has a result, and return that result's name."""
        self._registers += 1
        name = f"%{self._registers}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def write(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(instruction)

    def constant(self, value: Number | Sequence[float], dtype: Element, lanes: int = 1) -> Vec:
        lanes = len(value) if isinstance(value, list | tuple | range) else lanes
        return Vec(self, llvm_constant(value, dtype, lanes), dtype, lanes)

    def index(self, value: Index) -> Vec:
        return value.cast(I64) if isinstance(value, Vec) else self.constant(value, I64)

    def variable(self, first: Index) -> Variable:
        return Variable(first if isinstance(first, Vec) else self.index(first))

    def allocate(self, llvm: str) -> str:
        name = f"%s{len(self._slots)}"
        self._slots.append(f"{name} = alloca {llvm}")
        return name

    def stack(self, dtype: Element, count: int) -> Pointer:
        """Reserve a few elements. Anything near a page belongs in a kernel's scratch memory."""
        return Pointer(self, self.allocate(f"[{count} x {llvm_type(dtype)}]"), dtype)

    def first_lanes(self, count: Index, lanes: int = LANES) -> Vec:
        return self.constant(range(lanes), I32) < self.index(count).cast(I32)

    def intrinsic(self, name: str, result: str, operands: Sequence[str]) -> str:
        """Call one of LLVM's intrinsics, which need no declaration, on operands with types."""
        call = f"call {result} @{name}({', '.join(operands)})"
        if result != "void":
            return self.emit(call)
        self.write(call)
        return ""

    def assembly(
        self, text: str, constraints: str, changed: Sequence[Vec], read: Sequence[Vec]
    ) -> list[Vec]:
        """Emit instructions that stay in order with others of their kind, and change some
        operands."""
        types = ", ".join(x.type for x in changed)
        kind = types if len(changed) == 1 else f"{{{types}}}"
        operands = ", ".join(x.typed for x in (*read, *changed))
        results = self.emit(f'call {kind} asm sideeffect "{text}", "{constraints}"({operands})')
        if len(changed) == 1:
            return [changed[0].like(results)]
        parts = enumerate(changed)
        return [x.like(self.emit(f"extractvalue {kind} {results}, {i}")) for i, x in parts]

    def address_of(self, other: Builder) -> Vec:
        return Vec(self, self.emit(f"ptrtoint ptr @{other.name} to i64"), I64)

    def call(self, callee: Vec | Builder | str, *arguments: Index) -> Vec:
        """Call a function at an address, one of this module, or an external one by its name."""
        if isinstance(callee, str):
            kinds = ", ".join(["i64"] * len(arguments))
            self.module.declarations[callee] = f"declare i64 @{callee}({kinds}) nounwind"
        if isinstance(callee, Vec):
            function = Pointer.at(callee, I64).ir
        else:
            function = f"@{callee if isinstance(callee, str) else callee.name}"
        operands = ", ".join([self.index(x).typed for x in arguments])
        return Vec(self, self.emit(f"call i64 {function}({operands})"), I64)

    def ret(self, result: Index) -> None:
        self.write(f"ret {self.index(result).typed}")
        self._start(self._label())

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def _jump(self, label: str, following: str = "") -> None:
        """End the block with a jump, and start the `following` one, or else the jump's target."""
        self.write(f"br label %{label}")
        self._start(following or label)

    def _split(self, condition: Vec, then: str, otherwise: str, *, rarely: bool = False) -> None:
        weights = ", !prof !0" if rarely else ""
        self.write(f"br {condition.typed}, label %{then}, label %{otherwise}{weights}")

    @contextmanager
    def when(self, condition: Vec, *, rarely: bool = False) -> Iterator[None]:
        then, after = self._label(), self._label()
        self._split(condition, then, after, rarely=rarely)
        self._start(then)
        yield
        self._jump(after)

    @contextmanager
    def branch(self, condition: Vec) -> Iterator[list[AbstractContextManager[None]]]:
        """`with b.branch(c) as (then, otherwise)`, and a `with` block for each inside."""
        then, otherwise, after = self._label(), self._label(), self._label()

        @contextmanager
        def arm(label: str) -> Iterator[None]:
            self._start(label)
            yield
            self.write(f"br label %{after}")

        self._split(condition, then, otherwise)
        yield [arm(then), arm(otherwise)]
        self._start(after)

    def either(self, condition: Vec | bool) -> Iterator[bool]:
        """Emit a block for each value that a condition may have."""
        if isinstance(condition, bool):
            yield condition
            return
        with self.branch(condition) as (then, otherwise):
            with then:
                yield True
            with otherwise:
                yield False

    @contextmanager
    def loop(self) -> Iterator[Callable[[Vec], None]]:
        """Repeat the block; it receives a function that leaves the loop unless a condition
        holds."""
        top, after = self._label(), self._label()

        def proceed_if(condition: Vec) -> None:
            rest = self._label()
            self._split(condition, rest, after)
            self._start(rest)

        self._loops += 1
        self._jump(top)
        yield proceed_if
        self._jump(top, after)

    def range(
        self, start: Index, stop: Index | None = None, step: Index = 1, *, nonempty: bool = False
    ) -> Iterator[Index]:
        """Loop upward. `nonempty` promises a first turn, which saves the test before it."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int):
            if start >= stop or (isinstance(step, int) and start + step >= stop):
                yield from [start] if start < stop else []
                return
            nonempty = True
        counter = self.variable(self.index(start))
        body, after = self._label(), self._label()
        if nonempty:
            self.write(f"br label %{body}")
        else:
            self._split(counter.value < stop, body, after)
        self._start(body)
        position = counter.value
        loops = self._loops = self._loops + 1
        yield position
        position = position + step
        if self._loops > loops or not self.reduces_strength:
            # This hides the counter from LLVM's strength reduction.
            position = position.like(self.emit(f"freeze {position.typed}"))
        counter.value = position
        self._split(position < stop, body, after)
        self._start(after)

    def spans(
        self,
        stop: Index,
        start: Index = 0,
        *,
        total: Index | None = None,
        lanes: int = LANES,
        unrolled: bool = False,
    ) -> Iterator[Span]:
        """Cover a range with whole vectors and then a partial one.

        The range starts on a whole vector, and ends on one unless it ends at `total`.
        """
        total = stop if total is None else total
        tail = total % lanes
        whole = stop if isinstance(tail, int) and not tail else stop - stop % lanes
        if not isinstance(total, int) or total >= lanes:
            short = unrolled and isinstance(whole, int) and whole <= 8 * lanes
            loop: Any = range if short else self.range
            for position in loop(start, whole, lanes):
                yield Span(position, lanes, None)
        if isinstance(tail, Vec) or tail:
            with self.when(self.index(stop) > whole):
                yield Span(whole, lanes, tail)
