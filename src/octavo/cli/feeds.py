"""The inputs that a command runs a model on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from octavo.cli.options import parse_dims
from octavo.cli.terminal import abridged, shape_text

if TYPE_CHECKING:
    from octavo.compat.inference import InferenceSession


def load_feeds(
    session: InferenceSession, path: Path | None, dims: Sequence[str] | None = None
) -> dict[str, Any]:
    """Read the file that `--inputs` names, or else invent inputs with the sizes of `--dim`."""
    from octavo.formats.npz import read_feeds

    if path is None:
        return session.invent_feeds(parse_dims(dims))
    if dims:
        raise typer.BadParameter("the arrays in --inputs have their own sizes", param_hint="--dim")
    return read_feeds(path, session.get_inputs(), session.get_overridable_initializers())


def describe_feeds(feeds: Mapping[str, Any], path: Path | None) -> str:
    """Say in a line where the inputs came from, and their shapes."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, array in feeds.items():
        by_shape.setdefault(array.shape, []).append(name)
    groups = [f"{abridged(names)} {shape_text(shape)}" for shape, names in by_shape.items()]
    source = f"Inputs from {path}" if path else "Invented inputs"
    return f"{source}: {'; '.join(groups) or 'none'}"
