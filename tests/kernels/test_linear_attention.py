import numpy as np
import pytest
from support.kernels import check
from support.nets import Net, normal, scales


@pytest.mark.parametrize(
    ("rule", "heads", "sizes", "gates", "has_past"),
    [
        ("gated_delta", (2, 2, 4), (5, 40), (4, 4), True),
        ("gated_delta", (4, 2, 2), (6, 7), (12, 1), True),
        ("gated", (1, 1, 2), (1, 32), (2, 0), False),
        ("delta", (2, 1, 1), (3, 1), (0, 1), True),
        ("linear", (2, 2, 2), (16, 32), (0, 0), False),
    ],
)
def test_each_rule(rule, heads, sizes, gates, has_past):
    rng, net = np.random.default_rng(0), Net()
    widths = heads[0] * sizes[0], heads[1] * sizes[0], heads[2] * sizes[1]
    rows = [net.input(normal(rng, 2, 5, width) / 3, "b t") for width in widths]
    past = net.input(normal(rng, 2, heads[2], *sizes), "b") if has_past else None
    decay, beta = (
        net.input(sign * 10 * scales(rng, 2, 5, width), "b t") if width else None
        for sign, width in zip((-1, 1), gates, strict=True)
    )
    counts = dict(zip(("q_num_heads", "kv_num_heads", "v_num_heads"), heads, strict=True))
    outputs = net.LinearAttention(*rows, past, decay, beta, update_rule=rule, outputs=2, **counts)
    check(net, outputs, "attention", tolerance=1e-5)


@pytest.mark.parametrize("sizes", [(32, 64), (5, 6)])
def test_a_transposed_state_is_read_and_written_where_it_lies(sizes):
    rng, net = np.random.default_rng(0), Net()
    q, k, v = (net.input(normal(rng, 2, 3, 2, n), "b t") for n in (sizes[0], *sizes))
    gates = [net.input(sign * scales(rng, 2, 3, 2), "b t") for sign in (-1, 1)]
    state = net.input(normal(rng, 2, 2, *sizes[::-1]), "b")
    inputs = q, k, v, None, *gates, state
    outputs = net.node("com.microsoft.GatedDeltaNet", *inputs, qk_l2_norm=1, outputs=2)
    check(net, outputs, "attention", tolerance=1e-5)
