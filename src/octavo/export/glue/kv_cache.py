"""Decide whether a run's KV caches grow in place, by the rules of `runtime.kv_cache`."""

from __future__ import annotations

from collections.abc import Iterator

from octavo.export.glue.language import Function, Glue
from octavo.export.glue.records import Plan, Tensor, library_of
from octavo.export.glue.tensors import Owner
from octavo.jit.values import Index, Vec
from octavo.runtime.plan import ROWS_AXIS


def first_past(plan: Plan, inputs: Tensor) -> Tensor:
    return inputs.item(plan.outputs.item(plan.caches[0]).past)


@Function
def common_spare_rows(b: Glue, plan: Plan, inputs: Tensor) -> Vec:
    """Kernels take one count for all the caches. If they differ, each is copied to have none."""
    spare = first_past(plan, inputs).spare_rows
    for past in _pasts(b, plan, inputs):
        b.return_if(past.spare_rows.differs(spare))
    return spare


@Function
def is_fed_back(b: Glue, tensor: Tensor) -> Vec:
    owner = Owner(tensor.owner)
    b.return_if(owner.is_null)
    return owner.library.equals(library_of(b).address)


@Function
def claim_spare_rows(b: Glue, plan: Plan, inputs: Tensor) -> Index:
    """Return whether every cache is just as a run returned it, and no other has continued it."""
    for past in _pasts(b, plan, inputs):
        b.return_if(is_fed_back(b, past).equals(0))
        owner = Owner(past.owner)
        b.return_if(past.data.differs(owner.storage.data))
        b.return_if(past.spare_rows.differs(owner.spare_rows))
        b.return_if(past.shape[ROWS_AXIS].differs(owner.end()[ROWS_AXIS]))
        b.return_if(owner.field("is_continued").atomic("xchg", b.index(1)).differs(0))
    return 1


def _pasts(b: Glue, plan: Plan, inputs: Tensor) -> Iterator[Tensor]:
    for cache in b.range(plan.cache_count):
        yield inputs.item(plan.outputs.item(plan.caches[cache]).past)
