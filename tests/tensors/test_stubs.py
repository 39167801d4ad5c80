import ast

import pytest
from support.stubs import STUBS, methods

import octavo as oc


@pytest.mark.parametrize("path", STUBS, ids=lambda path: path.name)
def test_generated_stubs_are_current(path):
    assert path.read_text("utf-8") == STUBS[path](), "run `make tables`"


def test_the_stub_has_only_methods_that_exist():
    names = {n.name for n in ast.walk(ast.parse(methods())) if isinstance(n, ast.FunctionDef)}
    assert {"sum", "q_scale", "__matmul__", "__irshift__"} <= names <= set(vars(oc.Tensor))
