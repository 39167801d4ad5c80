"""Random models of nested If, Loop and Scan, in ONNX's text syntax. Values are `float[n, 4]`."""

import itertools

import numpy as np

from support.onnx_text import floats, parse

_CONSTANTS = {
    **{name: np.array(n) for n, name in enumerate(("zero", "one", "two", "three"))},
    **{"first": np.int64([0]), "back": np.int64([-1]), "far": np.int64([-99])},
    **{"yes": np.array(True), "no": np.array(False), "level": np.array(0.1, np.float32)},
    **{"w": floats(4, 4) / 2, "corner": np.int64([[0, -1]]), "patch": floats(1, 2)},
}
_MATRIX = "float[?, 4]"


def random_feeds(rng):
    n = int(rng.integers(1, 6))
    x, y = rng.standard_normal((2, n, 4), np.float32)
    flag, count = np.array(rng.random() < 0.5), np.array(rng.integers(-1, 4))
    return {"x": x, "y": y, "flag": flag, "count": count}


def random_model(seed):
    writer = _Writer(np.random.default_rng(seed))
    lines, values = writer.block(["x", "y"], [], depth=0)
    names = [*values[2:][-3:], *writer.stacks]
    return parse(
        f"""g (float[n, 4] x, float[n, 4] y, bool flag, int64 count) => ({", ".join(names)}) {{
            shape = Shape(x)  rows = Gather(shape, zero)  {lines} }}""",
        **_CONSTANTS,
    )


class _Writer:
    def __init__(self, rng):
        self.rng, self.numbers, self.stacks, self.lines = rng, itertools.count(), [], []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def name(self):
        return f"v{next(self.numbers)}"

    def let(self, expression, count=1):
        names = [self.name() for _ in range(count)]
        self.lines.append(f"{', '.join(names)} = {expression}")
        return names[0] if count == 1 else names

    def block(self, values, counters, depth, finish=None):
        """Return the text of a few nodes, and the values in scope or else what `finish` gives."""
        outer, self.lines, values = self.lines, [], list(values)
        for _ in range(self.rng.integers(0, 3) if depth else 3):
            is_flow = self.rng.random() < (0.9, 0.35, 0)[depth]
            write = self.pick([self.branch, self.loop, self.loop, self.scan])
            values += write(values, counters, depth) if is_flow else [self.arithmetic(values)]
        results = finish(values) if finish else values
        text, self.lines = "\n".join(self.lines), outer
        return text, results

    def arithmetic(self, values):
        a, b = self.pick(values[-3:]), self.pick(values)
        return self.let(
            self.pick(
                [
                    *(f"Sub({a}, {b})", f"Tanh({a})", f"MatMul({a}, w)"),
                    f"Slice({a}, back, far, first, back)",
                    f"ScatterElements({a}, corner, patch)",
                ]
            )
        )

    def some(self, values, count):
        """Results are often a body's own inputs, in another order, or values around it."""
        return [self.let(f"Identity({self.pick(values[-4:])})") for _ in range(count)]

    def test_of(self, x):
        return self.let(f"Greater({self.let(f'ReduceSum<keepdims = 0>({x})')}, level)")

    def condition(self, values, counters):
        match self.pick(["data", "data", "flag", "count", "rows", "constant", "counter"]):
            case "flag":
                return self.let("Not(flag)")
            case "count":
                return self.let("Equal(count, two)")
            case "rows":
                return self.let("Less(rows, three)")
            case "constant":
                return self.pick(["yes", "no"])
            case "counter" if counters:
                return self.let(f"Equal({self.pick(counters)}, one)")
        return self.test_of(self.pick(values))

    def branch(self, values, counters, depth):
        condition, branches = self.condition(values, counters), []
        for name in ("then_branch", "else_branch"):

            def finish(inner):
                a, b = self.some(inner, 2)
                is_longer = self.rng.random() < 0.15
                return [a, self.let(f"Concat<axis = 0>({a}, {b})") if is_longer else b]

            text, results = self.block(values, counters, depth + 1, finish)
            branches.append(f"{name} = g () => ({', '.join(results)}) {{ {text} }}")
        a, b = self.let(f"If({condition}) <{', '.join(branches)}>", 2)
        return [a, self.blend(a, b, depth)]

    def blend(self, value, other, depth):
        """Return a matrix that depends on a value of any shape, which is an output if it can be."""
        if not depth:
            self.stacks.append(other)
        top = self.let(f"ReduceMax<keepdims = 0>({other})")
        return self.let(f"Add({value}, {self.let(f'Tanh({top})')})")

    def loop(self, values, counters, depth):
        extra = self.pick(["none", "none", "stack", "stack", "growing", "list"])
        limit = self.pick(["three", "rows"] if extra == "list" else ["three", "rows", "count"])
        start = "yes" if extra == "list" else self.pick(['""', "yes", "yes", "flag"])
        stops = start != '""' and self.rng.random() < 0.4
        i, go, a, b, c = (self.name() for _ in range(5))

        def finish(inner):
            more = self.test_of(inner[-1]) if stops else self.let(f"Identity({go})")
            results, item = [more, *self.some(inner, 2)], self.pick(inner[-3:])
            last = {"stack": f"Identity({item})", "list": f"SequenceInsert({c}, {item})"}
            last["growing"] = f"Concat<axis = 0>({c}, {item})"
            return [*results, *([self.let(last[extra])] if extra in last else [])]

        text, results = self.block([*values, a, b], [*counters, i], depth + 1, finish)
        inputs = [limit, start, self.pick(values), self.pick(values)]
        declared = [f"int64 {i}", f"bool {go}", f"{_MATRIX} {a}", f"{_MATRIX} {b}"]
        types = ["bool", _MATRIX, _MATRIX, f"seq({_MATRIX})" if extra == "list" else _MATRIX]
        if extra in ("growing", "list"):
            inputs.append(self.let("SequenceEmpty()") if extra == "list" else self.pick(values))
            declared.append(f"{types[-1]} {c}")
        ends = ", ".join(f"{kind} {name}" for kind, name in zip(types, results, strict=False))
        body = f"body = g ({', '.join(declared)}) => ({ends}) {{ {text} }}"
        a, b, *others = self.let(f"Loop({', '.join(inputs)}) <{body}>", len(results) - 1)
        if extra == "list":
            settings = f"axis = {self.pick([0, 1, -1])}, new_axis = {self.pick([0, 1])}"
            others = [self.let(f"ConcatFromSequence<{settings}>({others[0]})")]
        return [a, self.blend(b, others[0], depth) if others else b]

    def scan(self, values, counters, depth):
        axis = self.pick(["first", "back"])
        parts = [self.let(f"Unsqueeze({self.pick(values)}, {axis})") for _ in range(3)]
        number = 0 if axis == "first" else -1
        scanned = self.let(f"Concat<axis = {number}>({', '.join(parts)})")
        state, item = self.name(), self.name()
        text, (a, b) = self.block(
            [*values, state, item], counters, depth + 1, lambda inner: self.some(inner, 2)
        )
        a, stack = self.let(
            f"""Scan({self.pick(values)}, {scanned}) <num_scan_inputs = 1,
                scan_input_axes = [{number}], scan_output_axes = [{self.pick([0, 1, 2])}],
                scan_input_directions = [{self.pick([0, 1])}],
                scan_output_directions = [{self.pick([0, 1])}],
                body = g (float[n, 4] {state}, float[n, 4] {item})
                    => (float[n, 4] {a}, float[n, 4] {b}) {{ {text} }}>""",
            2,
        )
        return [self.blend(a, stack, depth)]
