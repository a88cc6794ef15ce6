"""The operators with legacy names, each as its plain formula. Their tables are (L, H, D, A)."""

import torch
from torch import Tensor

from torch_pointattn.reference._edge import look_up, sum_rows
from torch_pointattn.reference._grid import grid_bias
from torch_pointattn.reference._pool import group
from torch_pointattn.reference._ptr import batch_from_ptr


def dot_prod_with_idx_v3(
    q: Tensor,
    index_q_offsets: Tensor,
    n_max: int,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """(N, H, D), (N + 1,), _, (M, H, D), (E,), table, table, (E, A) -> (E, H)."""
    row = batch_from_ptr(index_q_offsets, index_k.shape[0])
    of_queries = q[row] * look_up(table_q.movedim(3, 0), rel_idx)
    of_keys = k[index_k] * look_up(table_k.movedim(3, 0), rel_idx)
    return (of_queries + of_keys).sum(-1)


def attention_step2_with_rel_pos_value_v2(
    attn: Tensor,
    v: Tensor,
    index0_offsets: Tensor,
    n_max: int,
    index1: Tensor,
    table: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """(E, H), (M, H, D), (N + 1,), _, (E,), table, (E, A) -> (N, H, D)."""
    row = batch_from_ptr(index0_offsets, index1.shape[0])
    values = v[index1] + look_up(table.movedim(3, 0), rel_idx)
    return sum_rows(attn[..., None] * values, row, index0_offsets.shape[0] - 1)


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """(N, H, D), (M, H, D), (D,), (E,), (E,) -> (E, H)."""
    return (query[index_target] * weight * key[index_refer]).sum(-1)


def attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """(E, H), (N, H, D), (E,), (E,) -> (N, H, D)."""
    return sum_rows(weight[..., None] * value[index_refer], index_target, value.shape[0])


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """(N, C), (M, C), (N, K) -> (N, K, C)."""
    return input1[:, None] - group(input2, idx)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """(M, C), (N, K, C), (N, K, W), (N, K) -> (N, C)."""
    channels, period = input.shape[1], weight.shape[2]
    tiled = weight.repeat(1, 1, -(-channels // period))[..., :channels]
    return ((group(input, idx) + position) * tiled).sum(1)


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """(N, C), (E, C), (E,) -> (E, C)."""
    return in1[idx1] * in2


def relative_positioning_2d(
    logits: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    h_q: int,
    w_q: int,
    h_k: int,
    w_k: int,
    mask: Tensor | None = None,
) -> Tensor:
    """(B, Q, K), (B, Q, h_q + h_k - 1), (B, Q, w_q + w_k - 1) -> (B, Q, K)."""
    return grid_bias(logits, [r_h, r_w], [h_q, w_q], [h_k, w_k], mask)


def relative_positioning_3d(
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
    """As in two dimensions, with a leading axis t."""
    return grid_bias(logits, [r_t, r_h, r_w], [t_q, h_q, w_q], [t_k, h_k, w_k], mask)


def fuse_all_2d(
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
    """(B, Q, D), (B, K, D), two of (heads, span, D), three of (heads, D) -> (B, Q, K)."""
    head = torch.arange(q.shape[0], device=q.device) % num_heads
    logits = (q + uk[head, None]) @ k.mT
    rel = [(q + uh[head, None]) @ rh[head].mT, (q + uw[head, None]) @ rw[head].mT]
    return grid_bias(logits, rel, [h_q, w_q], [h_k, w_k], m)
