"""Divide a kernel's fields into those that are compiled in and those that are passed at run time.

A kernel is nested frozen dataclasses and tuples. Its *template* is a copy with an `Argument` in
place of each address, symbolic size and `RunTimeSize`. Equal templates share machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

from octavo.dtypes.elements import Element
from octavo.graph.dims import Dim, Index
from octavo.graph.memoizing import memoized
from octavo.jit.memory import Pointer
from octavo.jit.values import Multiple, Vec
from octavo.runtime.buffers import Address

T = TypeVar("T")


class Argument(NamedTuple):
    """Stands for a run-time field: a pointer to `dtype`, or a size that is a multiple of `unit`."""

    position: int
    dtype: Element | None
    unit: int = 1


class RunTimeSize(int):
    """A known size that is passed at run time all the same, so that more layers share one kernel.
    The kernel knows only that it is a multiple of `unit`."""

    unit: int

    def __new__(cls, size: int, unit: int = 1) -> RunTimeSize:
        marked = super().__new__(cls, size)
        marked.unit = unit
        return marked


def at_run_time(item: T, unit: int = 1) -> T:
    """Make a `RunTimeSize` of each size in nested data, but for 0 and 1, which shape the code."""

    def mark(field: Any) -> Any:
        return RunTimeSize(field, unit) if type(field) is int and field > 1 else field

    return _rebuild(item, mark)


def always_at_run_time(size: Index) -> Any:
    """Leave one size to run time, even if it is 0 or 1."""
    return RunTimeSize(size) if type(size) is int else size


def multiple_at_run_time(size: Index, unit: int) -> Index:
    """Leave a size to run time if it is a multiple of `unit`, and so needs no code for a tail."""
    return at_run_time(size, unit) if type(size) is int and size % unit == 0 else size


def split_arguments(item: T) -> tuple[T, list[Any]]:
    """Return the template and the run-time fields. In generated code those are `Vec`s and
    `Pointer`s, which is how a kernel calls a shared subroutine."""
    arguments: list[Any] = []
    positions: dict[Dim, int] = {}

    def lift(field: Any) -> Any:
        kind = type(field)
        if kind is Dim:
            if field not in positions:
                positions[field] = len(arguments)
                arguments.append(field)
            return Argument(positions[field], None)
        if kind is Address or kind is Pointer:
            arguments.append(field)
            return Argument(len(arguments) - 1, field.dtype)
        if kind is RunTimeSize or kind is Vec or kind is Multiple:
            arguments.append(int(field) if kind is RunTimeSize else field)
            return Argument(len(arguments) - 1, None, 1 if kind is Vec else field.unit)
        return field

    return _rebuild(item, lift), arguments


def with_arguments(template: T, load: Callable[[Argument], Vec]) -> T:
    """Fill a template in, in generated code. `load` gives an argument's 64 bits."""
    loaded: dict[int, Pointer | Vec] = {}

    def fill(field: Any) -> Any:
        if type(field) is not Argument:
            return field
        if field.position not in loaded:
            word = load(field)
            if field.dtype is not None:
                loaded[field.position] = Pointer.at(word, field.dtype)
            else:
                loaded[field.position] = Multiple(word, field.unit) if field.unit > 1 else word
        return loaded[field.position]

    return _rebuild(template, fill)


def select_at_run_time(number: Index, items: Sequence[Any]) -> Any:
    """Choose in generated code among nested data that differs only in sizes and pointers."""
    first = items[0]
    if all(item is first or (type(item) is int and item == first) for item in items):
        return first
    if type(first) is tuple:
        return tuple(select_at_run_time(number, parts) for parts in zip(*items, strict=True))
    if names := _field_names(type(first)):
        parts = [tuple(getattr(item, name) for name in names) for item in items]
        return type(first)(*select_at_run_time(number, parts))
    if isinstance(first, Pointer):
        return Pointer.at(select_at_run_time(number, [x.address for x in items]), first.dtype)
    assert isinstance(number, Vec)
    for i, item in enumerate(items[1:], 1):
        first = number.equals(i).select(item, first)
    return first


@memoized
def _field_names(kind: type) -> tuple[str, ...]:
    """Return the fields of a dataclass. Any other type, and an address, has none."""
    return tuple(x.name for x in fields(kind)) if is_dataclass(kind) and kind is not Address else ()


def _rebuild(item: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested dataclasses and tuples, passing every other part through `change`."""
    kind = type(item)
    if kind is tuple:
        return tuple([_rebuild(part, change) for part in item])
    if not (names := _field_names(kind)):
        return change(item)
    copy = object.__new__(kind)  # A frozen dataclass's own constructor is several times slower.
    vars(copy).update({name: _rebuild(getattr(item, name), change) for name in names})
    return copy
