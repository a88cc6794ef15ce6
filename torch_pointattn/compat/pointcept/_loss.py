"""Pointcept's Lovász loss without its waits, and its cross-entropy on the whole GPU."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_pointattn as pa
from torch_pointattn.compat.pointcept import _report
from torch_pointattn.compat.pointcept._takeover import Takeover


class LovaszLoss(Takeover):
    def obstacle(self: Any) -> str | None:
        """Return the setting that ``lovasz_softmax`` has no match for."""
        if self.mode != "multiclass" or self.per_image or self.class_seen is not None:
            return "we serve only mode='multiclass', without per_image and class_seen"
        return "it has no ignore_index" if self.ignore_index is None else None

    def forward(self: Any, y_pred: Tensor, y_true: Tensor) -> Tensor:
        _report.show()
        is_usual = y_pred.dim() == 2 and y_pred.shape[1] > 1 and not y_true.is_floating_point()
        if self.obstacle() or not is_usual:
            return super().forward(y_pred, y_true)  # type: ignore[misc]
        loss = pa.lovasz_softmax(y_pred, y_true.flatten(), ignore_index=self.ignore_index)
        return loss * self.loss_weight


class CrossEntropyLoss(Takeover):
    """PyTorch takes the mean, and goes back through it, with a single block of threads."""

    def obstacle(self: Any) -> str | None:
        """Return why the loss is not a plain mean over the points that count."""
        loss = self.loss
        is_stock = pa.nn.is_unedited(loss, [nn.CrossEntropyLoss])
        is_mean = is_stock and loss.reduction == "mean" and loss.weight is None
        return None if is_mean else "we serve only reduction='mean', without weight"

    def forward(self: Any, pred: Tensor, target: Tensor) -> Tensor:
        if self.obstacle() or pred.dim() != 2 or target.is_floating_point():
            return super().forward(pred, target)  # type: ignore[misc]
        ignored, smoothing = self.loss.ignore_index, self.loss.label_smoothing
        each = nn.functional.cross_entropy(
            pred, target, ignore_index=ignored, reduction="none", label_smoothing=smoothing
        )
        total = each.sum(dtype=torch.promote_types(each.dtype, torch.float32))
        return (total / (target != ignored).sum()).to(each.dtype) * self.loss_weight


LOSSES: dict[str, Any] = {kind.__name__: kind for kind in (LovaszLoss, CrossEntropyLoss)}
