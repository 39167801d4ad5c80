"""`pack`: write a model as one file that opens at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from octavo.engine.ahead_of_time import pack_weights
from octavo.engine.plan_cache import PlanCache
from octavo.engine.program import Compiled, Program
from octavo.files import FilePath, refuse_overwrite, replacing
from octavo.formats.mapping import unchanged
from octavo.formats.octavo_file import dump_octavo
from octavo.session.feeds import checked_inputs, input_types
from octavo.session.sources import Loaded, load, release

if TYPE_CHECKING:
    from octavo.formats.onnx_reader import Source


def pack(model: Source, path: FilePath, samples: Iterable[Mapping[str, Any]] = ()) -> None:
    """Write a `.octavo` file, whose weights a session uses straight from a mapping.

    `samples` are feeds. They matter only to a model with convolutions inside control flow or after
    shapes that depend on data, which cannot be found without running it.
    """
    loaded = load(model)
    try:
        refuse_overwrite(path, loaded.files)
        with replacing(path) as file, unchanged(loaded.identity.mapped):
            loaded.identity.confirm()
            seen = _stages_of(loaded, samples) if samples else []
            graph, types = loaded.model.graph, input_types(loaded.model.inputs)
            pack_weights(graph, loaded.identity.values, [(graph, types, None), *seen])
            dump_octavo(loaded.model, file)
    finally:
        release(loaded.identity.values)


def _stages_of(loaded: Loaded, samples: Iterable[Mapping[str, Any]]) -> list[Compiled]:
    ports = loaded.model.inputs
    program = Program(loaded.model.graph, input_types(ports), plans=PlanCache(loaded.identity))
    for sample in samples:
        program.run(checked_inputs(sample, ports))
    return list(program.compiled())
