"""One checked form for every tree ensemble, and `octavo.Forest`, which walks it.

Every branch asks whether a feature lies in a closed interval, which NaN never does. That covers
each comparison and each rule for missing values, so a walk needs no cases.
"""

from dataclasses import dataclass

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.errors import InvalidModelError
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import call, check_fits
from octavo.ops.core.table import operator

# In the order in which TreeEnsemble numbers them.
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, MEMBER = range(len(MODES))
# The columns of the table of nodes. The interval's ends are the bits of floats.
FEATURE, LOW, HIGH, OUTSIDE, INSIDE = range(5)
# What a target holds until a leaf votes for it. No sum of votes is -0.0, as no vote is.
NO_VOTE = {"SUM": -0.0, "MIN": np.inf, "MAX": -np.inf}
_COMBINE = {"SUM": np.add, "MIN": np.minimum, "MAX": np.maximum}


@dataclass(frozen=True)
class Branches:
    """The branches of all trees. A child or root is a branch's position, or `~` a leaf's."""

    roots: Array
    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    # The set of each MEMBER branch in turn, with NaN after each.
    members: Array


@dataclass(frozen=True)
class Votes:
    """Each vote is a leaf's weight for one target. A leaf may have any number."""

    leaf_count: int
    target_count: int
    leaves: Array
    targets: Array
    weights: Array


def check_range(numbers: Array, count: int, name: str) -> Array:
    if (outside := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise InvalidModelError(f"{name} has {outside[0]}, but must be from 0 to {count - 1}")
    return numbers


def walk_forest(x: Value, branches: Branches, votes: Votes, aggregate: str) -> Value:
    """Return the SUM, MIN or MAX of the votes that each sample reaches, for each target."""
    check_range(branches.modes, len(MODES), "nodes_modes")
    needed = int(check_range(branches.features, 2**31, "nodes_featureids").max(initial=0)) + 1
    require_at_most(needed, x.shape[1], f"X has {x.shape[1]} features, but the trees use {needed}")
    _refuse_cycles(branches)
    # The leaves come first, backward, and lead to themselves, so a finished walk may go on.
    table = _interval_tests(branches, x.dtype)
    leaves = np.zeros((votes.leaf_count, table.shape[1]), table.dtype)
    leaves[:, OUTSIDE] = leaves[:, INSIDE] = np.arange(-votes.leaf_count, 0)
    return call(
        "octavo.Forest",
        *(x, np.concatenate([leaves, table]), branches.roots.astype(table.dtype)),
        *_leaf_rows(votes, aggregate, x.dtype),
        aggregate=aggregate,
        targets=votes.target_count,
    )


def _refuse_cycles(branches: Branches) -> None:
    """Remove, level by level, the branches that nothing else leads to. A cycle is never removed."""
    children = np.stack([branches.if_true, branches.if_false], axis=1)
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    while level.size:
        below = children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    if parents.any():
        raise InvalidModelError("a tree has a cycle, so a walk through it would never end")


def _interval_tests(branches: Branches, dtype: Element) -> Array:
    """Return a row for each branch, and after those the rows of branches that need several."""
    modes, missing = branches.modes, branches.missing_is_true
    threshold, infinity = branches.thresholds.astype(dtype), dtype.type(np.inf)
    # The interval is the side that NaN does not take. It may be the false one.
    inverted = (modes == _NEQ) | (missing & (modes <= _GT))
    is_lower = np.isin(modes, (_LEQ, _LT)) ^ inverted
    is_open = np.isin(modes, (_LT, _GT)) ^ inverted
    beyond = np.where(is_lower, -infinity, infinity)
    inward = np.where(threshold == beyond, np.nan, np.nextafter(threshold, beyond))
    end = np.where(is_open, inward, threshold)
    end = np.where(inverted & np.isnan(threshold), -beyond, end)
    low = np.where(modes > _GT, threshold, np.where(is_lower, beyond, end))
    high = np.where(modes > _GT, threshold, np.where(is_lower, end, beyond))
    inside = np.where(inverted, branches.if_false, branches.if_true)
    outside = np.where(inverted, branches.if_true, branches.if_false)
    bits = np.dtype(f"i{dtype.itemsize}")

    def rows(features: Array, low: Array, high: Array, outside: Array, inside: Array) -> Array:
        ends = (np.asarray(end, dtype).view(bits) for end in (low, high))
        return np.stack(np.broadcast_arrays(features, *ends, outside, inside), 1).astype(bits)

    table = rows(branches.features, low, high, outside, inside)
    # A test for equality or membership first sends NaN on its way, and then tries each value.
    (chained,) = np.nonzero((modes == MEMBER) | (missing & (modes == _EQ)))
    owners, values = _listed_values(branches, chained)
    is_last = np.diff(owners, append=-1) != 0
    following = np.where(is_last, outside[owners], len(table) + 1 + np.arange(len(owners)))
    links = rows(branches.features[owners], values, values, following, inside[owners])
    table[chained] = rows(
        *(branches.features[chained], np.array(-np.inf), np.array(np.inf)),
        np.where(missing, inside, outside)[chained],
        len(table) + np.searchsorted(owners, chained),
    )
    return np.concatenate([table, links])


def _listed_values(branches: Branches, chained: Array) -> tuple[Array, Array]:
    """Return each value that one of these branches accepts, and that branch, in its order.

    A set keeps the NaN that ends it, which matches nothing, so that no set is empty.
    """
    is_set = branches.modes[chained] == MEMBER
    members = branches.members
    if members.size and not np.isnan(members[-1]):
        members = np.append(members, np.nan)
    ends = np.isnan(members)
    if ends.sum() != is_set.sum():
        raise InvalidModelError(f"membership_values has {ends.sum()} sets, not {is_set.sum()}")
    owners = np.concatenate([chained[is_set][np.cumsum(ends) - ends], chained[~is_set]])
    values = np.concatenate([members, branches.thresholds[chained[~is_set]]])
    order = np.argsort(owners, kind="stable")
    return owners[order], values[order]


def _leaf_rows(votes: Votes, aggregate: str, dtype: Element) -> tuple[Array, Array]:
    """Return each leaf's first target, and its weights for that one and those that follow.

    The rows are as wide as the widest leaf: one weight in boosting, and every class in a forest.
    """
    if not 0 < votes.target_count < 2**31:
        raise InvalidModelError(f"there cannot be {votes.target_count} targets")
    check_range(votes.targets, votes.target_count, "the list of targets")
    first = np.full(votes.leaf_count, votes.target_count)
    np.minimum.at(first, votes.leaves, votes.targets)
    width = int((votes.targets - first[votes.leaves]).max(initial=0)) + 1
    first = np.minimum(first, votes.target_count - width)
    check_fits(dtype, (votes.leaf_count, width))
    weights = np.full((votes.leaf_count, width), NO_VOTE[aggregate], dtype)
    places = votes.leaves, votes.targets - first[votes.leaves]
    _COMBINE[aggregate].at(weights, places, votes.weights.astype(dtype) + 0.0)
    return first.astype(np.int32), weights


def _forest_rule(x: Value, *tables: Value, aggregate: str, targets: int) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], targets))


@operator("octavo.Forest", rule=_forest_rule)
def forest(
    x: Array,
    nodes: Array,
    roots: Array,
    first_targets: Array,
    weights: Array,
    *,
    aggregate: str,
    targets: int,
) -> Array:
    """Combine the votes tree by tree. Only `walk_forest` may make the tables, which it checks."""
    leaves, width = weights.shape
    ends, rows = nodes.view(x.dtype), np.arange(len(x))
    totals = np.full((len(x), targets), NO_VOTE[aggregate], x.dtype)
    for root in roots:
        reached = np.full(len(x), root)
        while (reached >= 0).any():
            at = reached + leaves
            value = x[rows, nodes[at, FEATURE]]
            reached = nodes[at, OUTSIDE + ((ends[at, LOW] <= value) & (value <= ends[at, HIGH]))]
        places = rows[:, None], first_targets[~reached, None] + np.arange(width)
        totals[places] = _COMBINE[aggregate](totals[places], weights[~reached])
    return totals
