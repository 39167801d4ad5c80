"""One object file: the kernels and entry point of each target, the plans, and the C interface."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.dtypes.elements import MAX_AXES, element, integer_limits, is_integer
from octavo.engine.constants import load_constants
from octavo.export.conversions import USUAL_TYPES, conversion_plans
from octavo.export.glue import records
from octavo.export.glue.interface import define_interface
from octavo.export.glue.language import Constant, LibraryModule, Symbol
from octavo.export.glue.processor import define_support_test
from octavo.export.ports import ExportedPort
from octavo.export.scalar_types import CODE_COUNT, SCALAR_TYPES, code_of
from octavo.export.toolchain import Platform
from octavo.export.weights import WeightsFile, raw_bytes
from octavo.formats.container import ALIGNMENT
from octavo.jit import cache
from octavo.jit.compile import emit_object, generate, parse, portable_machine
from octavo.jit.targets.target import Target
from octavo.runtime import entry_point, frame
from octavo.runtime.plan import SETTINGS, NativeStep, Plan
from octavo.runtime.table import plan_table

if TYPE_CHECKING:
    from octavo.jit.builder import Generator

# The features that every processor of an architecture has.
_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}


@dataclass(frozen=True)
class TargetPlans:
    """A model's plans for one target, and the generators of their kernels."""

    target: Target
    plans: Sequence[Plan]
    generators: dict[str, Generator]


def object_file(
    name: str,
    platform: Platform,
    compiled: Sequence[TargetPlans],
    inputs: Sequence[ExportedPort],
    outputs: Sequence[ExportedPort],
    weights: WeightsFile,
) -> bytes:
    """The weights have offsets for each target's plans in turn."""
    module = LibraryModule(platform.system)
    define_interface(module, name)
    quantized = [port.dtype for port in (*inputs, *outputs) if port.parameters]
    storages, offsets = list(dict.fromkeys([*USUAL_TYPES, *quantized])), iter(weights.offsets)
    targets = [
        _TargetWriter(module, each, _BASELINES[platform.architecture]).record(
            [next(offsets) for _ in each.plans], storages
        )
        for each in compiled
    ]
    library = records.Library.constant(
        targets=module.records(targets),
        target_count=len(targets),
        target_names=", ".join(each.target.name for each in compiled),
        inputs=module.records([_port(module, port) for port in inputs]),
        input_count=len(inputs),
        outputs=module.records([_port(module, port) for port in outputs]),
        output_count=len(outputs),
        weights_bytes=weights.size,
        checksum=module.words(weights.checksum),
        scalar_types=module.records(map(_scalar_type, range(CODE_COUNT))),
    )
    module.words(library, module.library)
    machine = portable_machine(platform.triple)
    return emit_object(parse(module, machine), machine)


class _TargetWriter:
    """Adds one target's code and plans to the module."""

    def __init__(self, module: LibraryModule, compiled: TargetPlans, baseline: str) -> None:
        self._module, self._compiled, self._target = module, compiled, compiled.target
        self._generators, self._added = dict(compiled.generators), set[str]()
        target = compiled.target
        features = ",".join(f"+{feature}" for feature in (*target.features, *target.hints))
        cpu = target.cpu or baseline
        self._attributes = f'nounwind "target-cpu"="{cpu}" "target-features"="{features}"'
        self._add_code(
            lambda function: entry_point.generate(
                lambda name, arity: function(f"{name}.{target.name}", arity)
            )
        )

    def record(self, offsets: Sequence[Sequence[int]], storages: Sequence[str]) -> list[Constant]:
        return records.TargetCode.constant(
            name=self._target.name,
            is_supported=define_support_test(self._module, self._target),
            model=self._program(self._compiled.plans, offsets, weights=0),
            quantize=self._conversions(storages, to_integers=True),
            dequantize=self._conversions(storages, to_integers=False),
        )

    def _conversions(self, storages: Sequence[str], *, to_integers: bool) -> Symbol:
        """Their few constants are in the library, so that they need no handle."""
        programs: list[Constant] = [0] * CODE_COUNT
        for storage in storages:
            with cache.collecting(self._target, self._generators) as target:
                plans = conversion_plans(storage, target, to_integers=to_integers)
            contents, offsets = bytearray(), [[0] * len(plan.constants) for plan in plans]
            for plan, own in zip(plans, offsets, strict=True):
                for position, array in enumerate(load_constants(plan.constants, {}, owned=False)):
                    own[position] = len(contents)
                    contents += raw_bytes(array).tobytes() + bytes(-array.nbytes % ALIGNMENT)
            weights = self._module.data(bytes(contents), ALIGNMENT)
            programs[code_of(storage)] = self._program(plans, offsets, weights)
        return self._module.words(programs)

    def _program(
        self, plans: Sequence[Plan], offsets: Sequence[Sequence[int]], weights: Constant
    ) -> Symbol:
        inputs, outputs = len(plans[0].inputs), len(plans[0].outputs)
        constants = max(len(plan.constants) for plan in plans)
        program = records.Program.constant(
            run=Symbol(f"octavo_run.{self._target.name}"),
            work=Symbol(f"octavo_work.{self._target.name}"),
            plans=self._module.records(list(map(self._plan, plans, offsets))),
            plan_count=len(plans),
            weights=weights,
            input_count=inputs,
            output_count=outputs,
            frame_words=frame.FRAME_HEADER + constants + inputs + outputs,
            size_words=max(len(plan.sizes.initial) for plan in plans),
            shape_words=inputs * (2 + MAX_AXES) + 1 + len(SETTINGS),
        )
        return self._module.words(program)

    def _plan(self, plan: Plan, offsets: Sequence[int]) -> list[Constant]:
        module, pasts = self._module, {present: past for past, present in plan.caches}
        self._add_kernels(plan.kernels(), self._generators)
        outputs = [
            records.Output.constant(
                dtype=code_of(dtype),
                rank=len(shape),
                shape=module.words(shape),
                past=pasts.get(position, records.NO_INPUT),
            )
            for position, (dtype, shape) in enumerate(plan.outputs)
        ]
        names = [step.summary.name if isinstance(step, NativeStep) else "" for step in plan.steps]
        return records.Plan.constant(
            table=module.data(plan_table(plan).tobytes()),
            code=module.words(Symbol(cache.symbol(key)) for key in plan.kernels()),
            step_names=module.words(names),
            arena_bytes=plan.arena_bytes,
            constants=module.words(offsets),
            constant_count=len(offsets),
            outputs=module.records(outputs),
            caches=module.words(pasts),
            cache_count=len(pasts),
            is_past=module.words(i in pasts.values() for i in range(len(plan.inputs))),
            is_scalar=module.words(i in plan.scalars for i in range(len(plan.inputs))),
        )

    def _add_kernels(self, keys: Iterable[str], generators: Mapping[str, Generator]) -> None:
        for key in keys:
            if key not in self._added:
                self._added.add(key)
                self._add_code(generators[key])

    def _add_code(self, generator: Generator) -> None:
        code = generate(generator, self._target)
        for function in code.functions:
            function.linkage, function.attributes = "internal", self._attributes
        self._module.functions += code.functions
        imported = set(map(cache.symbol, code.imports))
        self._module.declarations |= {
            name: text for name, text in code.declarations.items() if name not in imported
        }
        self._add_kernels(code.imports, code.imports)


def _port(module: LibraryModule, port: ExportedPort) -> list[Constant]:
    quantization: Constant = 0
    if parameters := port.parameters:
        fields = records.Quantization.constant(
            axis=records.PER_TENSOR if parameters.axis is None else parameters.axis,
            count=parameters.scales.size,
            scales=module.data(parameters.scales.tobytes()),
            zero_points=module.data(parameters.zero_points.tobytes()),
        )
        quantization = module.words(fields)
    sizes = port.shape or ()
    return records.Port.constant(
        name=port.name,
        dtype=code_of(port.dtype),
        rank=records.ANY_SIZE if port.shape is None else len(sizes),
        shape=module.words(n if isinstance(n, int) else records.ANY_SIZE for n in sizes),
        dimension_names=module.words(n if isinstance(n, str) else "" for n in sizes),
        quantization=quantization,
    )


def _scalar_type(code: int) -> list[Constant]:
    name = next((name for name, known in SCALAR_TYPES.items() if known.code == code), "")
    if not name:
        return records.ScalarType.constant(name="", size=0, storage=0, lowest=0, highest=0)
    known = SCALAR_TYPES[name]
    has_limits = known.size <= 4 and "float" not in name and is_integer(element(known.storage))
    lowest, highest = integer_limits(element(known.storage)) if has_limits else (0, 0)
    return records.ScalarType.constant(
        name=name, size=known.size, storage=code_of(known.storage), lowest=lowest, highest=highest
    )
