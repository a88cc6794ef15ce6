"""The part of ``pointops2.pointops`` that has no attention."""

from torch import Tensor

from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat.pointops import (
    Aggregation,
    Interpolation,
    Subtraction,
    aggregation,
    interpolation,
    interpolation2,
    subtraction,
)
from torch_pointattn.compat.pointops2 import _points
from torch_pointattn.compat.pointops2._points import (
    FurthestSampling,
    Grouping,
    KNNQuery,
    furthestsampling,
    grouping,
    knnquery,
)

__all__ = [
    "Aggregation",
    "FurthestSampling",
    "Grouping",
    "Interpolation",
    "KNNQuery",
    "Subtraction",
    "aggregation",
    "furthestsampling",
    "grouping",
    "interpolation",
    "interpolation2",
    "knnquery",
    "queryandgroup",
    "subtraction",
]


@adapter(keep_types=True)
def queryandgroup(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor | None,
    use_xyz: bool = True,
) -> Tensor:
    """Return ``feat[idx]``, led by ``xyz[idx] - new_xyz`` if ``use_xyz``."""
    return _points.queryandgroup(
        nsample, xyz, new_xyz, feat, idx, offset, new_offset, use_xyz, True
    )[0]
