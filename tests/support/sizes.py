"""A program of sizes in Python's own integers, as the oracle for the native one."""

import operator

_FUNCTIONS = {"add": operator.add, "mul": operator.mul, "min": min, "max": max}
_FUNCTIONS["floordiv"] = lambda a, b: a // b if b else 0


def evaluate(program, *symbols):
    table = [*symbols, *program.initial[len(symbols) :]]
    for result, name, left, right in program.operations:
        table[result] = _FUNCTIONS[name](table[left], table[right])
    return table
