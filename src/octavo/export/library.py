"""`export_library`: write a model as a native library, with its weights and sources."""

from __future__ import annotations

import shlex
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.engine.constants import Shared, load_constants
from octavo.errors import FileAccessError, InvalidTypeError, OctavoError
from octavo.export.object_file import TargetPlans, object_file
from octavo.export.plans import Feeds, Planner
from octavo.export.ports import describe_ports, refuse_other_types
from octavo.export.sources import checked_name, source_files, write_sources
from octavo.export.toolchain import Toolchain, find_toolchain
from octavo.export.weights import write_weights
from octavo.files import FilePath, refuse_overwrite
from octavo.formats.mapping import unchanged
from octavo.jit import cache
from octavo.session.sources import Loaded, load, release
from octavo.session.synthetic_inputs import invent_feeds

if TYPE_CHECKING:
    from octavo.formats.onnx_reader import Source
    from octavo.jit.builder import Generator


@dataclass(frozen=True)
class ExportedLibrary:
    """What `export_library` wrote. `library` is None if the object file could not be linked, and
    `link_command` does that in the folder."""

    name: str
    targets: tuple[str, ...]
    library: Path | None
    object_file: Path
    header: Path
    weights: Path
    files: tuple[Path, ...]
    link_command: str


def export_library(
    model: Source,
    folder: FilePath,
    *,
    name: str | None = None,
    targets: str | Iterable[str] = (),
    samples: Iterable[Feeds] = (),
    triple: str | None = None,
) -> ExportedLibrary:
    """Write a shared library that runs the model without Python, and sources for C and .NET.

    `name` prefixes the library's functions and files, and is the folder's by default. The library
    picks the best of its `targets` that the processor has; the default is this processor's.
    `samples` are feeds that it must take, whatever the plan for the declared shapes assumes.
    `triple` names the platform, which is otherwise that of the linker: `$CC`, or else `cc`.
    """
    if not isinstance(folder, str) and not hasattr(folder, "__fspath__"):
        raise InvalidTypeError(f"folder is a str or an os.PathLike, not {type(folder).__name__}")
    refuse_overwrite(path := Path(folder), ())
    name = checked_name(name, path)
    toolchain = find_toolchain([targets] if isinstance(targets, str) else list(targets), triple)
    library = toolchain.platform.library_file(name)
    loaded = load(model)
    try:
        for file in (
            library,
            *(name + end for end in (".o", ".lib", ".octavo")),
            *source_files(name),
        ):
            refuse_overwrite(path / file, loaded.files)
        with _drafting(path) as draft:
            with unchanged(loaded.identity.mapped):
                _write_files(loaded, name, toolchain, samples, draft)
            obstacle = toolchain.link(name, draft)
            files = _move_files(draft, path)
    finally:
        release(loaded.identity.values)
    command = shlex.join(toolchain.command(name))
    if obstacle:
        warnings.warn(
            f"{obstacle}, so {library} was not made; with a C compiler for "
            f'{toolchain.platform.triple}, run this in "{path}": {command}',
            stacklevel=2,
        )
    return ExportedLibrary(
        name=name,
        targets=tuple(target.name for target in toolchain.targets),
        library=None if obstacle else path / library,
        object_file=path / f"{name}.o",
        header=path / f"{name}.h",
        weights=path / f"{name}.octavo",
        files=tuple(files),
        link_command=command,
    )


def _write_files(
    loaded: Loaded, name: str, toolchain: Toolchain, samples: Iterable[Feeds], folder: Path
) -> None:
    model, platform = loaded.model, toolchain.platform
    loaded.identity.confirm()
    refuse_other_types(model)
    planner, compiled = Planner(loaded, samples), []
    for target in toolchain.targets:
        generators: dict[str, Generator] = {}
        with cache.collecting(target, generators) as collector:
            compiled.append(TargetPlans(target, planner.plans(collector), generators))
    plans = [plan for each in compiled for plan in each.plans]
    inputs, outputs = describe_ports(model, plans)
    shared: Shared = {}
    constants = [load_constants(plan.constants, shared, owned=True) for plan in plans]
    weights = write_weights(model, constants, folder / f"{name}.octavo")
    loaded.identity.confirm()
    image = object_file(name, platform, compiled, inputs, outputs, weights)
    (folder / f"{name}.o").write_bytes(image)
    feeds, *_ = planner.samples or [list(invent_feeds(model.inputs, {}, plans[0]).values())]
    write_sources(name, platform.library_file(name), feeds, folder)


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """Yield a place to write, so that a failure leaves an earlier export as it was."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", folder) as draft:
            yield Path(draft)
    except OctavoError:
        raise
    except OSError as error:
        raise FileAccessError(f'"{folder}" cannot be written: {error.strerror or error}') from error
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _move_files(draft: Path, folder: Path) -> list[Path]:
    """Whoever has the old library or weights open keeps them."""
    files = sorted(file.relative_to(draft) for file in draft.rglob("*") if file.is_file())
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
    return [(draft / file).replace(folder / file) for file in files]
