"""An activation joins its product across a Reshape."""

import numpy as np
from support.kernels import HOST, check
from support.nets import Net, normal, step_kinds


def restored_gemm(rng, net):
    flat = net.Reshape(net.input(normal(rng, 3, 5, 24), "_ n"), [-1, 24])
    return net.Reshape(net.Gemm(flat, normal(rng, 24, 40), normal(rng, 40)), [3, -1, 40])


def test_an_activation_of_several_nodes_is_the_epilogue():
    net = Net()
    x = restored_gemm(np.random.default_rng(0), net)
    y = net.Mul(x, net.Sigmoid(net.Mul(x, np.full((1, 1, 1), 1.702, np.float32))))
    check(net, y, "matmul", on=[HOST], tolerance=1e-5)
    assert step_kinds(net.program(y), net.feeds) == ["matmul"]


def test_what_depends_on_the_new_axes_stays_after_them():
    rng, net = np.random.default_rng(1), Net()
    x = net.Relu(restored_gemm(rng, net))
    outputs = [net.Add(x, normal(rng, 3, 1, 40)), net.Softmax(x, axis=1)]
    check(net, outputs, "matmul", on=[HOST], tolerance=1e-5)
