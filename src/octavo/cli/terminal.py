"""What commands print. Any string may come from a model file, so none is read as markup."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Cell = str | Text

# Nothing wraps in a pipe, so that each row can be found with grep.
_PIPE_WIDTH = 10_000


def printable(text: str) -> str:
    """Spell out escape sequences, line breaks, bidirectional overrides and the like."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def styled(cell: Cell, style: str = "") -> Text:
    return cell if isinstance(cell, Text) else Text(printable(cell), style)


def say(*parts: Cell) -> None:
    """Print one line."""
    _console().print(Text.assemble(*map(styled, parts)), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table. A heading that starts with `>` marks a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        if heading.startswith(">"):
            table.add_column(styled(heading[1:]), justify="right", no_wrap=True)
        else:
            table.add_column(styled(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(styled, row))
    _console().print(table)


def print_json(report: Any) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    typer.echo(json.dumps(_finite(report), indent=2))


@contextmanager
def working(message: str) -> Iterator[None]:
    """Show a spinner on a terminal. It ticks slowly, so that it does not disturb a timing."""
    with Console(stderr=True).status(styled(message), refresh_per_second=4):
        yield


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of a task, its parts done and their number, which shows a bar on a
    terminal."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    options = {"transient": True, "refresh_per_second": 4, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as bars:  # type: ignore[arg-type]

        def show(task: str, done: int, count: int) -> None:
            if not done:
                for old in bars.task_ids:
                    bars.remove_task(old)
                bars.add_task(task, total=count or None)
            bars.update(bars.task_ids[0], completed=done)

        yield show


def abridged(names: Sequence[str], max_count: int = 3) -> str:
    return ", ".join(names) if len(names) <= max_count else f"{names[0]} and {len(names) - 1} more"


def shape_text(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def _finite(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
