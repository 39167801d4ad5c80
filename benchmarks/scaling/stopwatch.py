"""Native code that stands in for every kernel of a run, and times each task of the real ones.

It follows a script of 64-bit words, so that no Python runs between steps to disturb the processor.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from octavo.jit import targets
from octavo.jit.builder import Builder
from octavo.jit.compile import compile_object, link
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, U8, Vec
from octavo.runtime import frame
from octavo.runtime.limits import cache_bytes

# A share's words in the script: its kernel, its tasks, where the step's ticks go, the address of
# the list of its code's starts and ends, the step's tasks and team, and its member's number.
_CODE, _FIRST, _STOP, _TICKS, _CODE_RANGES, _TASKS, _TEAM, _MEMBER = range(8)
_SHARE_WORDS = 8
# After a thread's words: the share that is running, its current task, and when that began.
_SHARE, _TASK, _BEGAN = range(frame.WANTED_END + 1, frame.WANTED_END + 4)

_state = np.zeros(_BEGAN + 1, np.int64)
_junk = np.ones(2 * (cache_bytes() or 2**20), np.uint8)


class Script:
    """The kernel calls of one run, in order."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._ticks: list[np.ndarray] = []
        self._kept: list[np.ndarray] = []

    def add(self, code: int, code_ranges: Sequence[tuple[int, int]], shares: list[range]) -> None:
        self._ticks.append(np.zeros(shares[-1].stop, np.int64))
        self._kept.append(np.array([*code_ranges, (0, 0)], np.int64))
        places = self._ticks[-1].ctypes.data, self._kept[-1].ctypes.data
        for member, share in enumerate(shares):
            self._words += code, share.start, share.stop, *places
            self._words += shares[-1].stop, len(shares), member

    def follow(self, run: Callable[[], object]) -> list[list[float]]:
        """Return the seconds of each step's tasks, in a run whose kernels are all `timed`."""
        words = np.array(self._words, np.int64)
        _state[_SHARE] = words.ctypes.data
        for ticks in self._ticks:
            ticks[:] = 0
        run()
        return [(ticks * _tick_seconds()).tolist() for ticks in self._ticks]


@cache
def native() -> Any:
    """Return the addresses of two kernels, `timed` and `nothing`, and of `clock`."""
    return link(compile_object(_generate, targets.current()), ["timed", "nothing", "clock"])


@cache
def _tick_seconds() -> float:
    clock = ctypes.CFUNCTYPE(ctypes.c_int64)(native()["clock"])
    first, began = clock(), time.perf_counter()
    time.sleep(0.05)
    return (time.perf_counter() - began) / (clock() - first)


def _generate(function: Callable[[str, int], Builder]) -> None:
    function("nothing", 6).ret(0)
    b = function("clock", 0)
    b.ret(_clock(b))

    claim = function("next_task", 1)
    state = Pointer.at(claim.arguments[0], I64)
    _charge(state)
    with claim.when(state[_TASK] + 1 < Pointer.at(state[_SHARE], I64)[_STOP]):
        state[_TASK] += 1
        claim.ret(state[_TASK])
    claim.ret(-1)

    b = function("timed", 6)
    state = Pointer.at(b.index(_state.ctypes.data), I64)
    with b.loop() as proceed_if:
        share = Pointer.at(state[_SHARE], I64)
        state[frame.TASKS], state[frame.TEAM] = share[_TASKS], share[_TEAM]
        state[frame.MEMBER] = share[_MEMBER]
        _become_another_core(b, share)
        state[_TASK], state[_BEGAN] = share[_FIRST], _clock(b)
        b.call(share[_CODE], *b.arguments[:3], share[_FIRST], b.address_of(claim), state.address)
        _charge(state)
        state[_SHARE] = (share + _SHARE_WORDS).address
        proceed_if(share[_MEMBER] + 1 < share[_TEAM])
    b.ret(0)


def _become_another_core(b: Builder, share: Pointer) -> None:
    """Fill the second-level cache with junk, and then put back the scratch memory and the code."""
    _, words, scratch = b.arguments[:3]
    each_line = partial(b.range, step=64)
    for offset in each_line(len(_junk)):
        Pointer.at(b.index(_junk.ctypes.data) + offset, U8).acquire()
    ranges = b.variable(share[_CODE_RANGES])
    with b.loop() as proceed_if:
        ends = Pointer.at(ranges.value, I64)
        proceed_if(ends[0].differs(0))
        for address in each_line(ends[0], ends[1]):
            Pointer.at(address, U8).prefetch()  # A range may run past what is mapped.
        ranges.value += 16
    for offset in each_line(Pointer.at(words, I64)[frame.SCRATCH_STRIDE]):
        Pointer.at(scratch + offset, U8).acquire()


def _charge(state: Pointer) -> None:
    """Add the time since the last call to the current task's."""
    now, ticks = _clock(state.b), Pointer.at(Pointer.at(state[_SHARE], I64)[_TICKS], I64)
    ticks[state[_TASK]] += now - state[_BEGAN]
    state[_BEGAN] = now


def _clock(b: Builder) -> Vec:
    return Vec(b, b.intrinsic("llvm.readcyclecounter", "i64", []), I64)
