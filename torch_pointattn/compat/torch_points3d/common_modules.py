"""Stands in for ``torch_points3d.core.common_modules``."""

from typing import Any

from torch import Tensor, nn

from torch_pointattn.compat._aliases import unserved

__getattr__ = unserved(__name__)


class FastBatchNorm1d(nn.Module):
    """``BatchNorm1d`` for (N, C) or (B, N, C)."""

    def __init__(self, num_features: int, momentum: float = 0.1, **kwargs: Any) -> None:
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(num_features, momentum=momentum, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return self.batch_norm(x.flatten(0, -2)).view(x.shape)
