"""Whole models that compile as one graph, and load the originals' state dicts."""

from torch_pointattn.models._blocks import Jitter
from torch_pointattn.models._pointcept import from_pointcept
from torch_pointattn.models._ptv1 import PointTransformerV1
from torch_pointattn.models._ptv2 import PointTransformerV2, VectorStage
from torch_pointattn.models._ptv3 import PointTransformerV3, Stage
from torch_pointattn.models._replayed import Replayed
from torch_pointattn.models._segmentor import Segmentor
from torch_pointattn.models._variants import LitePT, Sonata, Utonia

__all__ = [
    "Jitter",
    "LitePT",
    "PointTransformerV1",
    "PointTransformerV2",
    "PointTransformerV3",
    "Replayed",
    "Segmentor",
    "Sonata",
    "Stage",
    "Utonia",
    "VectorStage",
    "from_pointcept",
]
