"""What joins a network's stages: gathering, pooling and interpolating features."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._arguments import check_shape, differ, expect
from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._edge import edge_aggregate, edge_dot
from torch_pointattn.ops._errors import call_as
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._kernel_map import KernelMap
from torch_pointattn.ops._registration import ops, register
from torch_pointattn.ops._windows import Windows, window_of_points


def group(x: Tensor, index: Tensor) -> Tensor:
    """Gather neighbours: ``x[index]``, with zeros where ``index`` is -1.

    Args:
        x: ``(M, ...)``, floating point or integer.
        index: of any shape, such as the ``(N, K)`` of ``knn``; int32 or int64.

    Returns:
        The shape of ``index``, then that of a row of ``x``; differentiable in ``x``.

    Examples:
        >>> group(torch.tensor([[1.0], [2.0]]), torch.tensor([[1, -1]])).tolist()
        [[[2.0], [0.0]]]
    """
    return _group(x, index)


def pool(x: Tensor, groups: Graph | Windows | KernelMap | Tensor, reduce: str) -> Tensor:
    """Reduce the keys of each row of a graph, the points of each window, or runs of rows.

    Args:
        x: ``(M, ...)``, floating point or integer. Integers are pooled exactly: a mean rounds down,
            and a sum that leaves their type is an error.
        groups: a graph or windows over the rows of ``x``, or a ``ptr`` that rises from 0 to ``M``.
            With a kernel map, each output pools the rows that its taps read.
            Index -1 is left out, of a mean's count too, and a group without points gives zeros.
        reduce: ``"max"``, ``"min"``, ``"mean"`` or ``"sum"``. The first of equal extremes gets the
            gradient.

    Returns:
        A row like those of ``x`` for each group; differentiable in ``x``.

    Examples:
        >>> graph = Graph.from_neighbors(torch.tensor([[0, 1], [1, -1]]))
        >>> pool(torch.tensor([[1.0], [2.0]]), graph, "mean").tolist()
        [[1.5], [2.0]]
    """
    if isinstance(groups, Tensor):
        rows = torch.arange(x.shape[0] if x.dim() else 0, dtype=torch.int32, device=x.device)
        return call_as("pool", {"ptr": "groups"}, _pool, x, groups, rows, reduce)[0]
    if isinstance(groups, KernelMap):
        _check_rows("pool", x, groups.order.shape[0], "input of the map")
        groups = call_as("pool", {}, groups.to_graph)
    _check_groups("pool", groups, "a Graph, Windows, a KernelMap or a ptr")
    if isinstance(groups, Graph):
        return _pool(x, groups.ptr, groups.index, reduce)[0]
    _check_rows("pool", x, groups.order.numel(), "point")
    # This checks that no point comes twice.
    window = call_as("pool", {}, window_of_points, groups.ptr, groups.order)
    if torch.compiler.is_compiling():  # which would drop a call whose result is not used
        expect(window >= 0, "order must be a permutation", "pool")
    return _pool(x, groups.ptr, groups.order, reduce)[0]


def pool_neighbors(x: Tensor, index: Tensor, reduce: str) -> Tensor:
    """Reduce values over each query's slots, and leave out the slots without a neighbour.

    Args:
        x: ``(N, K, ...)``; a value for each slot, such as a perceptron's result on ``group``.
        index: ``(N, K)``, as ``knn`` gives it.
        reduce: as in ``pool``. A query without neighbours gives zeros.

    Returns:
        ``(N, ...)``; differentiable in ``x``.

    Examples:
        >>> pool_neighbors(torch.tensor([[-3.0, 0.0]]), torch.tensor([[7, -1]]), "max").tolist()
        [-3.0]
    """
    check_shape("index", index, ("N", "K"), x, "pool_neighbors")
    check_shape("x", x, (*index.shape, *x.shape[2:]), x, "pool_neighbors")
    slots = torch.arange(index.numel(), device=x.device).view(index.shape).where(index >= 0, -1)
    return call_as("pool_neighbors", {}, pool, x.flatten(0, 1), Graph.from_neighbors(slots), reduce)


def unpool(x: Tensor, groups: Graph | Windows, num_points: int | None = None) -> Tensor:
    """Hand each group's row back to its points: the transpose of sum pooling.

    A point of several groups gets the sum of their rows, and a point of none gets zeros.

    Args:
        x: a row for each row of the graph, or for each window; floating point.
        groups: a graph or windows.
        num_points: the number of the graph's keys. Windows know theirs.

    Returns:
        ``(num_points, ...)``; differentiable in ``x``.

    Examples:
        >>> windows = Windows(torch.tensor([0, 2, 3]), torch.tensor([2, 0, 1]))
        >>> unpool(torch.tensor([[1.0], [2.0]]), windows).tolist()
        [[1.0], [2.0], [1.0]]
    """
    _check_groups("unpool", groups)
    if isinstance(groups, Graph):
        if num_points is None:
            raise RuntimeError("unpool: num_points must be given with a Graph, got None")
        return _unpool(x, groups.ptr, groups.index, num_points)
    if num_points is not None:
        raise RuntimeError(f"unpool: num_points must be None beside Windows, got {num_points}")
    _check_rows("unpool", x, groups.ptr.numel() - 1, "window")
    return _group(x, window_of_points(groups.ptr, groups.order))


def interpolate(x: Tensor, index: Tensor, distance: Tensor) -> Tensor:
    """Average each query's neighbours, weighted by ``1 / (distance + 1e-8)``.

    Args:
        x: ``(M, ...)``, floating point.
        index: ``(N, K)``, as ``knn`` gives it. A slot of -1 takes no weight, and a query with only
            those gives zeros.
        distance: ``(N, K)``, of any floating type.

    Returns:
        ``(N, ...)``; differentiable in ``x`` and ``distance``.

    Examples:
        >>> index, distance = torch.tensor([[0, 1]]), torch.tensor([[1.0, 3.0]])
        >>> interpolate(torch.tensor([[0.0], [8.0]]), index, distance).tolist()
        [[2.0]]
    """
    return _interpolate(x, index, distance)[0]


def _check_groups(caller: str, groups: Any, kinds: str = "a Graph or Windows") -> None:
    if not isinstance(groups, (Graph, Windows)):
        found = type(groups).__name__
        raise RuntimeError(f"{caller}: groups must be {kinds}, got {found}")


def _check_rows(caller: str, x: Tensor, rows: int, unit: str) -> None:
    if x.dim() == 0:
        return  # The operator refuses it.
    if differ(x.shape[0], rows):
        raise RuntimeError(f"{caller}: x must have {rows} rows, one per {unit}, got {x.shape[0]}")


def _as_one_head(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], 1, math.prod(x.shape[1:]))


def ungroup(grad: Tensor, shape: Sequence[int], index: Tensor) -> Tensor:
    """Return the gradient of ``group`` in an ``x`` of this shape."""
    return _ungroup(grad.reshape(index.numel(), *shape[1:]), index.flatten(), shape[0])


def _pool_backward(
    grads: Sequence[Tensor | None],
    needs: Any,
    trace: Tensor,
    rows: int,
    ptr: Tensor,
    index: Tensor,
    reduce: str,
) -> tuple[Tensor, ...]:
    if (grad := grads[0]) is None:
        return ()
    if reduce in ("max", "min"):  # The trace of an empty group points at a spare row.
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        zeros = wide.new_zeros(()).expand(rows + 1, *grad.shape[1:])
        return (zeros.scatter_add(0, trace.long(), wide)[:-1].to(grad.dtype),)
    if reduce == "mean":
        counts = trace.clamp(min=1).to(torch.promote_types(grad.dtype, torch.float32))
        grad = (grad / counts[(..., *[None] * (grad.dim() - 1))]).to(grad.dtype)
    return (_unpool(grad, ptr, index, rows),)


def _pool_jvp(
    tangents: Sequence[Tensor], trace: Tensor, rows: int, ptr: Tensor, index: Tensor, reduce: str
) -> tuple[Tensor, None]:
    x = tangents[0]
    if reduce in ("max", "min"):
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])]).gather(0, trace.long()), None
    return _pool(x, ptr, index, reduce)[0], None


def _slots(index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the key of each slot of an (N, K) index."""
    rows = torch.arange(index.shape[0], dtype=torch.int32, device=index.device)
    return rows[:, None].expand(index.shape).flatten(), index.flatten()


def _closeness(index: Tensor, distance: Tensor, like: Tensor) -> Tensor:
    return 1 / (distance.to(like.dtype).masked_fill(index < 0, torch.inf) + 1e-8)


def _interpolate_backward(
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    weight: Tensor,
    x: Tensor,
    index: Tensor,
    distance: Tensor,
) -> tuple[Tensor | None, ...]:
    (grad, grad_weight), grad_x, grad_distance = grads, None, None
    if grad is not None:
        (row, col), grad = _slots(index), _as_one_head(grad)
        if needs[0]:
            shares = weight.to(grad.dtype).view(-1, 1)
            grad_x = edge_aggregate(shares, grad, col, row, x.shape[0]).view(x.shape)
        if needs[2]:
            keys = _as_one_head(x).to(weight.dtype)
            dots = edge_dot(grad.to(weight.dtype), keys, row, col).view(index.shape)
            grad_weight = dots if grad_weight is None else grad_weight + dots
    if needs[2] and grad_weight is not None:
        excess = (weight * grad_weight).sum(1, keepdim=True) - grad_weight
        grad_distance = (weight * _closeness(index, distance, weight) * excess).to(distance.dtype)
    return grad_x, None, grad_distance


def _interpolate_jvp(
    tangents: Sequence[Tensor | None], weight: Tensor, x: Tensor, index: Tensor, distance: Tensor
) -> tuple[Tensor, Tensor]:
    of_x, _, of_distance = tangents
    out = _interpolate(torch.zeros_like(x) if of_x is None else of_x, index, distance)[0]
    if of_distance is None:
        return out, torch.zeros_like(weight)
    rate = _closeness(index, distance, weight) * of_distance.to(weight.dtype)
    of_weight = weight * ((weight * rate).sum(1, keepdim=True) - rate)
    shares, keys = of_weight.to(x.dtype).reshape(-1, 1), _as_one_head(x)
    moved = edge_aggregate(shares, keys, *_slots(index), index.shape[0])
    return out + moved.view(out.shape), of_weight


def _fake_pool(x: Tensor, ptr: Tensor, index: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    out = x.new_empty(ptr.shape[0] - 1, *x.shape[1:])
    if not x.is_floating_point():
        return out, out.new_empty(0, dtype=torch.int64)
    if reduce in ("max", "min"):
        return out, out.new_empty(out.shape, dtype=torch.int32)
    return out, out.new_empty(out.shape[0], dtype=torch.int64)


def _fake_interpolate(x: Tensor, index: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    weight = x.new_empty(index.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    return x.new_empty(index.shape[0], *x.shape[1:]), weight


_group: Callable[..., Any] = register(
    ops.group.default,
    fake=lambda x, index: x.new_empty((*index.shape, *x.shape[1:])),
    derivatives=Derivatives(
        lambda grad, needs, shape, index: (ungroup(grad, shape, index),),
        lambda tangents, shape, index: _group(tangents[0], index),
        keep=lambda out, x, index: (x.shape, index),
    ),
    features=["x"],
)
_ungroup: Callable[..., Any] = register(
    ops._group_backward.default,
    fake=lambda grad, index, num_rows: grad.new_empty(num_rows, *grad.shape[1:]),
    derivatives=Derivatives(
        lambda grad, needs, index, _: (_group(grad, index),),
        lambda tangents, *rest: _ungroup(tangents[0], *rest),
        keep=lambda out, grad, *rest: rest,
    ),
)
_pool: Callable[..., Any] = register(
    ops.pool.default,
    fake=_fake_pool,
    derivatives=Derivatives(
        _pool_backward,
        _pool_jvp,
        keep=lambda outputs, x, *rest: (outputs[1], x.shape[0], *rest),
        fill_missing=False,
    ),
    features=["x"],
)
_unpool: Callable[..., Any] = register(
    ops.unpool.default,
    fake=lambda x, ptr, index, num_points: x.new_empty(num_points, *x.shape[1:]),
    derivatives=Derivatives(
        lambda grad, needs, ptr, index, _: (_pool(grad, ptr, index, "sum")[0],),
        lambda tangents, *rest: _unpool(tangents[0], *rest),
        keep=lambda out, x, *rest: rest,
    ),
    features=["x"],
)
_interpolate: Callable[..., Any] = register(
    ops.interpolate.default,
    fake=_fake_interpolate,
    derivatives=Derivatives(
        _interpolate_backward,
        _interpolate_jvp,
        keep=lambda outputs, *args: (outputs[1], *args),
        fill_missing=False,
    ),
    features=["x"],
)
