"""Fused attention over a neighbour graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._attention_tangents import Linearisation, Operands, add
from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._registration import ops, register

_attention = ops.neighbor_attention.default
# Takes the gradient, the three outputs, `wanted` positions in Operands, and the same arguments.
# The outputs follow from those arguments, so the rules count them as constants.
_backward = ops._neighbor_attention_backward.default
_NUM_ARGUMENTS = 12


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
    """Let each query attend to its neighbours, storing nothing per edge.

    For the edge ``e`` from query ``i`` to key ``j``, head by head::

        logit[e] = scale * q[i] . (k[j] + Tq(e)) + k[j] . Tk(e) + Tb(e) + bias[e]
        out[i] = the sum over i's edges of softmax(logit)[e] * (v[j] + Tv(e))

    ``T(e)`` is the sum over the axes ``a`` of ``table[a, graph.rel[e, a]]``. Any of the tables and
    ``bias`` may be given. They have the dtype of ``q``, or float32 beside a half type.

    Args:
        q: ``(N, H, D)``, floating point.
        k: ``(M, H, D)``, same dtype and device.
        v: ``(M, H, D)``, same dtype and device.
        graph: ``N`` rows of keys in ``[0, M)``; an edge to -1 takes no weight.
        table_q: ``(A, L, H, D)``, with 1 to 9 axes.
        table_k: ``(A, L, H, D)``.
        table_v: ``(A, L, H, D)``.
        table_bias: ``(A, L, H)``.
        bias: ``(E, H)``, in the order of ``graph.index``; -inf hides an edge.
        scale: by default ``D ** -0.5``.

    Returns:
        ``(N, H, D)``; zeros for a query with no key, or only logits of -inf. Differentiable in
        every floating argument.

    Example:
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
    return _attention(q, k, v, graph.ptr, graph.index, graph.rel, *tables, bias, scale)[0]


def _complete(args: Sequence[Any]) -> list[Any]:
    """Restore the trailing defaults, which the dispatcher drops."""
    return [*args, *[None] * (_NUM_ARGUMENTS - len(args))]


def _operands(args: Sequence[Any]) -> Operands:
    """Pick the floating arguments, or what stands in their places."""
    return Operands(*args[:3], *_complete(args)[6:11])


def _as_arguments(x: Operands) -> tuple[Tensor | None, ...]:
    return *x[:3], None, None, None, *x[3:], None


def _spread(wanted: Sequence[int], values: Sequence[Tensor | None]) -> Operands:
    return Operands(*map(dict(zip(wanted, values, strict=True)).get, range(len(Operands._fields))))


def _linearise(args: Sequence[Any], tangents: Operands) -> Linearisation:
    return Linearisation(_operands(args), tangents, Graph(*args[3:6]), args[-1])


def _like(values: Operands, args: Sequence[Any]) -> Operands:
    """Give each value the dtype of its argument, and drop those that have none."""
    pairs = zip(values, _operands(args), strict=True)
    return Operands(*(None if a is None or b is None else a.to(b.dtype) for a, b in pairs))


def _gradients(
    grads: Sequence[Tensor | None], needs: Sequence[bool], out: Tensor, *kept: Any
) -> tuple[Tensor | None, ...]:
    if grads[0] is None:
        return ()
    stats, rest, *args = kept
    wanted = [position for position, needed in enumerate(_operands(needs)) if needed]
    results = _backward(grads[0], out.detach(), stats, rest, wanted, *args)
    return _as_arguments(_spread(wanted, results))[: len(needs)]


def _jvp(tangents: Sequence[Any], out: Tensor, *kept: Any) -> tuple[Tensor, None, None]:
    along = _linearise(kept[-_NUM_ARGUMENTS:], _operands(tangents))
    return along.out_tangent().to(out.dtype), None, None


def _double_backward(
    cotangents: Sequence[Tensor | None], needs: Sequence[Any], grad: Tensor, *kept: Any
) -> tuple[Any, ...]:
    _, _, _, wanted, *args = kept
    # A Hessian is symmetric, so the cotangents of the gradients serve as a direction.
    along = _linearise(args, _spread(wanted, cotangents))
    grad_grad = along.out_tangent().to(grad.dtype) if needs[0] else None
    grads: tuple[Tensor | None, ...] = ()
    if any(needs[-_NUM_ARGUMENTS:]):
        grads = _as_arguments(_like(along.gradient_tangents(grad), args))
    return grad_grad, None, None, None, [None] * len(wanted), *grads


def _backward_jvp(tangents: Sequence[Any], grad: Tensor, *kept: Any) -> list[Tensor | None]:
    _, _, _, wanted, *args = kept
    of_grad = _backward(torch.zeros_like(grad) if tangents[0] is None else tangents[0], *kept)
    along = _linearise(args, _operands(tangents[-_NUM_ARGUMENTS:]))
    of_operands = _like(along.gradient_tangents(grad), args)
    return [add(term, of_operands[i]) for i, term in zip(wanted, of_grad, strict=True)]


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    rest = q.new_empty(*q.shape[:2], 0) if q.dtype == wide else q.new_empty(q.shape)
    return q.new_empty(q.shape), q.new_empty(*q.shape[:2], 2, dtype=wide), rest


def _fake_backward(
    grad: Tensor, out: Tensor, stats: Tensor, rest: Tensor, wanted: list[int], *args: Any
) -> list[Tensor]:
    operands: Sequence[Any] = _operands(args)
    return [operands[i].new_empty(operands[i].shape) for i in wanted]


register(
    _attention,
    fake=_fake,
    derivatives=Derivatives(
        _gradients,
        _jvp,
        keep=lambda outputs, *args: (*outputs, *_complete(args)),
        fill_missing=False,
        constant_outputs=[1, 2],
    ),
    features=["q", "k", "v"],
)
register(
    _backward,
    fake=_fake_backward,
    derivatives=Derivatives(_double_backward, _backward_jvp, fill_missing=False),
)
