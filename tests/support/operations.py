"""A use of each tensor operation, and the same use in NumPy, for `a` and `b` of shape (4, 6)."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import octavo as oc
from octavo.tensors.ops.arithmetic import UFUNCS

SHAPE = (4, 6)
INDICES = np.array([[5, 0, -1], [2, 3, 0], [1, 4, 2], [0, 1, 3]])
MASK = np.arange(24).reshape(SHAPE) % 3 == 0


def same(name, *arguments, **options):
    """An operation that NumPy has under the same name."""
    return tuple(
        lambda a, b, module=module: getattr(module, name)(a, *arguments, **options)
        for module in (oc, np)
    )


def images(a):
    return a.reshape(1, 1, 4, 6)


def windows(a):
    return sliding_window_view(images(a), (2, 2), (2, 3))[:, :, ::2, ::2]


def reals(a):
    return a.astype(np.result_type(a.dtype, np.float16))


def means(a):
    """Convert to the type that a mean has."""
    return a if a.dtype.kind == "f" else a.astype(np.float64)


def standardized(a):
    return (a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + 1e-5)


def in_float64(function):
    return lambda a, b: function(a.astype(np.float64)).astype(reals(a).dtype)


def log_softmax(a):
    shifted = a - a.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def scattered(a, b):
    result = a.copy()
    result[np.arange(3)[:, None], INDICES[1:]] = b[:3, :3]
    return result


erf = np.vectorize(math.erf)

CASES = {
    function.__name__: (
        lambda a, b, f=function, n=ufunc.nin: f(*(a, b)[:n]),
        lambda a, b, f=ufunc: f(*(a, b)[: f.nin]),
    )
    for ufunc, function in UFUNCS.items()
}
CASES |= {
    name: same(name, 1)
    for name in (
        *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
        *("count_nonzero", "cumsum", "cumprod", "sort", "expand_dims", "flip", "diagonal"),
        *("roll", "tril", "triu"),
    )
}
CASES |= {
    "round": same("round"),
    "unique": same("unique"),
    "nonzero": same("nonzero"),
    "copy": same("copy"),
    "argsort": same("argsort", 0, stable=True),
    "reshape": same("reshape", (3, -1)),
    "transpose": same("transpose"),
    "swapaxes": same("swapaxes", 0, 1),
    "moveaxis": same("moveaxis", 0, -1),
    "broadcast_to": same("broadcast_to", (2, 4, 6)),
    "tile": same("tile", (2, 1)),
    "repeat": same("repeat", 2, 0),
    "split": same("split", [1, 4], 1),
    "pad": same("pad", ((1, 0), (2, 1)), "reflect"),
    "take": same("take", [3, -1, 0], 1),
    "take_along_axis": same("take_along_axis", INDICES, 1),
    "squeeze": (lambda a, b: oc.squeeze(a[None]), lambda a, b: a),
    "flatten": (lambda a, b: oc.flatten(a), lambda a, b: a.ravel()),
    "contiguous": (lambda a, b: oc.contiguous(a.T), lambda a, b: a.T),
    "concat": (lambda a, b: oc.concat([a, b], 1), lambda a, b: np.concatenate([a, b], 1)),
    "where": (lambda a, b: oc.where(MASK, a, b), lambda a, b: np.where(MASK, a, b)),
    "gather": (lambda a, b: oc.gather(a, 1, INDICES), same("take_along_axis", INDICES, 1)[1]),
    "scatter": (lambda a, b: oc.scatter(a, 1, INDICES[1:], b[:3, :3]), scattered),
    "topk": (lambda a, b: oc.topk(a, 2)[0], lambda a, b: np.sort(a)[:, :-3:-1]),
    "searchsorted": (
        lambda a, b: oc.searchsorted(oc.sort(a[0]), b),
        lambda a, b: np.searchsorted(np.sort(a[0]), b),
    ),
    "bincount": (
        lambda a, b: oc.bincount(
            (a > 0).astype(a.dtype.storage).flatten() if not a.is_quantized else a[0]
        ),
        lambda a, b: np.bincount(
            (a > 0).astype(np.int64 if a.dtype.kind != "f" else float).ravel()
        ),
    ),
    "relu": (lambda a, b: oc.relu(a), lambda a, b: np.maximum(a, a.dtype.type(0))),
    "clamp": (
        lambda a, b: oc.clamp(a, max=b.max().item()),
        lambda a, b: np.minimum(a, b.max()),
    ),
    "matmul": (lambda a, b: oc.matmul(a, b.T), lambda a, b: a @ b.T),
    "linear": (lambda a, b: oc.linear(a, b, b[:, 0]), lambda a, b: a @ b.T + b[:, 0]),
    "conv2d": (
        lambda a, b: oc.conv2d(images(a), images(b)[..., :2, :2], stride=2),
        lambda a, b: windows(a).reshape(1, 1, 2, 3, 4) @ b[:2, :2].ravel(),
    ),
    "max_pool2d": (lambda a, b: oc.max_pool2d(images(a), 2), lambda a, b: windows(a).max((4, 5))),
    "avg_pool2d": (lambda a, b: oc.avg_pool2d(images(a), 2), lambda a, b: windows(a).mean((4, 5))),
    "depth_to_space": (
        lambda a, b: oc.depth_to_space(a.reshape(1, 4, 2, 3), 2),
        lambda a, b: images(a.reshape(2, 2, 2, 3).transpose(2, 0, 3, 1)),
    ),
    "space_to_depth": (
        lambda a, b: oc.space_to_depth(images(a), 2),
        lambda a, b: a.reshape(2, 2, 3, 2).transpose(1, 3, 0, 2).reshape(1, 4, 2, 3),
    ),
    "adaptive_avg_pool2d": (
        lambda a, b: oc.adaptive_avg_pool2d(images(a), (2, 3)),
        lambda a, b: windows(a).mean((4, 5)),
    ),
    "adaptive_max_pool2d": (
        lambda a, b: oc.adaptive_max_pool2d(images(a), (2, 3)),
        lambda a, b: windows(a).max((4, 5)),
    ),
    "interpolate": (
        lambda a, b: oc.interpolate(images(a), (4, 9)),
        lambda a, b: images(a)[..., np.arange(9) * 6 // 9],
    ),
    "channel_shuffle": (
        lambda a, b: oc.channel_shuffle(a[None], 2),
        lambda a, b: a[None, [0, 2, 1, 3]],
    ),
    "conv_transpose2d": (
        lambda a, b: oc.conv_transpose2d(images(a), images(b)[..., :2, :2], stride=2),
        lambda a, b: np.kron(a, b[:2, :2])[None, None],
    ),
    "batch_norm": (
        lambda a, b: oc.batch_norm(a, np.ones(6), np.full(6, 4), eps=0),
        lambda a, b: (means(a) - 1) / 2,
    ),
    "layer_norm": (lambda a, b: oc.layer_norm(a, 6), lambda a, b: standardized(means(a))),
    "embedding_bag": (
        lambda a, b: oc.embedding_bag(INDICES[2:] % 4, a),
        lambda a, b: a[INDICES[2:] % 4].mean(1),
    ),
    "leaky_relu": (lambda a, b: oc.leaky_relu(a, 0.5), in_float64(lambda a: np.maximum(a, a / 2))),
    "hardswish": (lambda a, b: oc.hardswish(a), in_float64(lambda a: a * (a / 6 + 0.5).clip(0, 1))),
    "sigmoid": (lambda a, b: oc.sigmoid(a), in_float64(lambda a: 1 / (1 + np.exp(-a)))),
    "erf": (lambda a, b: oc.erf(a), in_float64(erf)),
    "gelu": (lambda a, b: oc.gelu(a), in_float64(lambda a: a / 2 * (1 + erf(a / 2**0.5)))),
    "softmax": (lambda a, b: oc.softmax(a), in_float64(lambda a: np.exp(log_softmax(a)))),
    "log_softmax": (lambda a, b: oc.log_softmax(a), in_float64(log_softmax)),
}
