"""Means of the ``k`` nearest features, weighted by ``1 / (dist + 1e-8)``."""

from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.compat._clouds import nearest
from torch_pointattn.ops._arguments import check, widened
from torch_pointattn.ops._pool import interpolate


@adapter()
def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Carry ``feat`` from ``xyz`` to ``new_xyz``, in float32 at least."""
    check("feat", feat, (xyz.shape[0], "C"), xyz)
    return interpolate(widened(feat), *nearest(k, xyz, offset, new_xyz, new_offset, "k"))


@adapter()
def interpolation2(
    xyz: Tensor, new_xyz: Tensor, input: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Carry ``input`` from ``xyz`` to ``new_xyz``."""
    check("input", input, (xyz.shape[0], "C"), xyz)
    return interpolate(input, *nearest(k, xyz, offset, new_xyz, new_offset, "k"))


Interpolation = with_apply("Interpolation", interpolation2)
