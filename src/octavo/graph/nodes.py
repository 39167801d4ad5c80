"""Values and nodes. A graph is its inputs and outputs; the nodes between follow from those."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.errors import InvalidModelError
from octavo.graph.dims import Dim, Shape, Size, Undecided


class TensorType(NamedTuple):
    dtype: Element
    shape: Shape


class Value:
    """A tensor that flows between nodes, or a sequence or optional, which has no `type`.

    A constant has `load`, which gives its array. A small integer tensor that is computed from
    shapes has `symbolic`, an object array of sizes. Asking for what is not known raises
    `Undecided`.
    """

    __slots__ = ("load", "name", "producer", "symbolic", "type")

    def __init__(
        self,
        name: str = "",
        type: TensorType | None = None,
        load: Callable[[], Any] | None = None,
    ) -> None:
        self.name = name
        self.type = type
        self.load = load
        self.symbolic: Array | None = None
        self.producer: Node | None = None

    def __repr__(self) -> str:
        described = f"{self.dtype}{list(self.shape)}" if self.type else "?"
        return f"<{self.name or 'value'}: {described}>"

    @property
    def dtype(self) -> Element:
        return self._known_type().dtype

    @property
    def shape(self) -> Shape:
        return self._known_type().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.load is not None

    @property
    def constant(self) -> Array:
        if self.load is None:
            raise Undecided(f"the contents of {self!r}")
        return self.load()

    def sizes(self) -> list[Size]:
        """Return the elements of an integer tensor, which may be symbolic."""
        contents = self.constant if self.symbolic is None else self.symbolic
        return [size if isinstance(size, Dim) else index(size) for size in contents.flat]

    def integers(self) -> list[int]:
        """Return the elements of a constant integer tensor."""
        return [index(size) for size in self.sizes()]

    def _known_type(self) -> TensorType:
        if self.type is None:
            raise Undecided(f"the type of {self!r}")
        return self.type


def constant(data: Any, name: str = "") -> Value:
    """Wrap an array, or a sequence or empty optional (a list, or None), as a constant."""
    if isinstance(data, np.generic):
        data = np.asarray(data)
    known = TensorType(data.dtype, data.shape) if isinstance(data, np.ndarray) else None
    return Value(name, known, lambda: data)


@dataclass(eq=False)
class Node:
    """One use of an operator. `op` is its key in the operator table; omitted inputs are None."""

    op: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.producer = self

    def __repr__(self) -> str:
        return f'{self.op} "{self.name}"' if self.name else self.op

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [*filter(None, self.inputs)]

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None


def untyped(op: str, /, *inputs: Value | None, **attributes: Any) -> Value:
    """Return the output of a new node that is like those read from a file, with no types yet."""
    return Node(op, list(inputs), [Value()], attributes).outputs[0]


@dataclass(eq=False)
class Graph:
    """A function from inputs to outputs. A body of If, Loop or Scan shares only constants with
    the graph around it: the other values that it uses are extra inputs after its own."""

    inputs: list[Value]
    outputs: list[Value]

    def nodes(self) -> list[Node]:
        return topological_order(self.outputs)


def topological_order(
    values: Iterable[Value],
    known: Container[Value] = (),
    *,
    through_constants: bool = False,
) -> list[Node]:
    """Return the nodes needed to compute `values` from `known` ones, producers first."""
    done: dict[Node, None] = {}
    entered: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Value | None]]] = [(None, iter(values))]
    while True:
        node, inputs = stack[-1]
        for value in inputs:
            if value is None or (source := value.producer) is None or source in done:
                continue
            if value in known or (value.load and not through_constants):
                continue
            if source in entered:
                raise InvalidModelError(f"the graph has a cycle through {node!r}")
            entered.add(source)
            stack.append((source, iter(source.inputs)))
            break
        else:
            if node is None:
                return list(done)
            done[node] = None
            stack.pop()
