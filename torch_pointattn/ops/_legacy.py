"""The operators that keep the names, arguments and layouts of older extensions.

Each is a composite of ours, so its derivatives, fake and autocast rule follow from theirs.
``docs/operators.md`` gives the formulas.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_pointattn.ops._edge import edge_aggregate, edge_dot, edge_table_aggregate, edge_table_dot
from torch_pointattn.ops._grid import grid_bias
from torch_pointattn.ops._index_mul import index_mul
from torch_pointattn.ops._ptr import batch_from_ptr
from torch_pointattn.ops._registration import library, ops

_Composite = TypeVar("_Composite", bound=Callable[..., Tensor])


class _BadArgumentError(RuntimeError):
    """Its message lacks the operator's name, which ``_composite`` adds."""


def _composite(function: _Composite) -> _Composite:
    name = function.__name__.removeprefix("_")

    def kernel(*args: Any) -> Tensor:
        try:
            return function(*args)
        except _BadArgumentError as error:
            raise RuntimeError(f"{name}: {error}") from None

    library.impl(name, kernel, "CompositeImplicitAutograd")
    return function


def _call(op: Callable[..., Tensor], names: dict[str, str], *args: Any) -> Tensor:
    """Call one of our operators, and word its complaints with the caller's argument ``names``."""
    try:
        return op(*args)
    except RuntimeError as error:
        source, _, complaint = str(error).partition(": ")
        if source != op.__name__:
            raise
        words = "|".join(map(re.escape, names))
        renamed = re.sub(rf"\b({words})(?!\w)", lambda word: names[word[0]], complaint)
        raise _BadArgumentError(renamed) from None


def _fits(sizes: torch.Size, shape: tuple[int | str, ...]) -> bool:
    for size, wanted in zip(sizes, shape, strict=False):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return len(sizes) == len(shape)


def _check(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor) -> None:
    """Check an argument that stock operators meet first. A string in ``shape`` is any size."""
    if not _fits(tensor.shape, shape):
        expected = str(shape).replace("'", "")
        raise _BadArgumentError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")
    if tensor.device != like.device:
        raise _BadArgumentError(f"{name} must be on {like.device}, got {tensor.device}")
    if not tensor.is_floating_point():
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise _BadArgumentError(f"{name} must be floating point, got {dtype}")


def _axes_first(name: str, table: Tensor, features: Tensor) -> Tensor:
    _check(name, table, ("L", *features.shape[1:], "A"), features)
    return table.permute(3, 0, 1, 2).contiguous()


def _rows_of_edges(name: str, offsets: Tensor, num_edges: int, features: Tensor) -> Tensor:
    if offsets.device != features.device:
        raise _BadArgumentError(f"{name} must be on {features.device}, got {offsets.device}")
    return _call(batch_from_ptr, {"ptr": name}, offsets, num_edges)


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
    _check("q", q, ("N", "H", "D"), q)
    _check("k", k, ("M", *q.shape[1:]), q)
    table_q, table_k = _axes_first("table_q", table_q, q), _axes_first("table_k", table_k, k)
    names = {"x": "k", "table": "table_k", "index": "index_k", "rel": "rel_idx"}
    of_keys = _call(edge_table_dot, names, k, table_k, index_k, rel_idx)
    row = _rows_of_edges("index_q_offsets", index_q_offsets, index_k.shape[0], q)
    names = {"x": "q", "table": "table_q", "index": "query_of_edge", "rel": "rel_idx"}
    return of_keys + _call(edge_table_dot, names, q, table_q, row, rel_idx)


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
    _check("attn", attn, ("E", "H"), attn)
    _check("v", v, ("M", attn.shape[1], "D"), attn)
    table = _axes_first("table", table, v)
    row = _rows_of_edges("index0_offsets", index0_offsets, attn.shape[0], attn)
    num_rows = index0_offsets.shape[0] - 1
    names = {"weight": "attn", "col": "index1", "index": "index1", "rel": "rel_idx"}
    values = _call(edge_aggregate, names, attn, v, row, index1, num_rows)
    return values + _call(edge_table_aggregate, names, attn, table, row, rel_idx, num_rows)


@_composite
def _attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    _check("query", query, ("N", "H", "D"), query)
    _check("weight", weight, (query.shape[2],), query)
    names = {"q": "query", "k": "key", "row": "index_target", "col": "index_refer"}
    return _call(edge_dot, names, (query * weight).to(query.dtype), key, index_target, index_refer)


@_composite
def _attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    _check("value", value, ("N", "H", "D"), weight)
    names = {"v": "value", "row": "index_target", "col": "index_refer"}
    return _call(edge_aggregate, names, weight, value, index_target, index_refer, value.shape[0])


@_composite
def _index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    _check("in1", in1, ("N", "C"), in1)
    return _call(index_mul, {"x": "in1", "y": "in2", "index": "idx1"}, in1, in2, idx1)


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
    return _call(grid_bias, names, logits, [r_h, r_w], [h_q, w_q], [h_k, w_k], mask)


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
    return _call(grid_bias, names, logits, [r_t, r_h, r_w], [t_q, h_q, w_q], [t_k, h_k, w_k], mask)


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
        raise _BadArgumentError(f"num_heads must be at least 1, got {num_heads}")
    _check("q", q, ("B", h_q * w_q, "D"), q)
    spans, channels = [h_q + h_k - 1, w_q + w_k - 1], q.shape[2]
    _check("rh", rh, (num_heads, spans[0], channels), q)
    _check("rw", rw, (num_heads, spans[1], channels), q)
    for name, vector in (("uk", uk), ("uh", uh), ("uw", uw)):
        _check(name, vector, (num_heads, channels), q)

    # One gather gives each batch entry its head's parameters, and sums their gradients in float32.
    parameters = torch.cat([rh, rw, torch.stack([uk, uh, uw], 1)], 1)
    wide = parameters.to(torch.promote_types(parameters.dtype, torch.float32))
    head = torch.arange(q.shape[0], device=q.device) % num_heads
    rh, rw, uk, uh, uw = wide.index_select(0, head).to(q.dtype).split([*spans, 1, 1, 1], 1)
    rel = [(q + uh) @ rh.mT, (q + uw) @ rw.mT]
    names = {"mask": "m", **_GRIDS_2D}
    return _call(ops._grid_logits, names, q + uk, k, rel, [h_q, w_q], [h_k, w_k], m)
