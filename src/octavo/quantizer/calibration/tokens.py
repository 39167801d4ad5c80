"""Make a language model's whole feeds from token ids alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from octavo.dtypes.elements import element, integer_limits, is_integer
from octavo.errors import InvalidValueError
from octavo.graph.model import Port
from octavo.quantizer.running import Feeds
from octavo.session.synthetic_inputs import invent_feeds

_TOKENS = re.compile(r"(input_|token_)?ids|tokens")
# Inputs that follow from the ids, for a text with no padding and nothing before it.
_DERIVED = re.compile(r"mask|position|token_type|segment|past|cache|seqlens|total_seq")
# A longer text is cut into pieces, since a model's context may be no longer.
_LONGEST_TEXT = 512


def needed_ports(ports: Sequence[Port], given: Collection[str] = ()) -> list[Port]:
    """Return the inputs that a sample must have, and those of the others that are given."""
    if not token_port(ports):
        return list(ports)
    return [port for port in ports if port.name in given or not _is_derived(port)]


def as_batches(feeds: Feeds, ports: Sequence[Port]) -> Iterator[Feeds]:
    """Give bare ids their batch axis and the model's integer type."""
    port = token_port(ports)
    if not port or set(feeds) != {port.name}:
        yield feeds
        return
    try:
        ids = np.asarray(feeds[port.name])
    except ValueError as error:
        raise InvalidValueError("texts of unlike lengths must be samples of their own") from error
    low, high = integer_limits(dtype := element(port.dtype))
    if ids.dtype.kind not in "iu" or not ids.size or ids.min() < low or ids.max() > high:
        yield feeds
    elif ids.ndim == 1:
        for first in range(0, len(ids), _LONGEST_TEXT):
            yield {port.name: ids[None, first : first + _LONGEST_TEXT].astype(dtype)}
    else:
        yield {port.name: ids.astype(dtype)}


def completed(feeds: Feeds, ports: Sequence[Port]) -> Feeds:
    """Add any masks, positions, token types and empty caches that are missing."""
    tokens, missing = token_port(ports), [port for port in ports if port.name not in feeds]
    if not tokens or not missing or tokens.name not in feeds or np.ndim(feeds[tokens.name]) != 2:
        return feeds
    # Masks and positions depend on how long the past is, so with one they must be given.
    if any(np.size(x) for name, x in feeds.items() if "past" in name):
        return feeds
    derived = [tokens, *filter(_is_derived, missing)]
    shape = np.shape(feeds[tokens.name])
    like_ids = {port.name: shape for port in derived if len(port.shape or ()) == 2}
    return {**invent_feeds(derived, like_ids), **feeds}


def token_port(ports: Sequence[Port]) -> Port | None:
    named = (port for port in ports if _TOKENS.fullmatch(port.name.lower()))
    matrices = (port for port in named if port.dtype and len(port.shape or ()) == 2)
    return next((port for port in matrices if is_integer(element(port.dtype))), None)


def _is_derived(port: Port) -> bool:
    return bool(_DERIVED.search(port.name.lower())) and "encoder" not in port.name
