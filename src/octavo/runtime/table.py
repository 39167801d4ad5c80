"""A plan in the form that the native entry point reads: 32-bit words that hold no address.

The table starts with the numbers below. Each section has two, the positions of its start and end.
"""

from __future__ import annotations

from array import array
from itertools import accumulate

from octavo.errors import TooLargeError
from octavo.runtime.plan import HostStep, JumpStep, Plan
from octavo.runtime.sizes import OPERATIONS

# Sizes, but for the first, which is a number of 64-bit words.
ZEROED_WORDS, SCRATCH_START, SCRATCH_STRIDE, ARENA_BYTES = range(4)
# The sections: the table of sizes as it starts, in 64-bit words; for each symbol, its position
# among the frame's shapes; for each of those shapes' words, its size, or -1 less the rank that it
# must be; the operations on sizes, four words each; the guards; the steps; and their arguments'
# slots.
INITIAL, SYMBOLS, SHAPES, SIZE_OPERATIONS, GUARDS, STEPS, SLOTS = range(4, 18, 2)
_HEADER = SLOTS + 2

# A step. `STEP_CODE` is a kernel's number or a jump's target, and the next two are sizes.
STEP_KIND, STEP_CODE, STEP_TASKS, STEP_CYCLES, STEP_SLOTS = range(5)
STEP_WORDS = 5
KERNEL, HOST, JUMP, JUMP_UNLESS = range(4)


def plan_table(plan: Plan) -> array[int]:
    try:
        initial = array("i", array("q", plan.sizes.initial).tobytes())
    except OverflowError:
        raise TooLargeError("the model's sizes take more than 64 bits") from None
    given = [*plan.inputs, plan.settings]
    starts = [*accumulate((1 + len(shape) for shape in given), initial=1)]
    symbols = [starts[i] + axis for i, axis in plan.symbols]
    shapes = [word for shape in given for word in (-1 - len(shape), *shape)]
    operations = [
        word
        for result, name, left, right in plan.sizes.operations
        for word in (result, OPERATIONS.index(name), left, right)
    ]
    table = array("i", [0] * _HEADER)
    table[ZEROED_WORDS], table[ARENA_BYTES] = plan.zeroed_bytes // 8, plan.arena_bytes
    table[SCRATCH_START], table[SCRATCH_STRIDE] = plan.scratch_start, plan.scratch_stride
    sections = (initial, symbols, shapes, operations, plan.guards, *_steps(plan))
    for position, words in zip(range(INITIAL, _HEADER, 2), sections, strict=True):
        table[position], table[position + 1] = len(table), len(table) + len(words)
        table.extend(words)
    return table


def _steps(plan: Plan) -> tuple[list[int], list[int]]:
    """Return the steps' words and their slots."""
    numbers = {key: number for number, key in enumerate(plan.kernels())}
    rows: list[int] = []
    slots: list[int] = []
    for step in plan.steps:
        if isinstance(step, HostStep):
            rows += HOST, 0, 0, 0, 0
        elif isinstance(step, JumpStep):
            rows += JUMP_UNLESS if step.condition else JUMP, step.target, 0, 0, len(slots)
            slots += step.condition
        else:
            rows += KERNEL, numbers[step.code], step.tasks, step.cycles, len(slots)
            slots += step.slots
    return rows, slots
