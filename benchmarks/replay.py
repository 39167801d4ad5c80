"""Record a session's runs for replay.c, which makes them again on an exported library."""

import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.engines import Arrays
from octavo import InferenceSession
from octavo.dtypes.elements import name_of
from octavo.export.library import ExportedLibrary
from octavo.export.scalar_types import code_of

REPLAY = Path(__file__).with_suffix(".c")
FED_BACK = -1


def runs(
    session: InferenceSession, calls: Iterable[Arrays], fed_back: Mapping[str, int]
) -> Iterator[tuple[Arrays, list[np.ndarray]]]:
    """Yield each call with its outputs. `fed_back` has, for the inputs that a call may leave out,
    the position of the previous run's output that takes their place."""
    state: Arrays = {}
    for feeds in calls:
        outputs = session.run(None, state | feeds)
        state = {name: outputs[position] for name, position in fed_back.items()}
        yield feeds, outputs


def record(
    session: InferenceSession, calls: Sequence[Arrays], path: Path, fed_back: Mapping[str, int] = {}
) -> Path:
    with path.open("wb") as file:

        def write(array: np.ndarray) -> None:
            heading = [code_of(name_of(array.dtype)), array.ndim, *array.shape, array.nbytes]
            file.write(np.int64(heading).tobytes() + array.tobytes())

        file.write(np.int64(len(calls)).tobytes())
        for feeds, outputs in runs(session, calls, fed_back):
            for port in session.get_inputs():
                if port.name in feeds:
                    write(feeds[port.name])
                else:
                    file.write(np.int64([FED_BACK, fed_back[port.name]]).tobytes())
            for array in outputs:
                write(array)
    return path


def build(
    source: Path, libraries: Sequence[ExportedLibrary], *options: str | Path, compiler: str = "cc"
) -> Path:
    """Compile a C99 program against shared libraries, in the folder of the first."""
    program = libraries[0].header.with_name(f"{source.stem}.exe")
    command = [compiler, "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-g", source]
    for exported in libraries:
        folder = exported.header.parent
        command += [f"-I{folder}", exported.library, f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, *options, "-o", program], check=True)
    return program
