"""Check what a caller feeds against what the model declares, and convert it for the engine."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, Element, element, integer_limits, is_integer
from octavo.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from octavo.graph.dims import Size, symbol
from octavo.graph.model import SPELLINGS, Port
from octavo.graph.nodes import TensorType

_NAMES = {spelling: name for name, spelling in SPELLINGS.items()}


def checked_inputs(
    given: Any, inputs: Sequence[Port], overridable: Collection[Port] = ()
) -> list[Any]:
    """Return the feed for each input, and then for each overridable one that is given."""
    check_names(given, inputs, overridable)
    return [
        accepted(given.get(port.name), port) for port in given_ports(given, inputs, overridable)
    ]


def given_ports(given: Any, inputs: Sequence[Port], overridable: Collection[Port]) -> list[Port]:
    """As in ONNX Runtime, a feed of None is one that is not given."""
    return [*inputs, *(port for port in overridable if given.get(port.name) is not None)]


def accepted(data: Any, port: Port) -> Any:
    """Return one feed as the engine takes it."""
    converted = _convert(data, port.type, f'input "{port.name}"')
    if not port.dtype or not port.shape:  # ONNX Runtime takes any shape for a declared scalar.
        return converted
    shape = converted.shape
    if len(shape) != len(port.shape):
        raise _wrong_shape(port, shape, f"its rank must be {len(port.shape)}, not {len(shape)}")
    for axis, size in enumerate(port.shape):
        if isinstance(size, int) and size != shape[axis]:
            raise _wrong_shape(port, shape, f"axis {axis} must have length {size}")
    return converted


def check_names(given: Any, inputs: Sequence[Port], overridable: Collection[Port]) -> None:
    if not isinstance(given, Mapping):
        raise InvalidTypeError(
            f"the feeds must be a dict from input names to arrays, not {type(given).__name__}"
        )
    known = {port.name for port in (*inputs, *overridable)}
    problems = [
        f'there is no input "{name}"'
        for name, data in given.items()
        if name not in known and data is not None
    ]
    problems += [
        f'input "{port.name}" is missing'
        for port in inputs
        if port.name not in given and not port.type.startswith("optional")
    ]
    if problems:
        listed = ", ".join(f'"{port.name}"' for port in inputs) or "no inputs"
        raise InvalidValueError(f"{' and '.join(problems)}; the model takes {listed}")


def input_types(ports: Sequence[Port]) -> list[TensorType | None]:
    """Return each port's type. Symbols are numbered, to keep a file's names out of kernels."""
    symbols: dict[object, Size] = {}

    def size_of(declared: int | str | None) -> Size:
        if isinstance(declared, int):
            return declared
        return symbols.setdefault(declared or object(), symbol(f"d{len(symbols)}"))

    return [
        TensorType(element(port.dtype), tuple(map(size_of, port.shape)))
        if port.dtype and port.shape is not None
        else None
        for port in ports
    ]


def _wrong_shape(port: Port, shape: tuple[int, ...], cause: str) -> InvalidValueError:
    spelled = ", ".join("?" if size is None else str(size) for size in port.shape or ())
    return InvalidValueError(
        f'input "{port.name}" has shape {list(shape)}, but the model takes [{spelled}]: {cause}'
    )


def _convert(data: Any, declared: str, label: str) -> Any:
    kind, _, inner = declared.removesuffix(")").partition("(")
    match kind:
        case "tensor":
            return _tensor(data, element(_NAMES[inner]), label)
        case "optional":
            return None if data is None else _convert(data, inner, label)
        case "seq" if isinstance(data, list | tuple):
            return [_convert(item, inner, f"item {i} of {label}") for i, item in enumerate(data)]
        case "map" if isinstance(data, Mapping):
            key, _, value = inner.partition(",")
            keys = _convert(list(data), f"tensor({key})", f"the keys of {label}").tolist()
            items = (_convert(item, value, f"a value of {label}") for item in data.values())
            return dict(zip(keys, items, strict=True))
        case "seq" | "map":
            cure = "a list" if kind == "seq" else "a dict"
            raise InvalidTypeError(f"{label} is {declared}: give {cure}, not {type(data).__name__}")
        case "":
            if data is None or isinstance(data, list):
                return data and [_convert(item, "", label) for item in data]
            array = _as_array(data, label)
            strings = array.dtype.kind in "OSUT"
            return _tensor(array, element("object") if strings else _native(array), label)
    raise UnsupportedError(f"{label} has the unsupported type {declared}")


def _tensor(data: Any, dtype: Element, label: str) -> Array:
    if data is None:
        raise InvalidTypeError(f"{label} is None, but the model takes an array of {dtype}")
    if is_integer(dtype) and getattr(data, "is_quantized", False):
        data = data.int_repr()  # A model that takes integers has their scale inside it.
    array = _as_array(data, label)
    if dtype.hasobject:
        return _strings(array, label)
    if not hasattr(data, "__array__") and isinstance(data, list | tuple | int | float | complex):
        return _numbers(data, array, dtype, label)
    if _native(array) != dtype:
        name = dtype.name
        module = "np" if hasattr(np, name) else "ml_dtypes"
        raise InvalidTypeError(
            f"{label} is {array.dtype.name}, but the model takes {name}; "
            f"convert it with .astype({module}.{name})"
        )
    return array if array.dtype.isnative and array.flags.aligned else array.astype(dtype)


def _as_array(data: Any, label: str) -> Array:
    try:
        return np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidTypeError(f"{label} cannot be made into an array: {error}") from error


def _native(array: Array) -> Element:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def _numbers(data: Any, guessed: Array, dtype: Element, label: str) -> Array:
    """Convert Python numbers. They round to a float type, and must fit any other type exactly."""
    if not guessed.size:
        return guessed.astype(dtype)
    if is_integer(dtype) or dtype.kind == "b":
        # NumPy guesses float64 for a mix of small integers and those above 2**63.
        exact = guessed if guessed.dtype.kind in "biu" else np.array(data, object)
        low, high = integer_limits(dtype) if is_integer(dtype) else (0, 1)
        if exact is guessed or all(isinstance(x, int | np.integer) for x in exact.flat):
            if int(exact.min()) < low or int(exact.max()) > high:
                raise InvalidValueError(f"{label} has values outside {dtype}'s {low} to {high}")
            return exact.astype(np.int64 if low else np.uint64).astype(dtype)
    elif guessed.dtype.kind in "biuf" or guessed.dtype.kind == dtype.kind == "c":
        with np.errstate(over="ignore"):
            return guessed.astype(dtype)
    raise InvalidTypeError(f"{label} holds {guessed.dtype.name}, but the model takes {dtype}")


def _strings(array: Array, label: str) -> Array:
    texts = array.reshape(-1).tolist()
    if {*map(type, texts)} == {str}:
        return np.fromiter(texts, object, len(texts)).reshape(array.shape)
    if not all(isinstance(text, str | bytes) for text in texts):
        raise InvalidTypeError(f"{label} holds {array.dtype.name}, but the model takes strings")
    try:
        decoded = [text.decode() if isinstance(text, bytes) else text for text in texts]
    except UnicodeDecodeError as error:
        raise InvalidValueError(f"{label} holds bytes that are not UTF-8: {error}") from error
    return np.array(decoded, object).reshape(array.shape)
