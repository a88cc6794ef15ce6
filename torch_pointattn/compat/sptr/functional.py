"""Attention in steps. Tables are (L, A, H, D); ``n_max`` and the keys' offsets are ignored."""

from typing import Any

from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.compat.sptr._layout import our_table, window_pairs
from torch_pointattn.ops._arguments import check_shape
from torch_pointattn.ops._edge import edge_dot, position_logits
from torch_pointattn.ops._legacy import weighted_values


@adapter()
def precompute_all(
    N: int, n: int, n_max: Any, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """List all pairs within windows of ``counts`` consecutive points, ``N`` in all.

    Returns:
        ``index_0_offsets`` as int64; ``index_1_offsets``, ``index_0`` and ``index_1`` as int32.
    """
    check_shape("counts", counts, ("n",), counts)
    offsets, key_offsets, index_0, index_1 = window_pairs(counts, N)
    return offsets, key_offsets, index_0.int(), index_1.int()


@adapter({"row": "index0", "col": "index1"})
def attention_step1(
    q: Tensor,
    k: Tensor,
    index0: Tensor,
    index0_offsets: Tensor,
    index1: Tensor,
    index1_offsets: Tensor,
    n_max: Any,
) -> Tensor:
    """Return (E, H): ``q[index0] . k[index1]``."""
    return edge_dot(q, k, index0, index1)


@adapter()
def attention_step2(
    attn: Tensor,
    v: Tensor,
    index0: Tensor,
    index0_offsets: Tensor,
    index1: Tensor,
    index1_offsets: Tensor,
    n_max: Any,
) -> Tensor:
    """Return each query's sum of ``attn * v[index1]``."""
    return weighted_values(attn, v, index0, index1, index0_offsets.numel() - 1)


@adapter({"rel": "rel_idx"})
def dot_prod_with_idx(
    q: Tensor,
    index_q: Tensor,
    index_q_offsets: Tensor,
    n_max: Any,
    k: Tensor,
    index_k_offsets: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """Return (E, H): ``q[index_q] . Tq + k[index_k] . Tk``."""
    tables = our_table("table_q", table_q, q), our_table("table_k", table_k, q)
    return position_logits(q, k, *tables, index_q, index_k, rel_idx, False)


@adapter({"rel": "rel_idx"})
def dot_prod_with_idx_all(
    q: Tensor,
    index_q: Tensor,
    index_q_offsets: Tensor,
    k: Tensor,
    index_k: Tensor,
    index_k_offsets: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
    n_max: Any,
) -> Tensor:
    """Return ``dot_prod_with_idx`` plus ``q[index_q] . k[index_k]``."""
    tables = our_table("table_q", table_q, q), our_table("table_k", table_k, q)
    return position_logits(q, k, *tables, index_q, index_k, rel_idx, True)


@adapter()
def attention_step2_with_rel_pos_value(
    attn: Tensor,
    v: Tensor,
    index0: Tensor,
    index0_offsets: Tensor,
    n_max: Any,
    index1: Tensor,
    index1_offsets: Tensor,
    table: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """Return each query's sum of ``attn * (v[index1] + T)``."""
    num_rows, table = index0_offsets.numel() - 1, our_table("table", table, v)
    return weighted_values(attn, v, index0, index1, num_rows, table, rel_idx)


PrecomputeAll = with_apply("PrecomputeAll", precompute_all)
AttentionStep1 = with_apply("AttentionStep1", attention_step1)
AttentionStep2 = with_apply("AttentionStep2", attention_step2)
DotProdWithIdx = with_apply("DotProdWithIdx", dot_prod_with_idx)
DotProdWithIdxAll = with_apply("DotProdWithIdxAll", dot_prod_with_idx_all)
AttentionStep2WithRelPosValue = with_apply(
    "AttentionStep2WithRelPosValue", attention_step2_with_rel_pos_value
)
