"""A backbone with a linear head."""

from typing import Any

from torch import Tensor, nn

from torch_pointattn.nn._base import Layer


class Segmentor(Layer):
    """Gives each point logits. It loads the state dict of Pointcept's ``DefaultSegmentorV2``.

    Args:
        backbone: a model of this package.
        num_classes: the logits of a point.
    """

    def __init__(self, backbone: Any, num_classes: int) -> None:
        super().__init__()
        self._require_positive(num_classes=num_classes)
        self.backbone, self.seg_head = backbone, nn.Linear(backbone.out_channels, num_classes)

    def forward(
        self, feat: Tensor, xyz: Tensor, ptr: Tensor | None = None, *, voxels: Tensor | None = None
    ) -> Tensor:
        """Return ``(N, num_classes)``; the arguments are the backbone's."""
        return self.seg_head(self.backbone(feat, xyz, ptr, voxels=voxels))
