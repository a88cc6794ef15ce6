"""The operators that keep the names, arguments and layouts of older extensions.

Each is a composite of ours, so its derivatives, fake and autocast rule follow from theirs.
``docs/operators.md`` gives the formulas.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from torch_pointattn.ops._arguments import check, check_shape
from torch_pointattn.ops._edge import (
    edge_aggregate,
    edge_dot,
    edge_table_aggregate,
    position_logits,
)
from torch_pointattn.ops._errors import bad_argument, call, call_as
from torch_pointattn.ops._grid import grid_bias
from torch_pointattn.ops._index_mul import index_mul
from torch_pointattn.ops._ptr import batch_from_ptr
from torch_pointattn.ops._registration import library, ops

_Composite = TypeVar("_Composite", bound=Callable[..., Tensor])


def axes_first(name: str, table: Tensor, features: Tensor) -> Tensor:
    """Turn a table of pointops2, (L, H, D, A), into one of ours."""
    check(name, table, ("L", *features.shape[1:], "A"), features)
    return table.permute(3, 0, 1, 2)


def rows_of_edges(name: str, offsets: Tensor, num_edges: int, features: Tensor) -> Tensor:
    """Give each edge its query, from boundaries with a leading zero."""
    if offsets.device != features.device:
        raise bad_argument(f"{name} must be on {features.device}, got {offsets.device}")
    return call(batch_from_ptr, {"ptr": name}, offsets, num_edges)


def _composite(function: _Composite) -> _Composite:
    name = function.__name__.removeprefix("_")
    library.impl(name, partial(call_as, name, {}, function), "CompositeImplicitAutograd")
    return function


def weighted_values(
    attn: Tensor,
    v: Tensor,
    index0: Tensor,
    index1: Tensor,
    num_rows: int,
    table: Tensor | None = None,
    rel_idx: Tensor | None = None,
) -> Tensor:
    """Return each query's sum of ``attn * (v[j] + T)``."""
    names = {"weight": "attn", "row": "index0", "col": "index1"}
    values = call(edge_aggregate, names, attn, v, index0, index1, num_rows)
    if table is None:
        return values
    names = {"weight": "attn", "index": "index0", "rel": "rel_idx"}
    return values + call(edge_table_aggregate, names, attn, table, index0, rel_idx, num_rows)


@_composite
def _dot_prod_with_idx_v3(
    q: Tensor,
    index_q_offsets: Tensor,
    n_max: int,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    check("q", q, ("N", "H", "D"), q)
    check("k", k, ("M", *q.shape[1:]), q)
    table_q, table_k = axes_first("table_q", table_q, q), axes_first("table_k", table_k, k)
    check_shape("index_k", index_k, ("E",), q)
    row = rows_of_edges("index_q_offsets", index_q_offsets, index_k.shape[0], q)
    names = {"index_q": "query_of_edge", "rel": "rel_idx"}
    return call(position_logits, names, q, k, table_q, table_k, row, index_k, rel_idx, False)


@_composite
def _attention_step2_with_rel_pos_value_v2(
    attn: Tensor,
    v: Tensor,
    index0_offsets: Tensor,
    n_max: int,
    index1: Tensor,
    table: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    check("attn", attn, ("E", "H"), attn)
    check("v", v, ("M", attn.shape[1], "D"), attn)
    table = axes_first("table", table, v)
    row = rows_of_edges("index0_offsets", index0_offsets, attn.shape[0], attn)
    return weighted_values(attn, v, row, index1, index0_offsets.shape[0] - 1, table, rel_idx)


@_composite
def _attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    check("query", query, ("N", "H", "D"), query)
    check("weight", weight, (query.shape[2],), query)
    names = {"q": "query", "k": "key", "row": "index_target", "col": "index_refer"}
    return call(edge_dot, names, (query * weight).to(query.dtype), key, index_target, index_refer)


@_composite
def _attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    check("value", value, ("N", "H", "D"), weight)
    names = {"v": "value", "row": "index_target", "col": "index_refer"}
    return call(edge_aggregate, names, weight, value, index_target, index_refer, value.shape[0])


@_composite
def _index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    check("in1", in1, ("N", "C"), in1)
    return call(index_mul, {"x": "in1", "y": "in2", "index": "idx1"}, in1, in2, idx1)


_GRIDS_2D = {"q_shape": "(h_q, w_q)", "k_shape": "(h_k, w_k)"}
_GRIDS_3D = {"q_shape": "(t_q, h_q, w_q)", "k_shape": "(t_k, h_k, w_k)"}


@_composite
def _relative_positioning_2d(
    logits: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    h_q: int,
    w_q: int,
    h_k: int,
    w_k: int,
    mask: Tensor | None = None,
) -> Tensor:
    names = {"rel[0]": "r_h", "rel[1]": "r_w", **_GRIDS_2D}
    return call(grid_bias, names, logits, [r_h, r_w], [h_q, w_q], [h_k, w_k], mask)


@_composite
def _relative_positioning_3d(
    logits: Tensor,
    r_t: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    t_q: int,
    h_q: int,
    w_q: int,
    t_k: int,
    h_k: int,
    w_k: int,
    mask: Tensor | None = None,
) -> Tensor:
    names = {"rel[0]": "r_t", "rel[1]": "r_h", "rel[2]": "r_w", **_GRIDS_3D}
    return call(grid_bias, names, logits, [r_t, r_h, r_w], [t_q, h_q, w_q], [t_k, h_k, w_k], mask)


@_composite
def _fuse_all_2d(
    q: Tensor,
    k: Tensor,
    rh: Tensor,
    rw: Tensor,
    uk: Tensor,
    uh: Tensor,
    uw: Tensor,
    m: Tensor | None,
    h_q: int,
    w_q: int,
    h_k: int,
    w_k: int,
    num_heads: int,
) -> Tensor:
    if num_heads < 1:
        raise bad_argument(f"num_heads must be at least 1, got {num_heads}")
    check("q", q, ("B", h_q * w_q, "D"), q)
    spans, channels = [h_q + h_k - 1, w_q + w_k - 1], q.shape[2]
    check("rh", rh, (num_heads, spans[0], channels), q)
    check("rw", rw, (num_heads, spans[1], channels), q)
    for name, vector in (("uk", uk), ("uh", uh), ("uw", uw)):
        check(name, vector, (num_heads, channels), q)

    # One gather gives each batch entry its head's parameters, and sums their gradients in float32.
    parameters = torch.cat([rh, rw, torch.stack([uk, uh, uw], 1)], 1)
    wide = parameters.to(torch.promote_types(parameters.dtype, torch.float32))
    head = torch.arange(q.shape[0], device=q.device) % num_heads
    of_entries = wide.index_select(0, head).to(q.dtype)
    rh, rw, uk, uh, uw = of_entries.split_with_sizes([*spans, 1, 1, 1], 1)
    rel = [(q + uh) @ rh.mT, (q + uw) @ rw.mT]
    names = {"mask": "m", **_GRIDS_2D}
    return call(ops._grid_logits, names, q + uk, k, rel, [h_q, w_q], [h_k, w_k], m)
