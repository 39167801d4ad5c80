"""The table of tensor operations, and the one place where a call chooses its backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

from octavo.dtypes.dtype import DType, as_dtype
from octavo.dtypes.quantization import Quantization, quantized_dtype
from octavo.errors import InvalidTypeError
from octavo.tensors.core.codec import encode
from octavo.tensors.core.conversion import as_tensor, astype
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.tensor import Tensor, method, stored
from octavo.tensors.quantization.quantize import dequantize, scalar_parameters

Function = Callable[..., Any]

# A Python number takes the dtype of the tensor beside it, so it is not made into one.
WEAK = frozenset({bool, int, float})
OUTPUT_OPTIONS = frozenset({"scale", "zero_point", "dtype"})


@dataclass(frozen=True, slots=True)
class Operation:
    """`backends` has a function for "CPU" and one for "QuantizedCPU". Each receives the first
    `operands` arguments as tensors or Python numbers. `operator` names the row of the operator
    table that means the same. If it `fuses_output`, the second also gets the `Output`, or None.
    If it `promotes`, its operands meet in the result's dtype, as they do not for a comparison or
    a position. `parameters` are the names and defaults of its arguments.
    """

    name: str
    operator: str
    operands: int
    backends: Mapping[str, Function]
    parameters: tuple[tuple[str, Any], ...]
    fuses_output: bool
    promotes: bool

    def refusal(self, error: Exception, options: Iterable[str] = ()) -> Exception:
        names = [name for name, _ in self.parameters]
        if type(error) is TypeError and (unknown := set(options) - {*names, "output"}):
            return InvalidTypeError(
                f"{self.name} has no argument {min(unknown)}; it takes {', '.join(names)}"
            )
        return refusal(self.name, error)


OPERATIONS: dict[str, Operation] = {}


class Output(NamedTuple):
    """The quantization that a caller asks of a result."""

    parameters: Quantization
    dtype: DType

    def of(self, result: Tensor) -> Tensor:
        if result._quantization is self.parameters:
            return result
        return stored(encode(dequantize(result)._data, *self), self.dtype, self.parameters)


def dispatch(operation: Operation, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    try:
        count, first = operation.operands, arguments[0] if arguments else None
        if count == 1 and not options and type(first) is Tensor and first._quantization is None:
            return operation.backends["CPU"](*arguments)
        given = [*arguments]
        for name, default in operation.parameters[len(given) : count]:
            if name not in options and default is inspect.Parameter.empty:
                raise InvalidTypeError(f"{operation.name} needs the argument {name}")
            given.append(options.pop(name, default))
        quantized = _convert_operands(given, count)
        output = _requested(options, quantized) if options else None
        if type(output) is DType and operation.promotes:
            for i, x in enumerate(given[:count]):
                given[i] = astype(x, output, copy=False) if type(x) is Tensor else x
            quantized = None

        if quantized and operation.fuses_output:
            options["output"] = output if type(output) is Output else None
        result = operation.backends["QuantizedCPU" if quantized else "CPU"](*given, **options)

        if output is None:
            return result
        if type(result) is not Tensor:
            raise InvalidTypeError(f"{operation.name} has several results, so it takes no dtype")
        return output.of(result) if type(output) is Output else astype(result, output, copy=False)
    except REFUSALS as error:
        raise operation.refusal(error, options) from error


def _convert_operands(arguments: list[Any], count: int) -> DType | None:
    """Make tensors of the operands, and return the dtype of the first that is quantized."""
    quantized, any_tensor = None, False
    for i in range(count):
        if type(x := arguments[i]) is not Tensor:
            if type(x) in WEAK or (x is None and i):
                continue
            x = arguments[i] = as_tensor(x)
        any_tensor = True
        if quantized is None and x._quantization is not None:
            quantized = x._dtype
    if not any_tensor:
        arguments[0] = as_tensor(arguments[0])
    return quantized


def _requested(options: dict[str, Any], usual: DType | None) -> Output | DType | None:
    """Take from the options the quantization of the result, or else its plain dtype."""
    scale, zero_point = options.pop("scale", None), options.pop("zero_point", None)
    dtype = options.pop("dtype", None)
    if scale is None:
        if zero_point is not None or (dtype is not None and as_dtype(dtype).is_quantized):
            raise InvalidTypeError("a quantized result needs scale= as well")
        return None if dtype is None else as_dtype(dtype)
    if (dtype := usual if dtype is None else quantized_dtype(dtype)) is None:
        raise InvalidTypeError("a quantized result of plain operands needs dtype= as well")
    return Output(scalar_parameters(scale, 0 if zero_point is None else zero_point, dtype), dtype)


def on_real_values(plain: Function, *arguments: Any, **options: Any) -> Any:
    """What an operation with no integer form does: compute in float32."""
    return plain(*(dequantize(x) if type(x) is Tensor else x for x in arguments), **options)


def declare(
    described: Function,
    operator: str,
    plain: Function,
    quantized: Function | None = None,
    *,
    operands: int = 1,
    fuses_output: bool = False,
    promotes: bool = True,
) -> Operation:
    """Add a row with the name and the signature of a function."""
    backends = {"CPU": plain, "QuantizedCPU": quantized or partial(on_real_values, plain)}
    name, taken = described.__name__, inspect.signature(described).parameters.values()
    parameters = tuple((p.name, p.default) for p in taken if p.kind is not p.VAR_KEYWORD)
    OPERATIONS[name] = Operation(
        name, operator, operands, backends, parameters, fuses_output, promotes
    )
    return OPERATIONS[name]


def published(described: Function, call: Function) -> Function:
    """Give the public function its name and its help, and make it a method too."""
    return method()(wraps(described)(call))


def operation(
    operator: str = "", quantized: Function | None = None, **details: Any
) -> Callable[[Function], Function]:
    """Declare an operation by its function of plain tensors."""

    def register(plain: Function) -> Function:
        declared = declare(plain, operator, plain, quantized, **details)
        return published(plain, lambda *given, **options: dispatch(declared, given, options))

    return register


def uniform(operator: str = "", **details: Any) -> Callable[[Function], Function]:
    """Declare an operation whose one function serves both backends."""
    return lambda function: operation(operator, function, **details)(function)
