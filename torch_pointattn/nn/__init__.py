"""Layers and a model, built on the operators. They load the legacy layers' state dicts."""

from torch_pointattn.nn._conv import SparseConv, SparseConvTranspose, SubmanifoldConv
from torch_pointattn.nn._norm import BatchNorm, synchronise_batch_norms
from torch_pointattn.nn._rotary import RotaryPositions
from torch_pointattn.nn._serialized import SerializedAttention
from torch_pointattn.nn._stages import Downsample, Upsample
from torch_pointattn.nn._stratified import StratifiedAttention
from torch_pointattn.nn._unet import StratifiedUNet
from torch_pointattn.nn._vector import GroupedVectorAttention, PointTransformerLayer
from torch_pointattn.nn._windows import WindowAttention

__all__ = [
    "BatchNorm",
    "Downsample",
    "GroupedVectorAttention",
    "PointTransformerLayer",
    "RotaryPositions",
    "SerializedAttention",
    "SparseConv",
    "SparseConvTranspose",
    "StratifiedAttention",
    "StratifiedUNet",
    "SubmanifoldConv",
    "Upsample",
    "WindowAttention",
    "synchronise_batch_norms",
]
