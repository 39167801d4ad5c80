"""The part of a graph that one plan computes. A cached plan needs this, and no other part of
inference."""

from dataclasses import dataclass

from octavo.graph.nodes import Graph, Node, TensorType, Value


@dataclass
class Stage:
    """A graph cut in three.

    A plan computes the values `results` from the `arguments`. Then the `dynamic` nodes run on
    arrays, since only that reveals their outputs' types. What needs those is the `rest`, which is
    None if nothing does. The plan has symbols for the values of the inputs at positions `scalars`.
    `inlined` has the branch that took the place of each If, by the names of the If's outputs.
    """

    arguments: list[Value]
    results: list[Value]
    dynamic: list[Node]
    rest: Graph | None
    rest_types: list[TensorType | None]
    scalars: list[int]
    inlined: dict[str, str]
