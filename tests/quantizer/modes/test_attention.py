import numpy as np
import pytest
from support.float_models import error, in_octavo, in_peer, normal, quantize
from support.onnx_text import parse

import octavo

SPELLINGS = {
    "heads": """qh = Reshape(q, heads)  kh = Reshape(k, heads)  vh = Reshape(v, heads)
        qt = Transpose<perm = [0, 2, 1, 3]>(qh)  kt = Transpose<perm = [0, 2, 3, 1]>(kh)
        vt = Transpose<perm = [0, 2, 1, 3]>(vh)
        s = MatMul(qt, kt)  scaled = Mul(s, factor)  biased = Add(scaled, mask)
        p = Softmax<axis = -1>(biased)  bad = IsNaN(p)  guarded = Where(bad, zero, p)
        o = MatMul(guarded, vt)  ot = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(ot, merged)""",
    "stack": """kt = Transpose<perm = [0, 2, 1]>(k)  qs = Mul(q, factor)  s = MatMul(qs, kt)
        p = Softmax<axis = 2>(s)  flat = Reshape(p, row)
        all = Shape(x)  size = Gather(all, one)
        back = Concat<axis = 0>(one, size, size)  whole = Reshape(flat, back)
        y = MatMul(whole, v)""",
}


def attending(spelling, opset=21):
    """The keys have a large mean, which a softmax ignores."""
    text = f"""g (float[1, n, 32] x, float[1, 1, 1, n] mask) => (float[1, n, 32] y) {{
        q = MatMul(x, wq)  k0 = MatMul(x, wk)  k = Add(k0, shift)  v = MatMul(x, wv)
        {SPELLINGS[spelling]} }}"""
    arrays = {name: normal(i, 32, 32, scale=0.25) for i, name in enumerate(("wq", "wk", "wv"))}
    arrays |= {"shift": normal(3, 32, scale=8), "factor": np.float32(0.2), "zero": np.float32(0)}
    arrays |= {"row": np.array([1, -1]), "one": np.array([1])}
    return parse(text, opset, heads=np.array([0, 0, 2, 16]), merged=np.array([0, 0, 32]), **arrays)


def sequence(seed, length):
    mask = np.where(np.arange(length) < length - 9, 0, -np.inf).astype(np.float32)
    return {"x": normal(seed, 1, length, 32), "mask": mask[None, None, None]}


def arithmetic_of_attention(path, feeds):
    steps = octavo.InferenceSession(path, threads=1).profile(feeds, 1)
    return {step.arithmetic for step in steps if step.kind == "attention"}


@pytest.mark.parametrize(("spelling", "opset"), [("heads", 21), ("stack", 11)])
def test_long_attention_runs_in_integers(target, spelling, opset):
    model, unseen = attending(spelling, opset), sequence(9, 301)
    report = quantize(model, target, samples=[sequence(i, 260) for i in range(3)], max_error=0.2)
    assert "In integers: 1 of 1 long attention block." in report.notes
    assert arithmetic_of_attention(target, unseen) == {"uint8 x uint8"}
    assert error(in_octavo(target, unseen), in_peer(model, unseen)) < 0.06
    assert error(in_octavo(target, unseen), in_peer(target, unseen)) < 0.005
    checked = octavo.InferenceSession(target, threads=1).check_steps(unseen)
    assert not [agreement for agreement in checked if agreement.faults]


@pytest.mark.parametrize(
    ("length", "options"), [(40, {}), (260, {"exclude": "Attention"}), (260, {"max_error": 0.02})]
)
def test_attention_stays_in_float_if_short_excluded_or_over_the_budget(target, length, options):
    samples = [sequence(i, length) for i in range(3)]
    quantize(attending("stack"), target, samples=samples, **options)
    assert arithmetic_of_attention(target, samples[0]) == {"float32"}
