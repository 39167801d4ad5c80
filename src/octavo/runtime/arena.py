"""Give a plan's buffers their offsets in one block of memory."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.graph.dims import round_up, typical
from octavo.runtime.buffers import Buffer
from octavo.runtime.sizes import SizeCompiler


def lay_out(
    uses: Sequence[Sequence[Buffer]], sizes: SizeCompiler
) -> tuple[dict[Buffer, int], int, int]:
    """Given the buffers of each step, return their offsets, the zeroed bytes and the total size.

    Buffers whose lives do not overlap share a slot, which is as large as its largest tenant. A
    buffer takes the free slot nearest in size, and the last one freed of those, as it is in cache.
    Up to twice the memory that is ever live goes to slots whose tenants are all of one size,
    because threads divide those alike, and so write lines that their own cores already hold.
    """
    last_use = {buffer: number for number, used in enumerate(uses) for buffer in used}
    starts: dict[Buffer, int] = {}
    zeroed = 0
    for buffer in (buffer for buffer in last_use if buffer.kind == "zeroed"):
        starts[buffer] = sizes.index_of(zeroed)
        zeroed += typical(round_up(buffer.size, 64))

    live: dict[Buffer, int] = {}
    budget = 0
    for number, used in enumerate(uses):
        live |= {buffer: typical(buffer.size) for buffer in used if buffer.kind == "arena"}
        budget = max(budget, 2 * sum(live.values()))
        live = {buffer: size for buffer, size in live.items() if last_use[buffer] > number}

    tenants: list[list[Buffer]] = []
    capacity: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: list[int] = []
    for number, used in enumerate(uses):
        held = [buffer for buffer in dict.fromkeys(used) if buffer.kind == "arena"]
        for buffer in (buffer for buffer in held if buffer not in slot_of):
            need = max(1, typical(buffer.size))
            misfit = {slot: max(need / capacity[slot], capacity[slot] / need) for slot in free}
            slot = min(free, key=misfit.__getitem__, default=-1)
            if slot >= 0 and misfit[slot] <= (1 if sum(capacity) + need <= budget else 16):
                free.remove(slot)
            else:
                slot = len(tenants)
                tenants.append([])
                capacity.append(0)
            tenants[slot].append(buffer)
            slot_of[buffer], capacity[slot] = slot, max(capacity[slot], need)
        free[:0] = [slot_of[buffer] for buffer in held if last_use[buffer] == number]

    end = sizes.index_of(zeroed)
    for buffers in tenants:
        starts.update(dict.fromkeys(buffers, end))
        needs = dict.fromkeys(sizes.index_of(round_up(buffer.size, 64)) for buffer in buffers)
        end = sizes.combine("add", [end, sizes.combine("max", list(needs))])
    return starts, zeroed, end
