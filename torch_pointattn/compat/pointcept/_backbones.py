"""Pointcept's backbones, whose ``forward`` runs their twins."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import torch_pointattn as pa
from torch_pointattn.compat.pointcept import _report
from torch_pointattn.compat.pointcept._points import FAMILIES, chain, complete, finest_point
from torch_pointattn.compat.pointcept._takeover import Takeover, UnservedError, take_over
from torch_pointattn.compat.pointcept._twin import Binding, Twin, unwrapped
from torch_pointattn.models._ahead import MissedError

RELEASED = "PT-v3m1-v1.5.1"
BACKBONES = (*FAMILIES, "PT-v2m2", *(f"PointTransformer-Seg{depth}" for depth in (26, 38, 50)))

Features = Callable[[Tensor, Any], Tensor]  # a network's method of that name, or its replay


class Backbone(Takeover):
    """Point Transformer v1 or v2, which maps a batch to logits."""

    _name: str
    _twin: Twin
    _must_be_ours = False  # whether Pointcept's class would give other features

    def forward(self: Any, data_dict: Any) -> Any:
        binding = self._twin.latest(self.training)
        if binding is not None and binding.replayed.is_steady:
            with suppress(MissedError):
                return self._run_ahead(binding, data_dict)
        try:
            binding = self._twin.of(self)
        except UnservedError as reason:
            if self._must_be_ours:
                raise RuntimeError(f"torch_pointattn cannot run {RELEASED}: {reason}") from None
            _report.left(self._name, str(reason))
            binding = None
        _report.show()
        if binding is None:
            return super().forward(data_dict)  # type: ignore[misc]
        repays = binding.repays_replay(len(data_dict["feat"]), self.training)
        network = binding.replayed if repays else binding.model
        return self._run(binding.model, network.features, data_dict)

    def _run_ahead(self: Any, binding: Binding, batch: Any) -> Any:
        """The check for edits takes milliseconds, so it follows the launch, and may undo that."""
        random_state, is_unchanged = torch.get_rng_state(), partial(binding.is_of, self)
        try:
            if not binding.repays_replay(len(batch["feat"]), self.training):
                raise MissedError
            return self._run(binding.model, partial(binding.replayed.ahead, is_unchanged), batch)
        except Exception as error:
            if not isinstance(error, MissedError) and is_unchanged():
                raise
            torch.set_rng_state(random_state)
            raise MissedError from None

    def _run(self, twin: Any, features: Features, batch: Any) -> Any:
        feat, ptr = batch["feat"], pa.ptr_from_offset(batch["offset"])
        return features(feat, twin.geometry(feat, batch["coord"], ptr))


class VoxelBackbone(Backbone):
    """One of the v3 family, which maps a ``Point`` to a ``Point``.

    Attributes:
        has_known_caller: whether only unedited models of Pointcept hold it. None of those reads the
            curves or the sparse tensor of a ``Point``, so those are built for other callers alone.
    """

    has_known_caller: bool | None = None
    _is_traceable = False  # as it was built. The twin does not follow a change of that.

    def _curve_choices(self: Any) -> list[list[int]]:
        """Draw each level's order of curves, with the very draws of Pointcept."""
        family, stages = FAMILIES[self._name], [*unwrapped(self.enc).children()]
        first: list[int] = [*range(len(self.order))]
        choices: list[list[int]] = []
        for s, owner in enumerate([self, *(stage.down for stage in stages[1:])]):
            own = choices[-1] if s and family.inherits_curves else first
            if owner.shuffle_orders and (not hasattr(self, "enc_attn") or self.enc_attn[s]):
                own = [own[i] for i in torch.randperm(len(own), device="cpu").tolist()]
            choices.append(own)
        return choices

    def _run(self: Any, twin: Any, features: Features, batch: Any) -> Any:
        family, point = FAMILIES[self._name], finest_point(self._twin.record.kind, batch)
        feat, ptr = point["feat"], pa.ptr_from_offset(point["offset"])
        mask = point.get("mask") if family.has_mask_token else None
        condition, choices = point.get("condition"), self._curve_choices()
        if isinstance(condition, (list, tuple)):
            condition = condition[0]
        pyramid = twin.geometry(feat, point["coord"], ptr, voxels=point["grid_coord"], mask=mask)
        on_device = torch.tensor(choices, device="cpu").to(feat.device, non_blocking=True)
        pyramid = pyramid._replace(condition=condition, curve_choices=on_device)

        if twin.decoder and not self._is_traceable:
            point["feat"], points = features(feat, pyramid), [point]
        else:
            feats, levels = twin.encode(feat, pyramid)
            for s in reversed(range(len(twin.decoder))):
                feats[s] = twin.dec[f"dec{s}"](feats[s + 1], feats[s], levels[s + 1], levels[s])
            points = chain(point, family, pyramid, levels, feats)
        if not self.has_known_caller:
            complete(points, family, self.order, choices)
        for fine, coarse in pairwise(points):
            if twin.decoder:
                fine["unpooling_parent"] = coarse
            else:
                coarse["pooling_parent"] = fine
        return points[0] if twin.decoder else points[-1]


def adopt(built: Any, code: str, config: Mapping[str, Any]) -> nn.Module:
    """Take over a backbone that was built from this config, by the code of this name."""
    name = RELEASED if config["type"] == RELEASED else code
    twin = Twin(built, name, {key: value for key, value in config.items() if key != "type"})
    if name in FAMILIES:
        stages = zip(twin.template.encoder, twin.template.decoder, strict=False)
        if any(x.patch_size != y.patch_size and x.num_heads and y.num_heads for x, y in stages):
            raise UnservedError("Pointcept's decoder keeps the encoder's patches, of another size")
        built._is_traceable = bool(twin.template.decoder and built.dec.dec0.up.traceable)
    built._name, built._twin, built._must_be_ours = name, twin, name != code
    return take_over(built, VoxelBackbone if name in FAMILIES else Backbone)
