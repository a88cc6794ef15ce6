"""Fused attention within windows."""

import torch
from torch import Tensor

from torch_pointattn.ops._attention_rules import Named, fold_scale, register_attention
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._registration import ops
from torch_pointattn.ops._windows import Patches, Windows, list_pairs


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
    scale: Tensor | float | None = None,
) -> Tensor:
    """Let each point attend to its whole window, without listing the pairs.

    For the query ``i`` and the key ``j`` of one window, head by head::

        rel = clamp(coords[i] - coords[j] + (L - 1) // 2, 0, L - 1)
        logit[i, j] = scale * q[i] . (k[j] + Tq) + k[j] . Tk + Tb
        out[i] = the sum over j of softmax(logit[i])[j] * (v[j] + Tv)

    ``T`` is the sum over the axes ``a`` of ``table[a, rel[a]]``. Any of the tables may be given.
    They have the dtype of ``q``, or float32 beside a half type.

    Args:
        q: ``(N, H, D)``, floating point.
        k: ``(M, H_kv, D)``, same dtype and device. ``H_kv`` divides ``H``, and the query head
            ``h`` reads the head ``h // (H // H_kv)``.
        v: ``(M, H_kv, D_v)``, same dtype and device.
        windows: a partition of the ``N`` queries, with ``coords`` if a table is given.
        key_windows: a partition of the ``M`` keys into as many windows. By default the keys are the
            same points as the queries.
        table_q: ``(A, L, H, D)``, with 1 to 9 axes.
        table_k: ``(A, L, H, D)``.
        table_v: ``(A, L, H, D_v)``.
        table_bias: ``(A, L, H)``; -inf hides a pair.
        scale: by default ``D ** -0.5``. A tensor of one element gets its gradient.

    Returns:
        ``(N, H, D_v)``, in the order of ``q``; zeros for a query with no key. Differentiable in
        every floating argument.

    Examples:
        >>> q, v = torch.zeros(3, 1, 1), torch.tensor([[[1.0]], [[5.0]], [[3.0]]])
        >>> windows = Windows(torch.tensor([0, 2, 3]), torch.tensor([2, 0, 1]))
        >>> window_attention(q, q, v, windows).tolist()
        [[[2.0]], [[5.0]], [[2.0]]]
    """
    keys = windows if key_windows is None else key_windows
    for name, given in (("windows", windows), ("key_windows", keys)):
        if not isinstance(given, Windows):
            raise TypeError(
                f"window_attention: {name} must be Windows, got {type(given).__name__}; "
                "see voxel_windows, curve_windows and Windows.grid"
            )
    if isinstance(windows, Patches) and not isinstance(keys, Patches):
        raise RuntimeError(
            "window_attention: key_windows must borrow if windows does, since it is keys that are "
            "borrowed; pass borrow=True for the keys"
        )
    tables = table_q, table_k, table_v, table_bias
    q, scale = fold_scale("window_attention", q, scale)
    groups = windows.ptr, windows.order, windows.coords
    key_groups = (None,) * 3 if key_windows is None else (keys.ptr, keys.order, keys.coords)
    start = keys.key_start if isinstance(keys, Patches) else None
    return _attention(q, k, v, *groups, *tables, scale, False, *key_groups, start)[0]


def _list_pairs(x: Named) -> Graph:
    prefix = "" if x["key_ptr"] is None else "key_"
    bounds, order, coords = (x[prefix + name] for name in ("ptr", "order", "coords"))
    window = Windows(x["ptr"], x["order"]).cluster()
    ptr, row, position = list_pairs(bounds, window, x["key_start"])
    graph = Graph(ptr, order[position].int())
    tables = [x[name] for name in x if name.startswith("table_") and x[name] is not None]
    if not tables:
        return graph
    rows = tables[0].shape[1]
    query, key = x["coords"][row].long(), coords[graph.index].long()
    apart = query - key
    overflowed = (apart < 0) != (query < key)
    apart = torch.where(overflowed, torch.where(query < key, -rows, rows), apart.clamp(-rows, rows))
    return Graph(graph.ptr, graph.index, (apart + (rows - 1) // 2).clamp(0, rows - 1).int())


_attention = register_attention(
    ops.window_attention.default, ops._window_attention_backward.default, _list_pairs
)
