"""Gathers of neighbours, in which -1 gives zeros."""

from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.compat._clouds import gather
from torch_pointattn.ops._arguments import widened
from torch_pointattn.ops._pool import group


@adapter()
def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """Return ``feat[idx]`` in float32 at least, led by ``xyz[idx] - new_xyz`` if ``with_xyz``."""
    return gather(idx, widened(feat), xyz, new_xyz, with_xyz)


@adapter({"x": "input", "index": "idx"})
def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """Return ``input[idx]``."""
    return group(input, idx)


Grouping = with_apply("Grouping", grouping2)
