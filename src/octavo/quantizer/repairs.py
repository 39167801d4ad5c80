"""Order the ways to raise layers' precision by the error that they remove for what they cost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from octavo.quantizer.layers import Layer
from octavo.quantizer.modes.attention import Attention

Part = Layer | Attention
# Parts that change precision together.
Group = tuple[Part, ...]


class Level(NamedTuple):
    """What a group takes in one precision: a share of the budget, and a share of the cost."""

    error: float
    cost: float


class Repair(NamedTuple):
    """Raising a group to `level` removes this much error, and adds this much cost."""

    group: Group
    level: int
    error: float
    cost: float

    @property
    def worth(self) -> float:
        return self.error / max(self.cost, 1e-9)


def repairs_in_order(levels: dict[Group, Sequence[Level]]) -> list[Repair]:
    """Every group starts at its first level, and ends at its last, which is float.

    A level is skipped if a later one is worth more, so each group's repairs fall in worth.
    """
    repairs = []
    for group, choices in levels.items():
        at = 0
        while at + 1 < len(choices):
            now = choices[at]
            steps = (
                Repair(group, level, now.error - later.error, later.cost - now.cost)
                for level, later in reversed(list(enumerate(choices)))
                if level > at
            )
            repairs.append(best := max(steps, key=lambda step: step.worth))
            at = best.level
    return sorted(repairs, key=lambda repair: -max(repair.worth, 0))


def grouped(layers: Iterable[Layer]) -> list[tuple[Layer, ...]]:
    """Layers that share weights go together, since those would otherwise be stored twice. So do
    the matrix products of one input, which run as one step."""
    groups: dict[object, list[Layer]] = {}
    for layer in layers:
        keys = [layer.tie, layer.node, *([layer.input] if layer.kind == "matmul" else [])]
        found = {id(groups[key]): groups[key] for key in keys if key in groups}
        merged, *others = found.values() or [[]]
        for other in others:
            merged += other
            groups |= {key: merged for key, group in groups.items() if group is other}
        merged.append(layer)
        groups |= dict.fromkeys(keys, merged)
    return list(dict.fromkeys(map(tuple, groups.values())))
