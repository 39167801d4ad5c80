"""How operators are declared.

A declaration is a plain function: inputs are positional and attributes are keyword-only, both named
as in ONNX. It comes in one of three forms, and everything else about the operator follows from it.

`@operator`     computes on NumPy arrays. Its `rule` takes `Value`s and gives the output types.
`@elementwise`  builds an `Expr` from broadcast operands, which is also its rule and its kernel.
`@composite`    builds its outputs from `Value`s with other operators.

A function that has a keyword called `outputs` is told how many outputs the node has.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache, cached_property
from typing import Any, Literal, TypeVar, get_origin

import numpy as np

from octavo.dtypes.elements import ANY
from octavo.errors import UnsupportedError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Form = Literal["array", "elementwise", "composite"]


class Trait(Flag):
    """What passes may assume of an operator, so that they need no lists of names."""

    NONE = 0
    # Its first two inputs are the left and the right operand.
    MATRIX_PRODUCT = auto()
    # Its first two inputs are an image and filters.
    CONVOLUTION = auto()
    POOL = auto()
    ATTENTION = auto()
    # Each element of its result is one of its first input's.
    MOVEMENT = auto()
    # Its result has every element of its first input exactly once.
    PERMUTATION = auto()
    # It reads only some rows of its first input, which may be a large table.
    LOOKUP = auto()
    RANDOM = auto()


@dataclass(frozen=True)
class Operator:
    """A row of the table. Outside ONNX's own domain the name is `domain.Name`.

    `accepts` names the dtypes of the first input. A composite with a `rule` stays a node until
    fusions have seen it; any other is expanded at once. `symbolic` computes the operator on object
    arrays of sizes; declare it as True if the definition can. An operator that is not `pure` is
    never folded into a constant. For `staged`, see the module of that name.

    `prepared` is for a node that Python runs in a compiled model, as it does any node on strings.
    Given the attributes once, it returns a function of arrays with the definition's results.
    """

    name: str
    form: Form
    function: Function
    accepts: frozenset[str] = ANY
    rule: Function | None = None
    symbolic: Function | None = None
    pure: bool = True
    traits: Trait = Trait.NONE
    staged: Function | None = None
    prepared: Callable[[Mapping[str, Any]], Function] | None = None

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def input_kinds(self) -> list[Any]:
        """The types that each input may have when a graph runs. The last may stand for several."""
        return [_kinds(p.annotation) for p in self.parameters.values() if p.kind < p.KEYWORD_ONLY]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The attributes that have a default."""
        return {
            name: parameter.default
            for name, parameter in self.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is not parameter.empty
        }


def _kinds(annotation: Any) -> Any:
    if annotation is Any:
        return object
    if (container := get_origin(annotation)) in (list, Mapping):
        return container
    return np.ndarray | np.generic | None if "None" in str(annotation) else np.ndarray | np.generic


_operators: dict[str, Operator] = {}
# Where some operators are known to be declared, so that using them does not import all the others.
declared_in: dict[str, str] = {}
# By domain, where most operators are.
_USUAL_PACKAGES = {
    "": ("onnx.math", "onnx.tensor", "onnx.quantization", "onnx.nn"),
    "com.microsoft": ("microsoft",),
    "octavo": ("internal", "upgrade"),
}


def _declaration(form: Form) -> Callable[..., Callable[[F], F]]:
    def declare(name: str, accepts: frozenset[str] = ANY, **options: Any) -> Callable[[F], F]:
        def register(function: F) -> F:
            if name in _operators:
                raise ValueError(f"{name} is declared twice")
            own: dict[str, Any] = {"symbolic": function} if options.get("symbolic") is True else {}
            _operators[name] = Operator(name, form, function, accepts, **options | own)
            return function

        return register

    return declare


operator = _declaration("array")
elementwise = _declaration("elementwise")
composite = _declaration("composite")


@cache
def operators() -> Mapping[str, Operator]:
    """Return the whole table, importing every module of declarations."""
    _import_all("octavo.ops")
    return _operators


def find(name: str) -> Operator | None:
    """Return an operator if there is one, importing the likely declarations before the others."""
    if found := _operators.get(name):
        return found
    if name in declared_in:
        importlib.import_module(declared_in[name])
    for package in _USUAL_PACKAGES.get(name.rpartition(".")[0], ()):
        if name not in _operators:
            _import_all(f"octavo.ops.{package}")
    return _operators.get(name) or operators().get(name)


def lookup(name: str) -> Operator:
    if found := _operators.get(name) or find(name):
        return found
    raise UnsupportedError(f"operator {name} is not supported")


@cache
def _import_all(package: str) -> None:
    import pkgutil

    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
