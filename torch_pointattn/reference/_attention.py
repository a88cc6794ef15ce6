"""Fused attention."""

import torch
from torch import Tensor

from torch_pointattn.ops._graph import Graph
from torch_pointattn.reference._edge import edge_softmax, look_up, padded, sum_rows
from torch_pointattn.reference._ptr import batch_from_ptr


def neighbor_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph,
    *,
    table_q: Tensor | None = None,
    table_k: Tensor | None = None,
    table_v: Tensor | None = None,
    table_bias: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """(N, H, D), (M, H, D), (M, H, D) -> (N, H, D)."""

    def plus(x: Tensor, table: Tensor | None) -> Tensor:
        return x if table is None or graph.rel is None else x + look_up(table, graph.rel)

    row, col = batch_from_ptr(graph.ptr, graph.index.shape[0]), graph.index
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    keys, values = padded(k)[col], padded(v)[col]
    logits = plus(scale * (q[row] * plus(keys, table_q)).sum(-1), table_bias)
    if table_k is not None and graph.rel is not None:
        logits = logits + (keys * look_up(table_k, graph.rel)).sum(-1)
    if bias is not None:
        logits = logits + bias
    weight = edge_softmax(logits.masked_fill(col[:, None] < 0, -torch.inf), graph.ptr)
    return sum_rows(weight[..., None] * plus(values, table_v), row, q.shape[0])
