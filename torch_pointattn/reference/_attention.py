"""Fused attention."""

import torch
from torch import Tensor

from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._windows import Patches, Windows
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
    """(N, H, D), (M, H_kv, D), (M, H_kv, D_v) -> (N, H, D_v)."""

    def plus(x: Tensor, table: Tensor | None) -> Tensor:
        return x if table is None or graph.rel is None else x + look_up(table, graph.rel)

    row, col = batch_from_ptr(graph.ptr, graph.index.shape[0]), graph.index
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    keys, values = padded(k)[col], padded(v)[col]
    logits = plus(scale * (q[row] * plus(keys, table_q)).sum(-1), table_bias)
    if table_k is not None and graph.rel is not None:
        logits = logits + (keys * look_up(table_k, graph.rel)).sum(-1)
    if bias is not None:
        logits = logits + bias
    weight = edge_softmax(logits.masked_fill(col[:, None] < 0, -torch.inf), graph.ptr)
    return sum_rows(weight[..., None] * plus(values, table_v), row, q.shape[0])


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    windows: Windows,
    *,
    key_windows: Windows | None = None,
    table_q: Tensor | None = None,
    table_k: Tensor | None = None,
    table_v: Tensor | None = None,
    table_bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """(N, H, D), (M, H_kv, D), (M, H_kv, D_v) -> (N, H, D_v)."""
    tables = dict(table_q=table_q, table_k=table_k, table_v=table_v, table_bias=table_bias)
    rows = max((table.shape[1] for table in tables.values() if table is not None), default=0)
    graph = window_pairs(windows, rows, key_windows)
    return neighbor_attention(q, k, v, graph, **tables, scale=scale)


def window_pairs(windows: Windows, table_rows: int, keys: Windows | None = None) -> Graph:
    """All pairs within the windows, with their rows of a table where there are coordinates."""
    keys = keys or windows
    bounds, order = windows.ptr.long(), windows.order.long()
    window = batch_from_ptr(bounds, order.shape[0])[order.argsort()]
    start = (keys.key_start if isinstance(keys, Patches) else keys.ptr[:-1]).long()
    ptr = torch.cat([bounds[:1], (keys.ptr[1:] - start)[window].cumsum(0)])
    row = torch.repeat_interleave(ptr.diff())
    position = start[window[row]] + torch.arange(len(row), device=row.device) - ptr[row]
    col = keys.order.long()[position]
    if windows.coords is None or keys.coords is None:
        return Graph(ptr, col)
    apart = windows.coords[row].long() - keys.coords[col].long()
    return Graph(ptr, col, (apart + (table_rows - 1) // 2).clamp(0, table_rows - 1))
