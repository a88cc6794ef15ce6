"""The two layers that Stratified Transformer takes from torch_points3d."""

from torch_pointattn.compat.torch_points3d.common_modules import FastBatchNorm1d
from torch_pointattn.compat.torch_points3d.kernels import KPConvLayer

__all__ = ["FastBatchNorm1d", "KPConvLayer"]
