"""Report what NumPy refuses as one of Octavo's errors, of the same built-in kind."""

from numpy.exceptions import AxisError

from octavo import errors

_COUNTERPARTS: dict[type[Exception], type[errors.OctavoError]] = {
    AxisError: errors.InvalidAxisError,
    IndexError: errors.InvalidIndexError,
    OverflowError: errors.OutOfRangeError,
    MemoryError: errors.TooLargeError,
    TypeError: errors.InvalidTypeError,
    ValueError: errors.InvalidValueError,
}

# Callers write `try` themselves, since it costs nothing where a context manager would.
REFUSALS = tuple(_COUNTERPARTS)


def refusal(operation: str, error: Exception) -> Exception:
    if isinstance(error, errors.OctavoError):
        return type(error)(*error.args)
    kind = next(own for theirs, own in _COUNTERPARTS.items() if isinstance(error, theirs))
    return kind(f"{operation}: {error}")
