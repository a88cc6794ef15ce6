"""Attention in windows, as a loop over tiles of queries. A tile lies within one window."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_pointattn.onnx._arrays import Array, arange, array, full, loop, node, where
from torch_pointattn.onnx._segments import boundaries, checked, inverse, lengths, owners, spread

TILE = 512  # queries times heads

_Optional = Array | None


def _by_tiles(
    attend: Callable[[Array, Array], Array],
    heads: Array,
    channels: Array,
    windows: tuple[Array, Array],
    key_windows: tuple[Array, Array],
    key_start: _Optional,
) -> Array:
    """``attend`` maps the rows of some queries, and those of their keys, to (queries, H, D)."""
    (ptr, order), (key_ptr, key_order) = (
        (checked(bounds, rows.size()), rows.long()) for bounds, rows in (windows, key_windows)
    )
    key_start = key_ptr[:-1] if key_start is None else key_start.long()
    # Each result is padded to a whole tile, so a tile is no longer than the average window.
    count, sizes = order.size(), lengths(ptr)
    occupied = boundaries(sizes > 0)[-1].maximum(1)
    tile = (array(TILE) // heads).maximum(32).minimum(count // occupied).maximum(1)
    # Windows without keys get no tiles, since empty products crash ONNX Runtime 1.30.
    has_keys = key_ptr[1:] > key_start
    tiles = where(has_keys, (sizes + tile - 1) // tile, 0)
    window, place = spread(tiles)
    first = ptr.pick(window) + place * tile
    last = (first + tile).minimum(ptr.pick(window + 1))
    key_begin, key_end = key_start.pick(window), key_ptr.pick(window + 1)

    def one_tile(i: Array) -> Sequence[Array]:
        out = attend(order[first[i] : last[i]], key_order[key_begin[i] : key_end[i]])
        return [out.padded(after=tile - out.size())]

    (stack,) = loop(window.size(), one_tile)
    own = owners(ptr)
    rows = boundaries(tiles).pick(own) * tile + arange(count) - ptr.pick(own)
    results = stack.reshape(window.size() * tile, heads, channels)
    if key_windows[0] is not windows[0]:  # Only then can a query lack keys.
        results, rows = results.padded(after=1), where(has_keys.pick(own), rows, -1)
    return results[rows.pick(inverse(order))]


def _scale(scale: float | None, channels: Array, like: Array) -> Any:
    return array(1, like.dtype) / node("Sqrt", channels.to(like.dtype)) if scale is None else scale


def qkv_attention(
    qkv: Array,
    heads: int,
    ptr: Array,
    order: Array,
    key_start: _Optional,
    scale: float | None,
    with_rest: bool,
) -> Sequence[Array]:
    count, channels = qkv.size(), qkv.size(1) // (3 * heads)
    parts, factor = qkv.reshape(count * 3, heads, channels), _scale(scale, channels, qkv)

    def attend(queries: Array, keys: Array) -> Array:
        q, k, v = parts[queries * 3] * factor, parts[keys * 3 + 1], parts[keys * 3 + 2]
        weights = node("Softmax", q.permute(1, 0, 2) @ k.permute(1, 2, 0))
        return (weights @ v.permute(1, 0, 2)).permute(1, 0, 2)

    out = _by_tiles(attend, array(heads), channels, (ptr, order), (ptr, order), key_start)
    return [out.reshape(count, channels * heads)]


def window_attention(
    q: Array,
    k: Array,
    v: Array,
    ptr: Array,
    order: Array,
    coords: Any,
    table_q: _Optional,
    table_k: _Optional,
    table_v: _Optional,
    table_bias: _Optional,
    scale: float | None,
    with_rest: bool,
    key_ptr: Any,
    key_order: Any,
    key_coords: Any,
    key_start: _Optional,
) -> Sequence[Array]:
    if key_ptr is None:
        key_ptr, key_order, key_coords = ptr, order, coords
    heads, factor = q.size(1), _scale(scale, q.size(2), q)
    shared = arange(heads) // (heads // k.size(1))
    tables = [x for x in (table_q, table_k, table_v, table_bias) if x is not None]

    def attend(queries: Array, keys: Array) -> Array:
        qs = (q[queries] * factor).permute(1, 0, 2)
        ks, vs = (x[keys].take(shared, 1).permute(1, 0, 2) for x in (k, v))
        logits = qs @ ks.permute(0, 2, 1)  # (H, queries, keys)
        if not tables:
            return (node("Softmax", logits) @ vs).permute(1, 0, 2)

        # Each axis has its rows of a table, and is one more leading axis of every term.
        axes, length = tables[0].size(0), tables[0].size(1)
        own, other = coords[queries].long().permute(1, 0), key_coords[keys].long().permute(1, 0)
        rel = own.unsqueeze(2) - other.unsqueeze(1) + (length - 1) // 2
        rel = rel.maximum(0).minimum(length - 1).unsqueeze(1).expand(axes, logits.shape)
        terms = []
        if table_q is not None:
            terms.append((qs @ table_q.permute(0, 2, 3, 1)).pick(rel, 3))
        if table_k is not None:
            terms.append((table_k.permute(0, 2, 1, 3) @ ks.permute(0, 2, 1)).pick(rel, 2))
        if table_bias is not None:
            rows = table_bias.permute(0, 2, 1).unsqueeze(2).expand(rel.shape[:3], length)
            terms.append(rows.pick(rel, 3))
        for term in terms:
            logits = logits + term.reduce("Sum", 0)
        weights = where(logits.equals(-np.inf), array(0, q.dtype), node("Softmax", logits))
        out = weights @ vs
        if table_v is not None:
            sums, each = full(0, q.dtype, rel.shape[:3], length), weights.expand(rel.shape)
            sums = node("ScatterElements", sums, rel, each, axis=3, reduction="add")
            out = out + (sums @ table_v.permute(0, 2, 1, 3)).reduce("Sum", 0)
        return out.permute(1, 0, 2)

    return [_by_tiles(attend, heads, v.size(2), (ptr, order), (key_ptr, key_order), key_start)]
