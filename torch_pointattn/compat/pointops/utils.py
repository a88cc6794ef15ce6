"""A search and a gather in one call, and the conversions of ``offset``."""

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat._clouds import boundaries, gather, nearest, per_query
from torch_pointattn.compat.pointops.grouping import grouping
from torch_pointattn.compat.pointops.query import ball_query
from torch_pointattn.ops._arguments import check_shape, expect
from torch_pointattn.ops._errors import bad_argument
from torch_pointattn.ops._ptr import batch_from_ptr, read_count, with_row


@adapter()
def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return ``grouping`` and its ``idx``, which ``knn_query`` finds unless it is given."""
    if idx is None:
        if nsample is None or offset is None:
            raise bad_argument("nsample and offset must be given without idx, got None")
        idx = nearest(nsample, xyz, offset, new_xyz, new_offset)[0]
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


@adapter()
def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return ``grouping`` and its ``idx``, which ``ball_query`` finds unless it is given."""
    if idx is None:
        if nsample is None or offset is None or max_radio is None:
            raise bad_argument("nsample, offset and max_radio must be given without idx, got None")
        idx = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)[0]
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


@adapter(keep_types=True)
def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor | None,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> tuple[Tensor, Tensor] | Tensor:
    """Return ``(grouped, idx)``, or without ``with_feat`` only ``idx``.

    Unless ``idx`` is given, ``dilation`` neighbours are skipped after each that is kept. In a cloud
    too small for that, the slots are spread evenly over its points.
    """
    if idx is None:
        if dilation < 0:
            raise bad_argument(f"dilation must be at least 0, got {dilation}")
        reach = max(1 + (nsample - 1) * (dilation + 1), min(nsample, 0))
        near = nearest(reach, xyz, offset, new_xyz, new_offset)[0]
        sizes = boundaries("offset", offset, xyz).diff()[:, None].double()
        skipped = torch.where(sizes < reach, (sizes - 1) / max(nsample - 1, 1) - 1, dilation)
        ranks = ((skipped + 1) * torch.arange(nsample, device=xyz.device)).long().clamp(min=0)
        query_offset = offset if new_xyz is None or new_offset is None else new_offset
        idx = near.gather(1, per_query(ranks, near, query_offset))
    return (gather(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


@adapter()
def offset2batch(offset: Tensor) -> Tensor:
    """Return each point's cloud, as int64."""
    ptr = boundaries("offset", offset, offset).long()
    return batch_from_ptr(ptr, read_count(ptr[-1]))


@adapter()
def batch2offset(batch: Tensor) -> Tensor:
    """Return the running total of the points in each cloud, as int32."""
    check_shape("batch", batch, ("N",), batch)
    if batch.is_floating_point():
        raise bad_argument(f"batch must hold integers, got {batch.dtype}")
    expect(batch >= 0, "batch must not be negative")
    clouds = read_count(with_row(batch.long(), -1).max() + 1)
    ends = torch.arange(clouds, device=batch.device)
    return torch.searchsorted(batch.sort().values, ends, right=True, out_int32=True)
