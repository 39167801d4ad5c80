import numpy as np
import pytest
from support.peer import Draw, Free, check

from octavo.errors import InvalidIndexError
from octavo.ops.core.build import evaluate


def inputs_of(gates, directions, lengths=(5, 2, 0)):
    draw = Draw()
    x = Free(draw.floats(5, 3, 4), "steps batch")
    weights = [draw.floats(directions, gates * 6, width) / 2 for width in (4, 6)]
    inputs = [x, *weights, draw.floats(directions, gates * 12), Free(np.int32(lengths), "batch")]
    inputs.append(Free(draw.floats(directions, 3, 6), "_ batch"))
    return [*inputs, Free(draw.floats(directions, 3, 6), "_ batch"), draw.floats(directions, 18)]


@pytest.mark.parametrize("lengths", [(5, 5, 5), (4, 2, 0)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_cells(direction, lengths):
    count, options = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 6}
    check("RNN", *inputs_of(1, count, lengths)[:6], outputs=2, **options)
    for flag in (0, 1):
        check(
            "GRU", *inputs_of(3, count, lengths)[:6], outputs=2, linear_before_reset=flag, **options
        )
        check("LSTM", *inputs_of(4, count, lengths), outputs=3, input_forget=flag, **options)


def test_activations_and_clipping():
    check("GRU", *inputs_of(3, 1)[:6], hidden_size=6, clip=0.4)
    check("LSTM", *inputs_of(4, 1), hidden_size=6, clip=0.4)
    check(
        *("LSTM", *inputs_of(4, 1)),
        hidden_size=6,
        activations=["HardSigmoid", "Softsign", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    )


def test_a_length_beyond_the_input_is_refused():
    inputs = [getattr(x, "array", x) for x in inputs_of(1, 1, (6, 1, 1))[:6]]
    with pytest.raises(InvalidIndexError, match="sequence_lens"):
        evaluate("RNN", inputs, {})


@pytest.mark.parametrize("parameters", [(2,), (2, 24)])
def test_dynamically_quantized_lstm(parameters):
    draw, inputs = Draw(1), inputs_of(4, 2, (5, 5, 5))
    inputs[1:3] = [draw.integers(-60, 60, 2, width, 24, dtype=np.int8) for width in (4, 6)]
    zero = np.zeros(parameters, np.int8)
    inputs += [draw.scales(*parameters) / 2, zero, draw.scales(*parameters) / 2, zero]
    options = {"direction": "bidirectional", "hidden_size": 6, "outputs": 3}
    check("com.microsoft.DynamicQuantizeLSTM", *inputs, tolerance=1e-3, **options)
