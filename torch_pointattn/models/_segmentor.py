"""A backbone with a linear head."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torch_pointattn.nn._planned import Planned


class Segmentor(Planned):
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
        options = {} if voxels is None else {"voxels": voxels}
        return self.seg_head(self.backbone(feat, xyz, ptr, **options))

    def _plan(self, *args: Any, **kwargs: Any) -> Any:
        return self.backbone._plan(*args, **kwargs)

    def _run(self, feat: Tensor, plan: Any) -> Tensor:
        return self.seg_head(self.backbone._run(feat, plan))

    def _sizes(self, plan: Any) -> list[int]:
        return self.backbone._sizes(plan)

    def _pad(self, plan: Any, sizes: Sequence[int]) -> Any:
        return self.backbone._pad(plan, sizes)
