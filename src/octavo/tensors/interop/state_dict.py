"""Flatten a checkpoint, in which PyTorch's quantized modules nest their packed parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from octavo.errors import InvalidTypeError
from octavo.tensors.interop.pytorch import loaded_torch

_PACKED = "_packed_params"


class RecurrentWeights(NamedTuple):
    """One layer and direction of a dynamically quantized LSTM or GRU."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any
    bias_hh: Any
    reduce_range: bool


def recurrent_weights(cell: Any) -> RecurrentWeights:
    _, _, _, flags, packed = cell.__getstate__()[0]
    (weight_ih, bias_ih), (weight_hh, bias_hh) = (each.__getstate__()[0] for each in packed)
    return RecurrentWeights(weight_ih, weight_hh, bias_ih, bias_hh, any(flags))


def flattened(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each tensor under the name that it has in a float module, where it has one.

    Left out are a missing bias and the `dtype` of packed parameters, which their weight shows.
    """
    for key, value in entries.items():
        if not isinstance(key, str):
            raise InvalidTypeError(f"the key {key!r} is {type(key).__name__}, but must be a string")
        name = prefix + key
        parts = name.split(".")
        if _PACKED in parts[:-1] and parts[-1] == "dtype":
            continue
        owner = "".join(f"{part}." for part in parts[:-1] if part != _PACKED)
        if isinstance(value, Mapping):
            yield from flattened(value, f"{name}.")
        elif parts[-1] == _PACKED and isinstance(value, tuple) and len(value) == 2:
            yield from flattened({"weight": value[0], "bias": value[1]}, owner)
        elif parts[-1] == "_packed_weight":
            yield f"{owner}weight", value
        elif _is_script_object(value):
            yield from _unpacked(name, owner, value)
        elif value is not None or not parts[-1].startswith("bias"):
            yield name, value


def _is_script_object(value: Any) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(value, torch.ScriptObject)


def _unpacked(name: str, owner: str, packed: Any) -> Iterator[tuple[str, Any]]:
    kind = packed._type().qualified_name().rpartition(".")[2]
    if kind == "CellParamsBase":
        weights = recurrent_weights(packed)._asdict()
        del weights["reduce_range"]
        yield from flattened(weights, owner.replace("_all_weight_values.", "cells."))
    elif kind.startswith(("Linear", "Conv")):
        weight, bias = packed.__getstate__()[0] if kind.startswith("Linear") else packed.unpack()
        # A recurrent cell has `_packed_weight_ih`, and FX names a packed weight `_packed_weight_0`.
        suffix = name.rpartition(".")[2].removeprefix("_packed_weight").removeprefix(_PACKED)
        yield from flattened({f"weight{suffix}": weight, f"bias{suffix}": bias}, owner)
    else:
        yield name, packed
