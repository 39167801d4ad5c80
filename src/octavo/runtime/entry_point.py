"""The native function that runs any plan: `int octavo_run(int64_t *frame)`.

It works out the plan's sizes from the inputs' shapes, checks the guards, and follows the steps.
It reads only the frame and what that points to, and calls only kernels and the queue's `YIELD`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from octavo.jit.builder import Builder
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import BOOL, I32, I64, U8, Index, Vec
from octavo.runtime import frame as f
from octavo.runtime import table as t
from octavo.runtime.scheduler import Team, emit_claim, emit_work
from octavo.runtime.sizes import OPERATIONS

# Waking a sleeping worker costs about as much as this.
_CYCLES_TO_WAKE = 40_000
# Tasks are counted in halves of a word, and each thread may count a little past the end.
_MAX_TASKS = 2**31 - 2**20
# A step cannot be interrupted. One of over half an hour comes from broadcasting to a huge size.
_MAX_CYCLES = 2**43
# What any step costs, so that a loop of empty ones pauses too.
_STEP_CYCLES = 100


def generate(function: Callable[[str, int], Builder]) -> None:
    claim = function("octavo_claim", 1)
    emit_claim(claim)
    emit_work(function("octavo_work", 2), claim)
    b = function("octavo_run", 1)
    run = _Run(b)
    with b.when(run.words[f.SHAPES].differs(0)):
        run.work_out_sizes()
    with b.when(run.words[f.ARENA_BYTES] < run.size(t.ARENA_BYTES)):
        b.ret(f.NEEDS_MEMORY)
    with b.when(run.words[f.RESUME].equals(0)):
        run.begin()
    b.ret(run.follow_steps(claim))


class _Run:
    def __init__(self, b: Builder) -> None:
        self.b, self.words = b, Pointer.at(b.arguments[0], I64)
        self.table = Pointer.at(self.words[f.TABLE], I32)
        self.sizes = Pointer.at(self.words[f.SIZES], I64)

    def size(self, field: int) -> Vec:
        return self.sizes[self.table[field]]

    def section(self, field: int, words: int = 1) -> Iterator[tuple[Vec, Pointer]]:
        """Loop over the entries of one of the table's sections, with their numbers."""
        for number in self.b.range(self.length(field) // words):
            yield self.b.index(number), self.table + self.table[field] + number * words

    def length(self, field: int) -> Vec:
        return self.b.index(self.table[field + 1] - self.table[field])

    def refuse_if(self, condition: Vec, status: int) -> None:
        with self.b.when(condition, rarely=True):
            self.b.ret(status)

    def work_out_sizes(self) -> None:
        b, sizes, shapes = self.b, self.sizes, Pointer.at(self.words[f.SHAPES], I64)
        self.refuse_if(
            self.length(t.SHAPES).differs(self.words[f.SHAPE_WORDS]), f.SHAPES_DO_NOT_FIT
        )
        for number, entry in self.section(t.INITIAL, 2):
            sizes[number] = entry.view(I64)[0]
        for number, entry in self.section(t.SYMBOLS):
            sizes[number] = shapes[entry[0]]
        overflowed = b.variable(b.constant(0, BOOL))
        for _, entry in self.section(t.SIZE_OPERATIONS, 4):
            for code, name in enumerate(OPERATIONS):
                with b.when(entry[1].equals(code)):
                    sizes[entry[0]] = _compute(name, sizes[entry[2]], sizes[entry[3]], overflowed)
        for number, entry in self.section(t.SHAPES):
            word = b.index(entry[0])
            expected = (word < 0).select(-1 - word, sizes[word.at_least(0)])
            self.refuse_if(shapes[number].differs(expected) | (expected < 0), f.SHAPES_DO_NOT_FIT)
        for _, entry in self.section(t.GUARDS):
            self.refuse_if(sizes[entry[0]] < 0, f.SHAPES_DO_NOT_FIT)
        self.refuse_if(overflowed.value, f.SIZES_OVERFLOW)
        shared_cycles = b.variable(0)
        for _, step in self.section(t.STEPS, t.STEP_WORDS):
            with b.when(step[t.STEP_KIND].equals(t.KERNEL)):
                tasks, cycles = sizes[step[t.STEP_TASKS]], sizes[step[t.STEP_CYCLES]]
                self.refuse_if((tasks >= _MAX_TASKS) | (cycles >= _MAX_CYCLES), f.STEP_TOO_LONG)
                shared_cycles.value += (cycles >= 2 * f.CYCLES_PER_THREAD).select(cycles, 0)
        threads = Pointer.at(self.words[f.QUEUE], I64)[f.THREADS]
        self.words[f.SHARED] = b.index((shared_cycles.value >= _CYCLES_TO_WAKE) & (threads > 1))

    def begin(self) -> None:
        arena = self.words[f.ARENA]
        self._update(f.FAILED, 0)
        self._update(f.SCRATCH, arena + self.size(t.SCRATCH_START))
        self._update(f.SCRATCH_STRIDE, self.size(t.SCRATCH_STRIDE))
        Pointer.at(arena, I64).fill(self.b.index(0), self.b.index(self.table[t.ZEROED_WORDS]))

    def follow_steps(self, claim: Builder) -> Vec:
        """Run steps until the last is done or the caller is needed, and return the status."""
        b, words, sizes = self.b, self.words, self.sizes
        team, count = Team(b, claim, words), self.length(t.STEPS) // t.STEP_WORDS
        following = b.variable((words[f.RESUME] - 1).at_least(0))
        status, spent = b.variable(f.DONE), b.variable(0)
        with b.loop() as proceed_if:
            with b.when(words[f.CANCEL].differs(0)):
                is_set = Pointer.at(words[f.CANCEL], I64).acquire().differs(0)
                status.value = is_set.select(f.CANCELLED, status.value)
            proceed_if(status.value.equals(f.DONE) & (following.value < count))
            status.value = (spent.value > words[f.BUDGET]).select(f.PAUSED, f.DONE)
            proceed_if(status.value.equals(f.DONE))
            step = self.table + self.table[t.STEPS] + following.value * t.STEP_WORDS
            kind = step[t.STEP_KIND]
            following.value += 1
            spent.value += _STEP_CYCLES
            with b.branch(kind.equals(t.KERNEL)) as (kernel, other):
                with kernel:
                    cycles = sizes[step[t.STEP_CYCLES]]
                    spent.value += cycles
                    team.run(step, sizes[step[t.STEP_TASKS]], cycles)
                    status.value = words[f.FAILED].equals(0).select(f.DONE, f.BAD_INDEX)
                with other:
                    status.value = kind.equals(t.HOST).select(f.HOST_STEP, f.DONE)
                    with b.when(kind.differs(t.HOST) & ~self._holds(step)):
                        following.value = b.index(step[t.STEP_CODE])
            proceed_if(status.value.equals(f.DONE))
        team.dismiss()
        self._update(f.RESUME, status.value.equals(f.DONE).select(0, following.value + 1))
        return status.value

    def _holds(self, step: Pointer) -> Vec:
        """Whether a step has a condition, and that is true."""
        holds = self.b.variable(self.b.constant(0, BOOL))
        with self.b.when(step[t.STEP_KIND].equals(t.JUMP_UNLESS)):
            slots = self.table + self.table[t.SLOTS] + step[t.STEP_SLOTS]
            holds.value = Pointer.at(self.words[slots[0]], U8)[self.sizes[slots[1]]].differs(0)
        return holds.value

    def _update(self, word: int, value: Index) -> None:
        """Writing even the same value would take the line out of the workers' caches."""
        with self.b.when(self.words[word].differs(value)):
            self.words[word] = value


def _compute(name: str, x: Vec, y: Vec, overflowed: Variable) -> Vec:
    if name in ("min", "max"):
        return x.at_most(y) if name == "min" else x.at_least(y)
    if name == "floordiv":
        # The processor would trap on a divisor of 0, and on the lowest number over -1.
        divisor = (y.equals(0) | y.equals(-1)).select(1, y)
        inexact_and_negative = (x % divisor).differs(0) & ((x ^ divisor) < 0)
        quotient = x // divisor - x.b.index(inexact_and_negative)
        return divisor.equals(y).select(quotient, x * y)
    pair = x.b.intrinsic(f"llvm.s{name}.with.overflow.i64", "{i64, i1}", [x.typed, y.typed])
    result, flag = (x.b.emit(f"extractvalue {{i64, i1}} {pair}, {i}") for i in range(2))
    overflowed.value |= x.like(flag, BOOL)
    return x.like(result)
