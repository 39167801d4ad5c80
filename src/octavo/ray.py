"""Batch inference on Ray Data. It needs the `ray` extra."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octavo.compat.inference import InferenceSession
from octavo.dtypes.elements import Array, element
from octavo.errors import InvalidValueError, UnsupportedError
from octavo.files import FilePath
from octavo.graph.model import Port
from octavo.runtime.limits import default_threads

try:
    import ray
except ImportError as error:
    raise UnsupportedError("octavo.ray needs Ray: pip install 'octavo[ray]'") from error


class Predictor:
    """A class for `Dataset.map_batches`. Each worker opens `model` and uses the cores it was given.

    Each of the model's inputs is the column with its name. The result has the other columns, and
    one for each of `outputs`, which are all of the model's by default.
    """

    def __init__(self, model: FilePath, outputs: Sequence[str] | None = None) -> None:
        context: Any = ray.get_runtime_context()
        cores = context.get_assigned_resources().get("CPU", 1)
        self.threads = max(1, min(int(cores), default_threads()))
        self.session = InferenceSession(model, threads=self.threads)
        self._inputs = {port.name: port for port in self.session.get_inputs()}
        self._outputs = outputs or [port.name for port in self.session.get_outputs()]

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if missing := [name for name in self._inputs if name not in batch]:
            raise InvalidValueError(f"the dataset has no column {missing}; it has {list(batch)}")
        columns = {name: _column(batch[name], port) for name, port in self._inputs.items()}
        groups = _rows_by_shape(columns)
        results = [self._run(columns, rows) for rows in groups]
        kept = {name: column for name, column in batch.items() if name not in columns}
        outputs = (_in_row_order(parts, groups) for parts in zip(*results, strict=True))
        return kept | dict(zip(self._outputs, outputs, strict=False))

    def _run(self, columns: Mapping[str, Array], rows: list[int]) -> list[Array]:
        feeds = {
            name: np.stack(column[rows].tolist()) if _holds_lists(column) else column[rows]
            for name, column in columns.items()
        }
        results = self.session.run(self._outputs, feeds)
        for name, result in zip(self._outputs, results, strict=True):
            if np.shape(result)[:1] != (len(rows),):
                raise InvalidValueError(
                    f'output "{name}" does not have a row for each row of the batch; '
                    "choose the outputs that do with `outputs`"
                )
        return results


def _holds_lists(column: Array) -> bool:
    """Ray gives a Parquet column of lists as an array of arrays."""
    return column.dtype.hasobject and len(column) > 0 and isinstance(column[0], np.ndarray | list)


def _column(column: Array, port: Port) -> Array:
    """Make each row of a column of lists, however deeply they nest, one array."""
    if column.dtype.hasobject and column.ndim > 1 and port.dtype != "object":
        column = np.fromiter(column, object, len(column))
    if not _holds_lists(column):
        return column
    try:
        return np.fromiter((_row(row, port) for row in column), object, len(column))
    except ValueError as error:
        raise InvalidValueError(
            f'column "{port.name}" has a row with a null, or with lists of unequal lengths; '
            "pad or drop it"
        ) from error


def _row(lists: Any, port: Port) -> Array:
    row = _stacked(lists)
    if row.size or not port.dtype:
        return row
    # An empty list does not show the type or the shape of what it would hold.
    inner = [size if isinstance(size, int) else 0 for size in (port.shape or [])[1 + row.ndim :]]
    return np.empty((*row.shape, *inner), element(port.dtype))


def _stacked(lists: Any) -> Array:
    if lists is None:
        raise ValueError("null")
    if isinstance(lists, np.ndarray) and not lists.dtype.hasobject:
        return lists
    if len(lists) and (lists[0] is None or isinstance(lists[0], np.ndarray | list)):
        return np.stack([*map(_stacked, lists)])
    return np.asarray(lists)


def _rows_by_shape(columns: Mapping[str, Array]) -> list[list[int]]:
    """Rows of equal lengths run together, so nothing has to be padded."""
    ragged = [column for column in columns.values() if _holds_lists(column)]
    groups = defaultdict(list)
    for row in range(min(map(len, columns.values()), default=0)):
        groups[tuple(np.shape(column[row]) for column in ragged)].append(row)
    return list(groups.values())


def _in_row_order(parts: Sequence[Array], groups: list[list[int]]) -> Array:
    if len({np.shape(part)[1:] for part in parts}) == 1:
        joined = np.concatenate(parts)
    else:
        joined = np.fromiter((row for part in parts for row in part), object)
    return joined[np.argsort(np.concatenate(groups))]
