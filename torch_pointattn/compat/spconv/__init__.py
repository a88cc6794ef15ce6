"""The 3-D convolutions of spconv 2, on any device. The layers are in ``pytorch``."""

from torch_pointattn.compat._aliases import unserved
from torch_pointattn.compat.spconv import core, pytorch
from torch_pointattn.compat.spconv.core import ConvAlgo

__version__ = "2.3.8"
__getattr__ = unserved(__name__)
__all__ = ["ConvAlgo", "core", "pytorch"]
