"""The last passes leave one node for each step."""

import numpy as np
from support.nets import Net, normal

from octavo.compiler.fusion import chains_of
from octavo.compiler.inference import infer
from octavo.compiler.passes import optimize
from octavo.jit import targets


def fused(net, *outputs):
    """Return the operators of each chain of each node that has a matrix product."""
    _, graph = infer(net.graph(*outputs), net.types)
    optimize(graph, targets.current())
    nodes = [[[x.op for x in chain.members] for chain in chains_of(n)] for n in graph.nodes()]
    return [chains for chains in nodes if chains[0][0] == "MatMul"]


def layer():
    rng, net = np.random.default_rng(0), Net()
    x = net.input(normal(rng, 5, 16), "m")
    return net, lambda rows=x: net.MatMul(rows, normal(rng, 16, 16))


def test_an_epilogue_and_the_observer_of_its_range_join_the_product():
    net, product = layer()
    outputs = net.DynamicQuantizeLinear(net.Relu(product()), outputs=3)
    assert fused(net, *outputs) == [[["MatMul", "octavo.Map", "octavo.ObserveRange"]]]


def test_a_product_with_another_reader_takes_no_epilogue():
    net, product = layer()
    y = product()
    assert fused(net, net.Relu(y), y) == [[["MatMul"]]]


def test_a_reduction_is_no_epilogue():
    net, product = layer()
    assert fused(net, net.Softmax(product())) == [[["MatMul"]]]


def test_only_products_of_the_same_rows_are_joined():
    net, product = layer()
    q, k = product(), net.Relu(product())
    assert fused(net, q, k, product(q)) == [[["MatMul"], ["MatMul", "octavo.Map"]], [["MatMul"]]]
