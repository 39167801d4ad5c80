"""What a session says of its model's ends, in the way that ONNX Runtime says it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

from octavo.graph.model import Port, Provenance

NodeArg = Port


@dataclass(frozen=True, kw_only=True)
class ModelMetadata(Provenance):
    custom_metadata_map: dict[str, str]


def described(port: Port) -> NodeArg:
    """Return a copy that the caller may change. ONNX Runtime gives [] for an unknown rank."""
    return replace(port, shape=list(port.shape or ()))


def described_output(declared: Port, infer: Callable[[], Port]) -> NodeArg:
    """Most programs want only an output's name, so its shape is inferred when it is first read."""
    if not declared.type:
        return described(infer())
    sizes = declared.shape
    if not declared.dtype or (sizes is not None and all(isinstance(n, int) for n in sizes)):
        return described(declared)
    output = object.__new__(_Output)
    vars(output).update(name=declared.name, type=declared.type, dtype=declared.dtype, _infer=infer)
    return output


class _Output(Port):
    @cached_property
    def shape(self) -> Any:
        return described(vars(self)["_infer"]()).shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Port) and astuple(self) == astuple(other)

    def __repr__(self) -> str:
        return repr(Port(*astuple(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, astuple(self)
