"""The tensor, the layers and the containers."""

from torch_pointattn.compat._aliases import unserved
from torch_pointattn.compat.spconv.core import ConvAlgo
from torch_pointattn.compat.spconv.pytorch.conv import SparseConv3d, SparseInverseConv3d, SubMConv3d
from torch_pointattn.compat.spconv.pytorch.core import SparseConvTensor
from torch_pointattn.compat.spconv.pytorch.modules import (
    Identity,
    SparseModule,
    SparseSequential,
    ToDense,
)

__getattr__ = unserved(__name__)
__all__ = [
    "ConvAlgo",
    "Identity",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
    "ToDense",
]
