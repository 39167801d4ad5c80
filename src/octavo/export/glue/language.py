"""What the kernel language lacks for C's work: structs, constant data, functions and errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias, TypeVar, get_type_hints

from octavo.dtypes.elements import Element
from octavo.jit.builder import Builder, Module
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, I64, U8, Index, Vec

if TYPE_CHECKING:
    from octavo.export.glue.systems import System

T = TypeVar("T")
R = TypeVar("R", bound="Record")

MESSAGE_BYTES = 512


class Status(IntEnum):
    """What the interface's functions return."""

    OK = 0
    INVALID_ARGUMENT = 1
    WRONG_DTYPE = 2
    WRONG_SHAPE = 3
    INVALID_DATA = 4
    UNREADABLE_FILE = 5
    WRONG_WEIGHTS = 6
    UNSUPPORTED_PROCESSOR = 7
    OUT_OF_MEMORY = 8


class Symbol(str):
    """The name of a function or of some data, which stands for its address."""


# A word of constant data. Text stands for the address of a C string.
Constant: TypeAlias = int | Symbol | str
Word: TypeAlias = "Index | Pointer | Record | Symbol | str"


class Field(Generic[T]):
    """One 64-bit word of a record, which `read` gives its type."""

    def __init__(self, read: Callable[[Vec], T]) -> None:
        self._read = read

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self._position = len(owner.FIELDS)
        owner.FIELDS = (*owner.FIELDS, name)

    def __get__(self, record: Record, owner: object = None) -> T:
        return self._read(record.words[self._position])

    def __set__(self, record: Record, value: Word) -> None:
        b = record.address.b
        assert isinstance(b, Glue)
        record.words[self._position] = b.word(value)


def number() -> Field[Vec]:
    return Field(lambda word: word)


def array(dtype: Element = I64) -> Field[Pointer]:
    return Field(partial(Pointer.at, dtype=dtype))


class Record:
    """The address of a struct whose fields are all 64 bits wide, or of an array of them."""

    FIELDS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, address: Vec) -> None:
        self.address = address

    @classmethod
    def byte_size(cls) -> int:
        return 8 * len(cls.FIELDS)

    @classmethod
    def constant(cls, **fields: Constant) -> list[Constant]:
        assert fields.keys() == set(cls.FIELDS)
        return [fields[name] for name in cls.FIELDS]

    @property
    def words(self) -> Pointer:
        return Pointer.at(self.address, I64)

    @property
    def is_null(self) -> Vec:
        return self.address.equals(0)

    def field(self, name: str) -> Pointer:
        return self.words + self.FIELDS.index(name)

    def end(self) -> Pointer:
        """Return the words that follow the fields."""
        return self.words + len(self.FIELDS)

    def clear(self) -> None:
        self.words.fill(self.address.b.index(0), len(self.FIELDS))

    def item(self, position: Index) -> Self:
        return type(self)(self.address + position * self.byte_size())

    def each(self, count: Index) -> Iterator[tuple[Index, Self]]:
        for position in self.address.b.range(count):
            yield position, self.item(position)


class LibraryModule(Module):
    """All that goes into the object file. `library` is the record that describes the model."""

    library = Symbol("library")

    def __init__(self, system: System) -> None:
        super().__init__(Target())
        self.system = system
        self._data: dict[str, Symbol] = {}
        self._defined: dict[Callable[..., Any], Builder] = {}

    def data(self, contents: bytes, alignment: int = 8) -> Symbol:
        return self._constant(f"{byte_array(contents)}, align {alignment}")

    def words(self, values: Iterable[Constant], name: str = "") -> Symbol:
        items = [f"i64 {self.operand(value)}" for value in values]
        return self._constant(f"[{len(items)} x i64] [{', '.join(items)}], align 8", name)

    def records(self, items: Iterable[list[Constant]]) -> Symbol:
        return self.words([word for item in items for word in item])

    def variable(self, name: str) -> Symbol:
        """Define a word that starts as zero."""
        self.declarations[name] = f"@{name} = internal global i64 0, align 8"
        return Symbol(name)

    def operand(self, value: Constant) -> str:
        if not isinstance(value, str):
            return str(int(value))
        if not isinstance(value, Symbol):
            text = value.replace("\0", "\\0").encode(errors="backslashreplace")
            value = self.data(text + b"\0", alignment=1)
        return f"ptrtoint (ptr @{value} to i64)"

    def define(self, emit: Callable[..., Index | None], public_name: str = "") -> Builder:
        """Return the function that `emit` writes. Its annotations say how it takes each word."""
        if emit not in self._defined:
            hints = get_type_hints(emit)
            kinds = {name: kind for name, kind in hints.items() if name not in ("b", "return")}
            b = self._defined[emit] = Glue(self, public_name or f"glue.{emit.__name__}", len(kinds))
            b.linkage = self.system.public_linkage if public_name else "internal"
            self.functions.append(b)
            given = dict(zip(kinds, b.arguments, strict=True))
            b.error = given.get("error")
            result = emit(b, **{name: _as_kind(given[name], kinds[name]) for name in kinds})
            b.ret(0 if result is None else result)
        return self._defined[emit]

    def _constant(self, initializer: str, name: str = "") -> Symbol:
        if name or initializer not in self._data:
            symbol = self._data[initializer] = Symbol(name or f"data.{len(self.declarations)}")
            self.declarations[symbol] = f"@{symbol} = private constant {initializer}"
        return self._data[initializer]


class Glue(Builder):
    """Emits one function. If that has an argument called `error`, messages are written there."""

    module: LibraryModule
    error: Vec | None = None

    @property
    def system(self) -> System:
        return self.module.system

    def word(self, value: Word) -> Vec:
        if isinstance(value, Pointer | Record):
            return value.address
        if isinstance(value, str):
            return Vec(self, self.module.operand(value), I64)
        return self.index(value)

    def c(self, name: str, *arguments: Word) -> Vec:
        """Call one of the system's functions, which returns 64 bits or nothing."""
        return self.call(name, *map(self.word, arguments))

    def c_int(self, name: str, *arguments: Word) -> Vec:
        return as_int(self.c(name, *arguments))

    def c_variadic(self, name: str, fixed: int, *arguments: Word) -> Vec:
        kinds = ", ".join([*["i64"] * fixed, "..."])
        self.module.declarations[name] = f"declare i32 @{name}({kinds}) nounwind"
        operands = ", ".join([self.word(x).typed for x in arguments])
        return self.index(Vec(self, self.emit(f"call i32 ({kinds}) @{name}({operands})"), I32))

    def local(self, kind: type[R], count: int = 1) -> R:
        """Put records of zeros on the stack."""
        words = self.stack(I64, count * len(kind.FIELDS))
        words.fill(self.index(0), count * len(kind.FIELDS))
        return kind(words.address)

    def print(self, buffer: Word, size: Index, template: Word, *values: Word) -> Vec:
        return self.c_variadic("snprintf", 3, buffer, size, template, *values)

    def refuse(self, status: Status, template: Word, *values: Word) -> None:
        """Return a status, with a message. Numbers are `%lld` in the template."""
        assert self.error is not None
        self.print(self.error, self.error.equals(0).select(0, MESSAGE_BYTES), template, *values)
        self.ret(status)

    def refuse_if(self, condition: Vec, status: Status, template: str, *values: Word) -> None:
        with self.when(condition, rarely=True):
            self.refuse(status, template, *values)

    def return_if(self, condition: Vec, result: Index = 0) -> None:
        with self.when(condition):
            self.ret(result)

    def check(self, status: Vec) -> None:
        """Return the status of a call that failed."""
        self.return_if(status.differs(Status.OK), status)

    def clear_message(self) -> None:
        assert self.error is not None
        with self.when(self.error.differs(0)):
            Pointer.at(self.error, U8)[0] = 0


class Function:
    """Decorates a Python function that emits a native one. Calling it then emits a call."""

    def __init__(self, emit: Callable[..., Index | None]) -> None:
        self.emit = emit

    def __call__(self, b: Glue, *arguments: Word) -> Vec:
        callee = b.module.define(self.emit)
        assert len(arguments) == len(callee.arguments)
        return b.call(callee, *map(b.word, arguments))

    def address(self, b: Glue) -> Vec:
        return b.address_of(b.module.define(self.emit))


def as_int(word: Vec) -> Vec:
    """Read a C int, whose register's upper half is undefined."""
    return word.cast(I32).cast(I64)


def byte_array(contents: bytes) -> str:
    escaped = contents and b"\\" + contents.hex("\\").encode()
    return f'[{len(contents)} x i8] c"{escaped.decode()}"'


def _as_kind(word: Vec, kind: type) -> Any:
    if kind is Pointer:
        return Pointer.at(word, I64)
    return kind(word) if issubclass(kind, Record) else word
