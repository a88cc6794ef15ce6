"""Edge operators. They are the partial derivatives of two trilinear forms, and so of each other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._autograd import Derivatives, bilinear_jvp
from torch_pointattn.ops._registration import ops, register

# (q, k, table_q, table_k, row, col, rel, content) gives q . Tq + k . Tk, and with content + q . k.
position_logits = ops._position_logits.default

_Grads = tuple[Tensor | None, Tensor | None]


def edge_dot(q: Tensor, k: Tensor, row: Tensor, col: Tensor) -> Tensor:
    """Score each edge: ``out[e, h] = sum_d q[row[e], h, d] * k[col[e], h, d]``.

    Args:
        q: ``(N, H, D)``, floating point.
        k: ``(M, H, D)``, same dtype and device.
        row: ``(E,)``; each edge's query, in any order. -1 here or in ``col`` scores zero.
        col: ``(E,)``; each edge's key.

    Returns:
        ``(E, H)``; differentiable in ``q`` and ``k``.

    Examples:
        >>> x = torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
        >>> edge_dot(x, x, torch.tensor([0, 0, 1]), torch.tensor([0, 1, -1])).tolist()
        [[5.0], [11.0], [0.0]]
    """
    return _dot(q, k, row, col)


def edge_aggregate(weight: Tensor, v: Tensor, row: Tensor, col: Tensor, num_rows: int) -> Tensor:
    """Sum weighted values: ``out[i, h]`` adds ``weight[e, h] * v[col[e], h]`` over row i's edges.

    Args:
        weight: ``(E, H)``, floating point.
        v: ``(M, H, D)``, same dtype and device.
        row: ``(E,)``; each edge's output row. Any order works, and ascending is fastest.
        col: ``(E,)``; each edge's value. An edge with -1 here or in ``row`` is skipped.
        num_rows: the number of output rows; those without edges are zero.

    Returns:
        ``(num_rows, H, D)``; differentiable in ``weight`` and ``v``.

    Examples:
        >>> weight, v = torch.tensor([[0.5], [2.0]]), torch.tensor([[[2.0]], [[3.0]]])
        >>> edge_aggregate(weight, v, torch.tensor([1, 1]), torch.tensor([0, 1]), 2).tolist()
        [[[0.0]], [[7.0]]]
    """
    return _aggregate(weight, v, row, col, num_rows)


def edge_table_dot(x: Tensor, table: Tensor, index: Tensor, rel: Tensor) -> Tensor:
    """Score each edge's position: ``out[e, h] = sum_d x[index[e], h, d] * T(e)[h, d]``.

    ``T(e)`` is the sum over the axes ``a`` of ``table[a, rel[e, a]]``.

    Args:
        x: ``(N, H, D)``, floating point.
        table: ``(A, L, H, D)``, in the dtype of ``x``, or float32 beside a half type.
        index: ``(E,)``; each edge's point, in any order. -1 scores zero.
        rel: ``(E, A)`` in ``[0, L)``; uint8, int32 or int64.

    Returns:
        ``(E, H)`` in the dtype of ``x``; differentiable in ``x`` and ``table``.

    Examples:
        >>> x, table = torch.tensor([[[2.0]]]), torch.arange(6.0).view(2, 3, 1, 1)
        >>> edge_table_dot(x, table, torch.tensor([0]), torch.tensor([[1, 2]])).tolist()
        [[12.0]]
    """
    return _table_dot(x, table, index, rel)


def edge_table_aggregate(
    weight: Tensor, table: Tensor, index: Tensor, rel: Tensor, num_rows: int
) -> Tensor:
    """Sum weighted table rows: ``out[i, h]`` adds ``weight[e, h] * T(e)[h]`` over i's edges.

    ``T(e)`` is the sum over the axes ``a`` of ``table[a, rel[e, a]]``.

    Args:
        weight: ``(E, H)``, floating point.
        table: ``(A, L, H, D)``, in the dtype of ``weight``, or float32 beside a half type.
        index: ``(E,)``; each edge's output row, or -1 to skip it. Ascending is fastest.
        rel: ``(E, A)`` in ``[0, L)``; uint8, int32 or int64.
        num_rows: the number of output rows; those without edges are zero.

    Returns:
        ``(num_rows, H, D)`` in the dtype of ``weight``; differentiable in ``weight`` and ``table``.

    Examples:
        >>> weight, table = torch.tensor([[0.5]]), torch.arange(6.0).view(2, 3, 1, 1)
        >>> index, rel = torch.tensor([0]), torch.tensor([[1, 2]])
        >>> edge_table_aggregate(weight, table, index, rel, 1).tolist()
        [[[3.0]]]
    """
    return _table_aggregate(weight, table, index, rel, num_rows)


def _dot_backward(
    grad: Tensor, needs: Sequence[bool], q: Tensor, k: Tensor, row: Tensor, col: Tensor
) -> _Grads:
    return (
        _aggregate(grad, k, row, col, q.shape[0]) if needs[0] else None,
        _aggregate(grad, q, col, row, k.shape[0]) if needs[1] else None,
    )


def _aggregate_backward(
    grad: Tensor, needs: Sequence[bool], weight: Tensor, v: Tensor, row: Tensor, col: Tensor, _: int
) -> _Grads:
    return (
        _dot(grad, v, row, col) if needs[0] else None,
        _aggregate(weight, grad, col, row, v.shape[0]) if needs[1] else None,
    )


def _grad_of_table(table: Tensor, weight: Tensor, x: Tensor, index: Tensor, rel: Tensor) -> Tensor:
    return _table_grad(weight, x, index, rel, table.shape[1]).to(table.dtype)


def _table_dot_backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, table: Tensor, index: Tensor, rel: Tensor
) -> _Grads:
    return (
        _table_aggregate(grad, table, index, rel, x.shape[0]) if needs[0] else None,
        _grad_of_table(table, grad, x, index, rel) if needs[1] else None,
    )


def _table_aggregate_backward(
    grad: Tensor,
    needs: Sequence[bool],
    weight: Tensor,
    table: Tensor,
    index: Tensor,
    rel: Tensor,
    _: int,
) -> _Grads:
    return (
        _table_dot(grad, table, index, rel) if needs[0] else None,
        _grad_of_table(table, weight, grad, index, rel) if needs[1] else None,
    )


def _table_grad_backward(
    grad: Tensor,
    needs: Sequence[bool],
    weight: Tensor,
    x: Tensor,
    index: Tensor,
    rel: Tensor,
    _: int,
) -> _Grads:
    return (
        _table_dot(x, grad, index, rel) if needs[0] else None,
        _table_aggregate(weight, grad, index, rel, x.shape[0]) if needs[1] else None,
    )


def _position_backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> tuple[Any, ...]:
    q, k, table_q, table_k, row, col, rel, content = args
    grad_q, grad_table_q = _table_dot_backward(grad, needs[0::2], q, table_q, row, rel)
    grad_k, grad_table_k = _table_dot_backward(grad, needs[1::2], k, table_k, col, rel)
    if content:
        pairs = zip((grad_q, grad_k), _dot_backward(grad, needs, q, k, row, col), strict=True)
        grad_q, grad_k = (None if a is None or b is None else a + b for a, b in pairs)
    return grad_q, grad_k, grad_table_q, grad_table_k


def _position_jvp(tangents: Sequence[Tensor], *args: Any) -> Tensor:
    q, k, _, _, row, col, _, content = args
    out = bilinear_jvp(position_logits, [0, 1], [2, 3])(tangents, *args[:-1], False)
    if content:
        out = out + bilinear_jvp(_dot, [0], [1])(tangents, q, k, row, col)
    return out


def _fake_dot(x: Tensor, source: Tensor, index: Tensor, ids: Tensor) -> Tensor:
    return x.new_empty(index.shape[0], x.shape[1])


def _fake_aggregate(
    weight: Tensor, source: Tensor, index: Tensor, ids: Tensor, num_rows: int
) -> Tensor:
    return weight.new_empty(num_rows, *source.shape[-2:])


def _fake_table_grad(weight: Tensor, x: Tensor, index: Tensor, rel: Tensor, rows: int) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(rel.shape[1], rows, *x.shape[1:], dtype=dtype)


def _register(op: Any, fake: Any, backward: Any, *features: str) -> Any:
    derivatives = Derivatives(backward, bilinear_jvp(op, [0], [1]))
    return register(op, fake=fake, derivatives=derivatives, features=features)


_dot = _register(ops.edge_dot.default, _fake_dot, _dot_backward, "q", "k")
_aggregate = _register(
    ops.edge_aggregate.default, _fake_aggregate, _aggregate_backward, "weight", "v"
)
_table_dot = _register(ops.edge_table_dot.default, _fake_dot, _table_dot_backward, "x")
_table_aggregate = _register(
    ops.edge_table_aggregate.default, _fake_aggregate, _table_aggregate_backward, "weight"
)
_table_grad = _register(ops._edge_table_grad.default, _fake_table_grad, _table_grad_backward)
register(
    position_logits,
    fake=lambda q, k, table_q, table_k, row, col, *_: _fake_dot(q, k, col, row),
    derivatives=Derivatives(_position_backward, _position_jvp),
    features=["q", "k"],
)
