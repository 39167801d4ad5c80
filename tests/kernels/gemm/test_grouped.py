import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, scales

from octavo.errors import InvalidIndexError

EXPERTS = 5


def routed(rng, tokens, slots, depth, *, shared):
    """Nearly all the rows go to one expert, which then has several blocks, and none to another."""
    chosen = rng.choice(EXPERTS, (tokens, slots), p=[0.02, 0, 0.88, 0.05, 0.05])
    return [normal(rng, tokens, 1 if shared else slots, depth), chosen]


@pytest.mark.parametrize(
    ("depth", "width", "bits", "block", "level", "has_points", "shared"),
    [
        (37, 150, 0, 0, 0, False, True),
        (48, 21, 4, 48, 0, True, False),
        (64, 144, 4, 32, 4, False, True),
        (32, 32, 8, 16, 4, True, False),
    ],
)
def test_rows_meet_their_own_experts(depth, width, bits, block, level, has_points, shared):
    rng, net = np.random.default_rng(0), Net()
    inputs = [net.input(x, "t") for x in routed(rng, 70, 3, depth, shared=shared)]
    weights = [normal(rng, EXPERTS, width, depth)]
    if bits:
        sizes = [depth * bits // 8, -(-depth // block * bits // 8)][: 1 + has_points]
        packed, *points = (rng.integers(0, 256, (EXPERTS, width, n), np.uint8) for n in sizes)
        weights = [packed, scales(rng, EXPERTS, width, depth // block), *points]
    y = net.node("octavo.GroupedMatMul", *inputs, *weights, bits=bits, accuracy_level=level)
    others = [routed(rng, tokens, 3, depth, shared=shared) for tokens in (1, 2)]
    check(net, y, "matmul", *others, tolerance=1e-5, **({} if level else {"on": [HOST]}))


def test_an_expert_that_does_not_exist_is_an_error():
    rng, net = np.random.default_rng(0), Net()
    x, chosen = routed(rng, 4, 3, 37, shared=True)
    inputs = net.input(x, "t"), net.input(chosen, "t"), normal(rng, EXPERTS, 150, 37)
    program = net.program(net.node("octavo.GroupedMatMul", *inputs))
    for wrong in (-1, EXPERTS):
        with pytest.raises(InvalidIndexError):
            program.run([x, np.full_like(chosen, wrong)])


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_a_layer_that_rounds_its_hidden_values_rounds_them_as_its_definition_does(activation):
    rng, net, gated = np.random.default_rng(0), Net(), activation == "swiglu"
    inputs = [net.input(normal(rng, 400, size), "t") for size in (64, EXPERTS)]
    for width, depth in ((256 * (1 + gated), 64), (64, 256)):
        weights = rng.integers(0, 256, (EXPERTS, width, depth // 2), np.uint8)
        inputs += [weights, scales(rng, EXPERTS, width, depth // 32), normal(rng, EXPERTS, width)]
    options = {"activation_type": activation, "swiglu_fusion": 1, "activation_alpha": 1.7}
    y = net.node("com.microsoft.QMoE", *inputs, k=3, block_size=32, accuracy_level=4, **options)
    check(net, y, "matmul", on=["avx512vnni"], tolerance=1e-5)
