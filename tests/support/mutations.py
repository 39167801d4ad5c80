"""Random damage to ONNX models, to feeds and to `.octavo` files."""

import copy
import hashlib
import json

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from octavo.formats.container import read_container
from octavo.ops.core.table import operators

SMALL = [-3, -2, -1, 0, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64]
LARGE = [255, 4097, 70_000, 2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-45, 1e9, 3e38, np.inf, -np.inf, np.nan]
TEXTS = ["", "x", "SAME_UPPER", "linear", "[red]\x1b[2J", '"); call void @abort()', "%s{0}\n\0"]


def number(rng):
    return rng.choice(SMALL) if rng.random() < 0.6 else rng.choice(LARGE) * rng.choice([1, 1, -1])


def changed_array(rng, array):
    """Return the array with another element, length, rank or dtype."""
    array, way = np.array(array), rng.randrange(8)
    if way < 4 and array.size and array.dtype.kind in "iuf":
        chosen = rng.choice(FLOATS) if array.dtype.kind == "f" else number(rng)
        place = slice(None) if way == 0 else rng.randrange(array.size)
        array.flat[place] = np.array(chosen).astype(array.dtype)
        return array
    if way == 4 and not array.dtype.hasobject:
        return array.astype(rng.choice(["i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "?"]))
    shape = list(array.shape)
    if way == 5 or not shape:
        shape = rng.choice([shape[1:], shape[:-1], [1, *shape], [*shape, 1], [], [array.size]])
    else:
        axis = rng.randrange(len(shape))
        shape[axis] = max(0, rng.choice([0, 1, shape[axis] - 1, shape[axis] + 1, 2 * shape[axis]]))
    return np.resize(array, shape) if array.size else array


def mutate_feeds(rng, feeds):
    if names := [name for name, data in feeds.items() if isinstance(data, np.ndarray)]:
        name = rng.choice(names)
        feeds[name] = changed_array(rng, feeds[name])


def mutate_onnx(rng, model, feeds):
    """Make one change, which the feeds may share."""
    graph = model.graph
    bodies = [a.g for n in graph.node for a in n.attribute if a.g.node]
    node = rng.choice(rng.choice([graph, graph, *bodies]).node)
    names = ["", *feeds, *(t.name for t in graph.initializer)]
    names += [name for other in graph.node for name in other.output]
    match rng.randrange(16):
        case 0 | 1 | 2 | 3 if node.attribute:
            _change_attribute(rng, rng.choice(node.attribute))
        case 0 | 1 | 4:
            _add_attribute(rng, node)
        case 5 | 6 | 7 if graph.initializer:
            tensor = rng.choice(graph.initializer)
            array = changed_array(rng, numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        case 8 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 9:
            side = rng.choice([node.input, node.output])
            side.pop() if side and rng.random() < 0.5 else side.append(rng.choice([*names, "new"]))
        case 10:
            node.domain, _, node.op_type = rng.choice(sorted(operators())).rpartition(".")
        case 11:
            rng.choice(model.opset_import).version = rng.randrange(1, 30)
        case 12 if dims := [d for info in graph.input for d in info.type.tensor_type.shape.dim]:
            rng.choice(dims).dim_value = number(rng)
        case 13 if graph.initializer:
            tensor = rng.choice(graph.initializer)
            tensor.dims.append(number(rng))
            tensor.data_type = rng.choice([tensor.data_type, rng.randrange(32)])
        case 14:
            node.name = rng.choice(TEXTS)
            graph.output.add(name=rng.choice(names))
        case _:
            mutate_feeds(rng, feeds)
            for info in graph.input:
                if isinstance(data := feeds.get(info.name), np.ndarray):
                    code = helper.np_dtype_to_tensor_dtype(data.dtype)
                    shape = [rng.choice([size, None]) for size in data.shape]
                    info.CopyFrom(helper.make_tensor_value_info(info.name, code, shape))


def freeze_inputs(rng, model, feeds):
    """Turn some inputs into constants, as they are in real models."""
    for info in list(model.graph.input)[1:]:
        if isinstance(feeds.get(info.name), np.ndarray) and rng.random() < 0.7:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
            model.graph.input.remove(info)


def mutate_bytes(rng, contents):
    data, at = bytearray(contents), rng.randrange(len(contents))
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randrange(1, 9)]
        case 2:
            data[at:at] = rng.randbytes(rng.randrange(1, 9))
        case _:
            data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), 0, 255, ord("9")])
    return bytes(data)


def mutate_octavo(rng, contents):
    """Change the header, the graph or the data. The checksum is made to match, as an attacker's
    would be."""
    length = int.from_bytes(contents[:8], "little")
    header, data = json.loads(contents[8 : 8 + length]), bytearray(contents[8 + length :])
    metadata = header["__metadata__"]
    model = json.loads(metadata["octavo.model"])
    for _ in range(rng.choice([1, 1, 2, 3])):
        match rng.randrange(10):
            case 0:
                _change_json(rng, header)
            case 1 | 2 if data:
                at = rng.choice([rng.randrange(len(data)), rng.randrange(len(data)) // 64 * 64])
                new = np.int64(number(rng)).tobytes()[: len(data) - at]
                data[at : at + len(new)] = new
            case _:
                part = rng.choice([*model, "nodes", "nodes", "nodes", "packed", "packed"])
                inner = model.get(part)
                _change_json(rng, inner if inner and isinstance(inner, list | dict) else model)
    metadata["octavo.model"] = json.dumps(model)

    def assembled():
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % rng.choice([64, 64, 64, 1]))
        return len(text).to_bytes(8, "little") + text + bytes(data)

    stored = b"".join(entry.data for entry in read_container(assembled()).entries.values())
    metadata["octavo.sha256"] = hashlib.sha256(stored).hexdigest()
    return assembled()


def _change_json(rng, root):
    places, waiting = [], [root]
    while waiting:
        if isinstance(item := waiting.pop(), list | dict):
            for key in range(len(item)) if isinstance(item, list) else item:
                places.append((item, key))
                waiting.append(item[key])
    if not places:
        return
    parent, key = rng.choice(places)
    old, way = parent[key], rng.randrange(10)
    alike = [item[at] for item, at in places if type(item[at]) is type(old)]
    if way < 4 and type(old) is int:
        parent[key] = rng.choice([number(rng), old + 1, old - 1, 2**64])
    elif way < 4 and type(old) is str:
        parent[key] = rng.choice([rng.choice(sorted(operators())), rng.choice(TEXTS), "\ud800"])
    elif way < 7:
        parent[key] = copy.deepcopy(rng.choice(alike))
    elif way == 7:
        del parent[key]
    elif way == 8 and isinstance(parent, list):
        parent.insert(key, copy.deepcopy(old))
    else:
        others = [None, True, 1.5, -1, "t0", [], {}, [old], {"tensor": "t0"}, {"float": "nan"}]
        parent[key] = rng.choice([*others, {"graph": {"inputs": [], "outputs": [0]}}])


def _change_attribute(rng, attribute):
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = number(rng)
        case AttributeProto.FLOAT:
            attribute.f = rng.choice(FLOATS)
        case AttributeProto.STRING:
            attribute.s = rng.choice(TEXTS).encode()
        case AttributeProto.INTS if attribute.ints and rng.random() < 0.8:
            chosen = number(rng)
            for position in rng.choice([[0], [-1], range(len(attribute.ints))]):
                attribute.ints[position] = chosen
        case AttributeProto.INTS:
            attribute.ints[:] = [number(rng) for _ in range(rng.randrange(5))]
        case _:
            attribute.type = rng.randrange(1, 15)


def _add_attribute(rng, node):
    """Give the node an attribute that its operator has, or one that nothing has."""
    declared = operators().get(f"{node.domain}.{node.op_type}".lstrip("."))
    parameters = declared.parameters.values() if declared else ()
    known = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    name, kind = (p.name, str(p.annotation)) if (p := known and rng.choice(known)) else ("x", "")
    if all(attribute.name != name for attribute in node.attribute):
        value = rng.choice(FLOATS) if "float" in kind else number(rng)
        value = rng.choice(TEXTS) if "str" in kind else value
        listed = "Sequence" in kind or rng.random() < 0.05
        node.attribute.append(
            helper.make_attribute(name, [value] * rng.choice([1, 2, 2, 4]) if listed else value)
        )
