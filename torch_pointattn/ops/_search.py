"""Nearest neighbours and farthest samples, found exactly through a spatial index."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._arguments import constant
from torch_pointattn.ops._registration import ops, register

_knn = ops.knn.default
ball_query = ops._ball_query.default  # for compat.pointops, which documents it
_sample = ops.farthest_point_sample.default


def knn(
    xyz: Tensor,
    k: int,
    ptr: Tensor | None = None,
    *,
    queries: Tensor | None = None,
    query_ptr: Tensor | None = None,
    radius: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Find each query's ``k`` nearest points in its cloud, without waiting for the device.

    Args:
        xyz: ``(M, 3)``, floating point and finite.
        k: slots per query.
        ptr: ``(B + 1,)``; the boundaries of the clouds. By default there is one cloud.
        queries: ``(N, 3)`` like ``xyz``. By default the points query themselves, self included.
        query_ptr: ``(B + 1,)``; the clouds of ``queries``. Give both pointers or neither.
        radius: the greatest distance of a neighbour, inclusive.

    Returns:
        ``index`` and ``distance``, each ``(N, k)``: nearest first, ties to the lowest index.
        ``index`` is int32 and counts over the whole batch. ``distance`` is Euclidean, in float32 or
        float64, and has no gradient. Slots without a neighbour hold -1 and inf.

    Example:
        >>> xyz = torch.tensor([[0.0, 0, 0], [3, 0, 0], [1, 0, 0]])
        >>> index, distance = knn(xyz, 2, radius=1.5)
        >>> index.tolist(), distance.tolist()
        ([[0, 2], [1, -1], [2, 0]], [[0.0, 1.0], [0.0, inf], [0.0, 1.0]])
    """
    return _knn(xyz, k, ptr, queries, query_ptr, constant("knn", "radius", radius))


def farthest_point_sample(
    xyz: Tensor,
    ptr: Tensor | None = None,
    *,
    ratio: float | None = None,
    count: int | Sequence[int] | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Pick each cloud's first point, and then again and again the one farthest from those picked.

    Ties go to the lowest index, and no index comes twice.

    Args:
        xyz: ``(N, 3)``, floating point and finite.
        ptr: ``(B + 1,)``; the boundaries of the clouds. By default there is one cloud.
        ratio: in ``[0, 1]``; a cloud of n points gives ``ceil(n * ratio - 1e-9)`` samples.
        count: instead of ``ratio``, one number or one per cloud; capped at the cloud's size.

    Returns:
        The samples in the order of picking, as int32 that count over the whole batch, and their
        int64 boundaries, ``(B + 1,)``.

    Example:
        >>> xyz = torch.tensor([[0.0, 0, 0], [1, 0, 0], [4, 0, 0], [2, 0, 0]])
        >>> [part.tolist() for part in farthest_point_sample(xyz, ratio=0.75)]
        [[0, 2, 3], [0, 3]]
    """
    ratio = constant("farthest_point_sample", "ratio", ratio)
    if is_sequence(count) and not isinstance(count, Tensor):
        count = on_device(count, xyz, None)
        count = count if count.numel() else count.long()  # An empty list comes as floats.
    if isinstance(count, Tensor):
        clouds = 1 if ptr is None else ptr.numel() - 1
        return _sample(xyz, ptr, ratio, None, count if count.dim() else count.expand(clouds))
    return _sample(xyz, ptr, ratio, count)


def is_sequence(value: Any) -> bool:
    """Tell a list, tuple, array or tensor of numbers from a single one."""
    if isinstance(value, (int, float)):  # A traced number cannot be asked for attributes.
        return False
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def on_device(values: Any, like: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Bring numbers from the host to the device of ``like``, without waiting for it."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(like.device, non_blocking=True)


def _fake_knn(
    xyz: Tensor, k: int, ptr: Tensor | None = None, queries: Tensor | None = None, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = (xyz if queries is None else queries).shape[0], k
    dtype = torch.promote_types(xyz.dtype, torch.float32)
    return xyz.new_empty(shape, dtype=torch.int32), xyz.new_empty(shape, dtype=dtype)


def _fake_sample(xyz: Tensor, ptr: Tensor | None = None, *_: Any) -> tuple[Tensor, Tensor]:
    index = xyz.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int32)
    return index, xyz.new_empty(2 if ptr is None else ptr.shape[0], dtype=torch.int64)


register(_knn, fake=_fake_knn)
register(ball_query, fake=_fake_knn)
register(_sample, fake=_fake_sample, needs_host=True)
