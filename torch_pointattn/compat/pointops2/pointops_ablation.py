"""``pointops2.pointops2``, with a ``queryandgroup`` that can keep absolute coordinates."""

from torch import Tensor

from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat._clouds import gather
from torch_pointattn.compat.pointops2.pointops2 import *  # noqa: F403
from torch_pointattn.compat.pointops2.pointops2 import __all__ as __all__
from torch_pointattn.compat.pointops2.pointops2 import knnquery


@adapter(keep_types=True)  # type: ignore[no-redef]
def queryandgroup(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor | None,
    use_xyz: bool = True,
    relative: bool = True,
) -> Tensor:
    """Return ``feat[idx]``, perhaps led by ``xyz[idx]``, less ``new_xyz`` if ``relative``."""
    if idx is None:
        idx = knnquery(nsample, xyz, new_xyz, offset, new_offset)[0]
    centres = new_xyz if relative else xyz.new_zeros(idx.shape[0], 3)
    return gather(idx, feat, xyz, centres, use_xyz)
