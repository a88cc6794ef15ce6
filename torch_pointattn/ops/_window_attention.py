"""Fused attention within windows."""

import torch
from torch import Tensor

from torch_pointattn.ops._attention_rules import Named, fold_scale, register_attention
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._registration import ops
from torch_pointattn.ops._windows import Windows

_attention = ops.window_attention.default


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    windows: Windows,
    *,
    table_q: Tensor | None = None,
    table_k: Tensor | None = None,
    table_v: Tensor | None = None,
    table_bias: Tensor | None = None,
    scale: Tensor | float | None = None,
) -> Tensor:
    """Let each point attend to its whole window, without listing the pairs.

    For the points ``i`` and ``j`` of one window, head by head::

        rel = clamp(coords[i] - coords[j] + (L - 1) // 2, 0, L - 1)
        logit[i, j] = scale * q[i] . (k[j] + Tq) + k[j] . Tk + Tb
        out[i] = the sum over j of softmax(logit[i])[j] * (v[j] + Tv)

    ``T`` is the sum over the axes ``a`` of ``table[a, rel[a]]``. Any of the tables may be given.
    They have the dtype of ``q``, or float32 beside a half type.

    Args:
        q: ``(N, H, D)``, floating point.
        k: ``(N, H, D)``, same dtype and device.
        v: ``(N, H, D)``, same dtype and device.
        windows: a partition of the ``N`` points, with ``coords`` if a table is given.
        table_q: ``(A, L, H, D)``, with 1 to 9 axes.
        table_k: ``(A, L, H, D)``.
        table_v: ``(A, L, H, D)``.
        table_bias: ``(A, L, H)``; -inf hides a pair.
        scale: by default ``D ** -0.5``. A tensor of one element gets its gradient.

    Returns:
        ``(N, H, D)``, in the order of ``q``; differentiable in every floating argument.

    Example:
        >>> q, v = torch.zeros(3, 1, 1), torch.tensor([[[1.0]], [[5.0]], [[3.0]]])
        >>> windows = Windows(torch.tensor([0, 2, 3]), torch.tensor([2, 0, 1]))
        >>> window_attention(q, q, v, windows).tolist()
        [[[2.0]], [[5.0]], [[2.0]]]
    """
    if not isinstance(windows, Windows):
        raise TypeError(
            f"window_attention: windows must be Windows, got {type(windows).__name__}; "
            "see voxel_windows, curve_windows and Windows.grid"
        )
    tables = table_q, table_k, table_v, table_bias
    q, scale = fold_scale("window_attention", q, scale)
    groups = windows.ptr, windows.order, windows.coords
    return _attention(q, k, v, *groups, *tables, scale, False)[0]


def _list_pairs(x: Named) -> Graph:
    graph, coords = Windows(x["ptr"], x["order"]).to_graph(), x["coords"]
    tables = [x[name] for name in x if name.startswith("table_") and x[name] is not None]
    if not tables:
        return graph
    rows, row = tables[0].shape[1], ops.batch_from_ptr(graph.ptr, graph.index.shape[0])
    query, key = coords[row].long(), coords[graph.index].long()
    apart = query - key
    overflowed = (apart < 0) != (query < key)
    apart = torch.where(overflowed, torch.where(query < key, -rows, rows), apart.clamp(-rows, rows))
    return Graph(graph.ptr, graph.index, (apart + (rows - 1) // 2).clamp(0, rows - 1).int())


register_attention(_attention, ops._window_attention_backward.default, _list_pairs)
