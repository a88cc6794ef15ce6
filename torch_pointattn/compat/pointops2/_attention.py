"""Attention in steps. Tables are (L, H, D, A), offsets have a leading zero, n_max is ignored."""

from typing import Any

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.ops._arguments import check_shape
from torch_pointattn.ops._edge import edge_dot, edge_table_dot, position_logits
from torch_pointattn.ops._legacy import axes_first, rows_of_edges, weighted_values
from torch_pointattn.ops._ptr import read_count, with_row
from torch_pointattn.ops._registration import ops


def _num_rows(index0: Tensor) -> int:
    check_shape("index0", index0, ("E",), index0)
    if torch.compiler.is_compiling() or not index0.numel():
        return read_count(with_row(index0, -1).max().long() + 1)
    return int(index0.max()) + 1  # The GPU idles while the host waits, so each step here counts.


@adapter({"row": "index0", "col": "index1"})
def attention_step1(q: Tensor, k: Tensor, index0: Tensor, index1: Tensor) -> Tensor:
    """Return (E, H): ``q[index0] . k[index1]``."""
    return edge_dot(q, k, index0, index1)


@adapter({"row": "query_of_edge", "col": "index1"})
def attention_step1_v2(
    q: Tensor, k: Tensor, index1: Tensor, index0_offsets: Tensor, n_max: Any
) -> Tensor:
    """Do ``attention_step1`` on edges that are sorted by query."""
    row = rows_of_edges("index0_offsets", index0_offsets, index1.numel(), q)
    return edge_dot(q, k, row, index1)


@adapter()
def attention_step2(attn: Tensor, v: Tensor, index0: Tensor, index1: Tensor) -> Tensor:
    """Return ``index0.max() + 1`` rows: each query's sum of ``attn * v[index1]``."""
    return weighted_values(attn, v, index0, index1, _num_rows(index0))


@adapter()
def attention_step2_v2(attn: Tensor, v: Tensor, index0: Tensor, index1: Tensor) -> Tensor:
    """The same as ``attention_step2``."""
    return attention_step2(attn, v, index0, index1)


@adapter({"x": "q", "rel": "rel_idx"})
def dot_prod_with_idx(q: Tensor, index: Tensor, table: Tensor, rel_idx: Tensor) -> Tensor:
    """Return (E, H): ``q[index] . T``."""
    return edge_table_dot(q, axes_first("table", table, q), index, rel_idx)


@adapter({"rel": "rel_idx"})
def dot_prod_with_idx_v2(
    q: Tensor,
    index_q: Tensor,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """Return (E, H): ``q[index_q] . Tq + k[index_k] . Tk``."""
    check_shape("k", k, ("M", *q.shape[1:]), q)
    tables = axes_first("table_q", table_q, q), axes_first("table_k", table_k, k)
    return position_logits(q, k, *tables, index_q, index_k, rel_idx, False)


@adapter()
def dot_prod_with_idx_v3(
    q: Tensor,
    index_q_offsets: Tensor,
    n_max: Any,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """Do ``dot_prod_with_idx_v2`` on edges that are sorted by query."""
    return ops.dot_prod_with_idx_v3(q, index_q_offsets, 0, k, index_k, table_q, table_k, rel_idx)


@adapter()
def attention_step2_with_rel_pos_value(
    attn: Tensor, v: Tensor, index0: Tensor, index1: Tensor, table: Tensor, rel_idx: Tensor
) -> Tensor:
    """Return ``index0.max() + 1`` rows: each query's sum of ``attn * (v[index1] + T)``."""
    table = axes_first("table", table, v)
    return weighted_values(attn, v, index0, index1, _num_rows(index0), table, rel_idx)


@adapter()
def attention_step2_with_rel_pos_value_v2(
    attn: Tensor,
    v: Tensor,
    index0_offsets: Tensor,
    n_max: Any,
    index1: Tensor,
    table: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """Do the same on edges that are sorted by query, with a row for each query of the offsets."""
    op = ops.attention_step2_with_rel_pos_value_v2
    return op(attn, v, index0_offsets, 0, index1, table, rel_idx)


AttentionStep1 = with_apply("AttentionStep1", attention_step1)
AttentionStep1_v2 = with_apply("AttentionStep1_v2", attention_step1_v2)
AttentionStep2 = with_apply("AttentionStep2", attention_step2)
AttentionStep2_v2 = with_apply("AttentionStep2_v2", attention_step2_v2)
DotProdWithIdx = with_apply("DotProdWithIdx", dot_prod_with_idx)
DotProdWithIdx_v2 = with_apply("DotProdWithIdx_v2", dot_prod_with_idx_v2)
DotProdWithIdx_v3 = with_apply("DotProdWithIdx_v3", dot_prod_with_idx_v3)
AttentionStep2WithRelPosValue = with_apply(
    "AttentionStep2WithRelPosValue", attention_step2_with_rel_pos_value
)
AttentionStep2WithRelPosValue_v2 = with_apply(
    "AttentionStep2WithRelPosValue_v2", attention_step2_with_rel_pos_value_v2
)
