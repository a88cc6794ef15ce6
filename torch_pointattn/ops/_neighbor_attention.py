"""Fused attention over a neighbour graph."""

from torch import Tensor

from torch_pointattn.ops._attention_rules import fold_scale, register_attention
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._registration import ops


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
    scale: Tensor | float | None = None,
) -> Tensor:
    """Let each query attend to its neighbours, storing nothing per edge.

    For the edge ``e`` from query ``i`` to key ``j``, head by head::

        logit[e] = scale * q[i] . (k[j] + Tq(e)) + k[j] . Tk(e) + Tb(e) + bias[e]
        out[i] = the sum over i's edges of softmax(logit)[e] * (v[j] + Tv(e))

    ``T(e)`` is the sum over the axes ``a`` of ``table[a, graph.rel[e, a]]``. Any of the tables and
    ``bias`` may be given. They have the dtype of ``q``, or float32 beside a half type.

    Args:
        q: ``(N, H, D)``, floating point.
        k: ``(M, H_kv, D)``, same dtype and device. ``H_kv`` divides ``H``, and the query head
            ``h`` reads the head ``h // (H // H_kv)``.
        v: ``(M, H_kv, D_v)``, same dtype and device.
        graph: ``N`` rows of keys in ``[0, M)``; an edge to -1 takes no weight.
        table_q: ``(A, L, H, D)``, with 1 to 9 axes.
        table_k: ``(A, L, H, D)``.
        table_v: ``(A, L, H, D_v)``.
        table_bias: ``(A, L, H)``.
        bias: ``(E, H)``, in the order of ``graph.index``; -inf hides an edge.
        scale: by default ``D ** -0.5``. A tensor of one element gets its gradient.

    Returns:
        ``(N, H, D_v)``; zeros for a query with no key, or only logits of -inf. Differentiable
        in every floating argument.

    Examples:
        >>> q, v = torch.zeros(2, 1, 1), torch.tensor([[[1.0]], [[3.0]]])
        >>> graph = Graph.from_neighbors(torch.tensor([[0, 1], [1, -1]]))
        >>> neighbor_attention(q, q, v, graph).tolist()
        [[[2.0]], [[3.0]]]
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"neighbor_attention: graph must be a Graph, got {type(graph).__name__}; "
            "see Graph.from_neighbors and Graph.from_edges"
        )
    tables = table_q, table_k, table_v, table_bias
    q, scale = fold_scale("neighbor_attention", q, scale)
    edges = graph.ptr, graph.index, graph.rel
    return _attention(q, k, v, *edges, *tables, bias, scale, False)[0]


_attention = register_attention(
    ops.neighbor_attention.default,
    ops._neighbor_attention_backward.default,
    lambda x: Graph(x["ptr"], x["index"], x["rel"]),
)
