from octavo.compiler import lowering
from octavo.ops.core.table import operators


def test_every_row_names_an_operator_and_a_function():
    rows = lowering._CHAIN_LOWERINGS | lowering._LOWERINGS | lowering._CONTROL_LOWERINGS
    assert set(rows) <= set(operators())
    assert all(callable(lowering._function(name)) for name in rows.values())
