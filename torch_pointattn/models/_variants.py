"""The models that vary Point Transformer v3: Sonata, Concerto, Utonia and LitePT."""

from torch import nn

from torch_pointattn.models._ptv3 import PointTransformerV3, Stage, stages_with
from torch_pointattn.nn._conv import SubmanifoldConv


class Sonata(PointTransformerV3):
    """Pointcept's PT-v3m2, which Sonata and Concerto use. It has no BatchNorm.

    The defaults are Sonata's sizes. Its pretrained weights have no decoder, and 9 ``in_channels``.
    """

    _ENCODER = stages_with((48, 96, 192, 384, 512), (3, 3, 3, 12, 3), 16)
    _DECODER = stages_with((64, 96, 192, 384), (2, 2, 2, 2), 16)
    _has_linear_stem, _sizes_curves_by_level, _first_convolves_skip = True, True, False

    def _draw_weights(self) -> None:
        for layer in self.modules():
            if isinstance(layer, (nn.Linear, SubmanifoldConv)):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class Utonia(Sonata):
    """Pointcept's PT-v3m3: Sonata with rotary positions. The defaults are Utonia's sizes."""

    _ENCODER = stages_with((54, 108, 216, 432, 576), (3, 3, 3, 12, 3), 18, rotary_base=10)
    _DECODER = stages_with((54, 108, 216, 432), (2, 2, 2, 2), 18, rotary_base=10)


class LitePT(PointTransformerV3):
    """Convolves at the fine levels, and attends at the coarse ones. The defaults are LitePT-S."""

    _ENCODER = (
        *(Stage(channels, 2, 0) for channels in (36, 72, 144)),
        *stages_with((252, 504), (6, 2), 18, convolves=False, rotary_base=100),
    )
    _DECODER = tuple(Stage(channels, 0, 0) for channels in (72, 72, 144, 252))
    _sizes_curves_by_level, _first_convolves_skip, _turns_by_voxels = True, False, True
    _conv_name = "conv"
