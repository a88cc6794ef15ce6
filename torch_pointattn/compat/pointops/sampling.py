"""Farthest point sampling."""

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.compat._clouds import boundaries, first_rows
from torch_pointattn.ops._ptr import batch_from_ptr, read_count
from torch_pointattn.ops._search import farthest_point_sample


@adapter({"ptr": "[0, *offset]", "count": "new_offset"})
def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Return ``new_offset[-1]`` int32 rows in the order of picking, from each cloud's first point.

    A cloud that has run out repeats its first point, and an empty one gives -1.
    """
    ptr, new_ptr = boundaries("offset", offset, xyz), boundaries("new_offset", new_offset, xyz)
    total = read_count(new_ptr[-1])
    picks, pick_ptr = farthest_point_sample(xyz, ptr, count=new_ptr.diff())
    if not torch.compiler.is_compiling() and len(picks) == total:
        return picks
    cloud = batch_from_ptr(new_ptr, total)
    place = torch.arange(total, device=xyz.device) + (pick_ptr - new_ptr)[cloud]
    place = torch.where(place < pick_ptr[cloud + 1], place + offset.shape[0], cloud)
    return torch.cat([first_rows(ptr), picks])[place]


FarthestPointSampling = with_apply("FarthestPointSampling", farthest_point_sampling)
