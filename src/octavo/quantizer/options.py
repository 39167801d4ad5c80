"""The modes of `quantize_model`, and which options go with each. This is quick to import."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from octavo.errors import InvalidTypeError, InvalidValueError

Mode = Literal["auto", "dynamic", "static", "int4"]
Measure = Literal["rms", "cosine", "kl", "top1"]
# A function is given one sample's outputs by name, the float model's first, and returns an error.
Metric: TypeAlias = "Measure | Callable[[Mapping[str, Any], Mapping[str, Any]], float]"


def check_options(
    mode: object, has_samples: bool, max_error: object, reduce_range: bool, contrib_operators: bool
) -> None:
    if not isinstance(mode, str) or mode not in get_args(Mode):
        raise InvalidValueError(
            f'there is no mode {mode!r}; choose "auto", "dynamic", "static" or "int4"'
        )
    if max_error is not None and not (isinstance(max_error, numbers.Real) and float(max_error) > 0):
        raise InvalidValueError(f"max_error is {max_error!r}, but must be a positive number")
    if not has_samples and (mode == "static" or max_error not in (None, float("inf"))):
        needy = "static quantization" if mode == "static" else "max_error"
        raise InvalidValueError(f"{needy} needs samples; give some typical inputs")
    if reduce_range and mode == "int4":
        raise InvalidValueError("reduce_range is for dynamic and static quantization, not for int4")
    if contrib_operators and mode != "int4":
        raise InvalidValueError(f"contrib_operators is for int4; {mode} quantization needs none")


def check_metric(metric: object, has_samples: bool) -> None:
    if metric is None:
        return
    if not callable(metric) and (not isinstance(metric, str) or metric not in get_args(Measure)):
        raise InvalidValueError(
            f'there is no metric {metric!r}; choose "rms", "cosine", "kl" or "top1", or give a '
            "function of the float model's outputs and the quantized model's"
        )
    if not has_samples:
        raise InvalidValueError("a metric needs samples; give some typical inputs")


def listed_names(names: object, option: str) -> list[str]:
    """Take one name, or any number."""
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidTypeError(f"{option} takes a name or a list of names, not {names!r}")
    return list(map(str, listed))
