"""Terms on edges that pointops2 and sptr share. Tables come in our layout, (A, L, H, D)."""

from torch import Tensor

from torch_pointattn.ops._arguments import call
from torch_pointattn.ops._edge import edge_aggregate, edge_table_aggregate, edge_table_dot


def position_logits(
    q: Tensor,
    index_q: Tensor,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
) -> Tensor:
    """Return ``q[i] . Tq + k[j] . Tk``."""
    names = {"x": "q", "table": "table_q", "index": "index_q", "rel": "rel_idx"}
    of_queries = call(edge_table_dot, names, q, table_q, index_q, rel_idx)
    names = {"x": "k", "table": "table_k", "index": "index_k", "rel": "rel_idx"}
    return of_queries + call(edge_table_dot, names, k, table_k, index_k, rel_idx)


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
