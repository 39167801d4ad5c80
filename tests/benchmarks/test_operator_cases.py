"""The operator benchmark leaves out no operator that it could time."""

from onnxruntime.capi._pybind_state import get_all_opkernel_def

from benchmarks.operators import cases
from octavo.ops.core.table import operators

# They take graphs, sequences, optionals or maps.
NOT_OF_TENSORS = ("If", "Loop", "Scan", "Sequence", "Optional", "CastMap", "DictVectorizer")


def test_every_operator_that_both_runtimes_have_has_a_case():
    theirs = {f"{kernel.domain}.{kernel.op_name}".lstrip(".") for kernel in get_all_opkernel_def()}
    untimed = theirs.intersection(operators()) - {case.operator for case in cases(realistic=False)}
    assert [name for name in untimed if not any(part in name for part in NOT_OF_TENSORS)] == []
