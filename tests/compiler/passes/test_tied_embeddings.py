import numpy as np
import pytest
from support.nets import Net, normal, scales, step_kinds

from octavo.errors import InvalidIndexError
from octavo.graph.nodes import constant


@pytest.mark.parametrize(
    ("bits", "shape", "axis", "is_tied"),
    [
        (4, (37, -1), 0, True),
        (8, (37, 3, -1), -3, True),
        (2, (37, -1), 0, True),
        (4, (37, -1), 1, False),
        (4, (74, -1), 0, False),
    ],
)
def test_a_table_that_is_also_a_products_weights_is_held_once(bits, shape, axis, is_tied):
    rng, net = np.random.default_rng(0), Net()
    weights = constant(rng.integers(0, 256, (37, 3, 2 * bits), np.uint8))
    points = rng.integers(0, 256, (37, -(-3 * bits // 8)), np.uint8)
    options = {"K": 40, "N": 37, "bits": bits, "block_size": 16, "accuracy_level": 4}
    inputs = net.input(normal(rng, 2, 40)), weights, scales(rng, 37, 3), points
    logits = net.node("com.microsoft.MatMulNBits", *inputs, **options)
    rows = net.input(np.int32([[0, 15, 16], [-1, 23, -24]]), "b s")
    embeddings = net.Gather(net.Reshape(weights, list(shape)), rows, axis=axis)
    program = net.program(embeddings, logits)
    assert "numpy" not in step_kinds(program, net.feeds)
    np.testing.assert_array_equal(program.run(net.feeds)[0], net[embeddings], strict=True)
    held = program.variants[0].executor._constants
    assert any(np.shares_memory(x, weights.constant) for x in held) != is_tied
    length = weights.constant.reshape(shape).shape[axis]
    with pytest.raises(InvalidIndexError, match=f"74 .* length {length}"):
        program.run([net.feeds[0], np.int32([[74]])])
