"""Follow the scheduler's rules through one step whose task times are known.

Every cost of synchronization is counted in *transfers*, the time that a cache line takes to go from
one core to another. Transfers of one line take turns, and those of different lines overlap.
"""

import heapq
import statistics
from collections.abc import Sequence
from itertools import pairwise

from octavo.runtime.frame import CYCLES_PER_THREAD, GROUP

# What each further line adds when several are fetched together, in transfers.
OVERLAPPED = 0.25
# Reading and raising the bounds of a min/max observer, charged whether or not a step has one.
OBSERVER = 2


def team_size(tasks: int, cycles: int, threads: int) -> int:
    return max(1, min(tasks, cycles // CYCLES_PER_THREAD, threads))


def shares(tasks: int, team: int) -> list[range]:
    return [range(*ends) for ends in pairwise(-(-tasks * i // team) for i in range(team + 1))]


def step_time(times: Sequence[float], team: int, transfer: float) -> float:
    """Each share's first task was timed with its set-up, such as packing a block. A thread that
    turns to another's share pays for that set-up again."""
    if team == 1:
        return sum(times)
    parts = shares(len(times), team)
    set_ups = [_set_up([times[task] for task in part]) for part in parts]
    following, holders = [part.start for part in parts], list(range(team))
    groups = range(-(-team // GROUP))

    # Each event is a member's next claim: when, who, how far off, and whether it is set up there.
    events = [(transfer * _start(member, len(groups)), member, 0, False) for member in range(team)]
    heapq.heapify(events)
    counted, end = [0.0 for _ in groups], 0.0
    while events:
        now, member, distance, is_set_up = heapq.heappop(events)
        victim = (member + distance) % team
        if (task := following[victim]) < parts[victim].stop:
            following[victim] += 1
            now += times[task] + transfer * (holders[victim] != member)
            now += 0 if is_set_up or task == parts[victim].start else set_ups[victim]
            holders[victim] = member
            heapq.heappush(events, (now, member, distance, True))
        elif (further := max(1, 2 * distance)) < team:
            now += transfer * (OVERLAPPED if distance else 1)
            heapq.heappush(events, (now, member, further, False))
        else:
            now += transfer * OBSERVER
            if member:
                now = counted[member // GROUP] = max(now, counted[member // GROUP]) + transfer
            end = max(end, now)
    return end + transfer * (1 + OVERLAPPED * groups[-1])


def _start(member: int, groups: int) -> float:
    """The poster takes each group's line and writes it, and then the group's members read it."""
    if not member:
        return 1 + OVERLAPPED * (groups - 1)
    return 2 + OVERLAPPED * sum(divmod(member, GROUP))


def _set_up(times: Sequence[float]) -> float:
    return max(0.0, times[0] - statistics.median(times[1:] or times))
