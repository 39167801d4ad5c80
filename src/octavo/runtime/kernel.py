"""What a kernel is: plain data that says how to emit its code and how to divide its work.

A kernel's fields hold sizes and addresses. Those that are only known at run time become its
arguments, as `staging` describes, and everything else is compiled in. So two steps that differ only
in those share machine code, and a new input shape compiles nothing. In `emit`, a size is an `int`
or a `Vec`, and an address is a `Pointer`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from octavo.dtypes.elements import Element
from octavo.graph.dims import Index, ceil_div, round_up
from octavo.jit import cache
from octavo.jit.indices import max_size, min_size
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, I64, U8, Small, Vec
from octavo.runtime import frame
from octavo.runtime.buffers import Address
from octavo.runtime.staging import Argument, split_arguments, with_arguments

if TYPE_CHECKING:
    from octavo.jit.builder import Builder, Generator

Regions: TypeAlias = Mapping[str, tuple[Element, Index]]

# What a waiting thread prefetches leaves room in the second-level cache for the next step's rows.
_MAX_WANTED_BYTES = 2**17


class Stream(NamedTuple):
    """Weights of which task `i` first reads `size` bytes, from `i % period * size` on."""

    first: Address | Pointer
    size: Index
    period: Index


class Kernel(ABC):
    """Subclasses are frozen dataclasses."""

    @abstractmethod
    def tasks(self) -> Index:
        """How many pieces the work has. Threads take them in any order."""

    @abstractmethod
    def cycles(self) -> Index:
        """Roughly how long one thread would take, which decides whether others are woken."""

    def regions(self) -> Regions:
        """The scratch memory that each thread needs, as a dtype and a count for each name."""
        return {}

    def stream(self) -> Stream | None:
        """The weights that an earlier step may prefetch. A kernel that has some can do the same
        for the next such kernel, with `Job.upcoming`."""
        return None

    @abstractmethod
    def emit(self, b: Builder, job: Job) -> None:
        """Emit the code, which loops once over `job.tasks()`."""


class Job:
    """What a running kernel has besides its own fields."""

    # Loads the next `Stream` of the plan, and then its step's number of tasks.
    following: Callable[[], list[Vec]]

    def __init__(self, b: Builder, regions: Regions) -> None:
        self._b = b
        _, self._frame, scratch, self._first, self._claim, self._worker = b.arguments
        self.scratch: dict[str, Pointer] = {}
        for name, (dtype, count) in regions.items():
            self.scratch[name] = Pointer.at(scratch, dtype)
            scratch = scratch + _padded(dtype, count)

    def with_regions(self, regions: Regions) -> Job:
        """Return the same job, with its scratch memory divided anew."""
        job = Job(self._b, regions)
        job.following = self.following
        return job

    def tasks(self) -> Iterator[Vec]:
        """Loop over the tasks that this thread gets."""
        task = self._b.variable(self._first)
        with self._b.loop() as proceed_if:
            yield Small(task.value)
            task.value = self._b.call(self._claim, self._worker)
            proceed_if(task.value >= 0)

    def upcoming(self) -> tuple[Vec, Vec, Vec]:
        """Return the last task of this thread's share, and the address and size of the weights that
        it is likely to read first afterwards. While it waits, it prefetches on from there."""
        thread = Pointer.at(self._worker, I64)
        member, team = thread[frame.MEMBER], thread[frame.TEAM]
        first, size, period, tasks = self.following()
        last = (thread[frame.TASKS] * (member + 1) - 1) // team
        start = (tasks * member + team - 1) // team % period.at_least(1)
        address, own = first + start * size, (tasks // team).at_most(period - start) * size
        thread[frame.WANTED] = address
        thread[frame.WANTED_END] = address + own.at_most(_MAX_WANTED_BYTES)
        return last, address, size

    def fail(self, value: Index, limit: Index, cause: int = frame.OUT_OF_RANGE) -> None:
        """Stop the run after this step, because `value` is outside a range of size `limit`."""
        words = Pointer.at(self._frame, I64)
        words[frame.FAILED], words[frame.BAD_VALUE] = cause, self._b.index(value)
        words[frame.BAD_LIMIT] = self._b.index(limit)


class Subroutine(ABC):
    """A part of a kernel that is compiled and cached by itself, so that kernels that differ only
    elsewhere share it. Subclasses are frozen dataclasses, made while their caller is emitted."""

    @abstractmethod
    def emit(self, b: Builder, *arguments: Vec) -> None:
        """Emit the code. The `arguments` are those that differ from call to call."""

    def bind(self, b: Builder) -> Callable[..., Vec]:
        """Store the run-time fields, and return a function that emits a call with them."""
        template, fields = split_arguments(self)
        words = b.stack(I64, len(fields))
        for i, field in enumerate(fields):
            words[i] = field.address if isinstance(field, Pointer) else b.index(field)
        key = cache.key_of(repr(template), b.target)

        def call(*arguments: Index) -> Vec:
            b.module.imports[key] = partial(_emit_subroutine, template, key, len(arguments))
            return b.call(cache.symbol(key), words.address, *arguments)

        return call


def even_tasks(items: Index, max_items: Index, threads: Index) -> Index:
    """Return how many tasks of at most `max_items` items give each thread the same number of items.
    Task `i` of `n` starts at item `i * items // n`. Tasks do not get smaller than a quarter."""
    min_tasks = ceil_div(items, max_items)
    team = max_size(1, min_size(threads, 4 * min_tasks))
    return min_size(items, ceil_div(min_tasks, team) * team)


def unknown(b: Builder, size: Index) -> Vec:
    """Return a size that a subroutine will get at run time, and know nothing of."""
    return Vec(b, b.index(size).ir, I64)


def scratch_bytes(kernel: Kernel) -> Index:
    return sum((_padded(dtype, count) for dtype, count in kernel.regions().values()), 0)


def compile_kernel(template: Kernel, target: Target) -> str:
    """Make sure that the code of a template is loaded, and return its key."""
    key = cache.key_of(repr(template), target)
    generator: Generator = partial(_emit_kernel, template, key)
    cache.load(key, generator, target)
    return key


def _emit_kernel(template: Kernel, key: str, function: Callable[[str, int], Builder]) -> None:
    """kernel(slots, frame, scratch, first task, claim, worker). An argument has two slots: the
    word of the frame that holds its base, if it is a pointer, and its index among the sizes.
    For a kernel with a stream, the arguments go on with `Job.following`."""
    b = function(cache.symbol(key), 6)
    slots, words = Pointer.at(b.arguments[0], I32), Pointer.at(b.arguments[1], I64)
    sizes = Pointer.at(words[frame.SIZES], I64)

    loaded: list[Argument] = []

    def load(argument: Argument) -> Vec:
        loaded.append(argument)
        size = sizes[slots[2 * argument.position + 1]]
        return size if argument.dtype is None else words[slots[2 * argument.position]] + size

    kernel = with_arguments(template, load)
    job = Job(b, kernel.regions())
    further = [Argument(len(loaded) + i, None if i else U8) for i in range(4)]
    job.following = lambda: list(map(load, further))
    kernel.emit(b, job)
    b.ret(0)


def _emit_subroutine(
    template: Subroutine, key: str, arity: int, function: Callable[[str, int], Builder]
) -> None:
    b = function(cache.symbol(key), 1 + arity)
    words = Pointer.at(b.arguments[0], I64)
    with_arguments(template, lambda argument: words[argument.position]).emit(b, *b.arguments[1:])
    b.ret(0)


def _padded(dtype: Element, count: Index) -> Index:
    return round_up(count * dtype.itemsize, 64)
