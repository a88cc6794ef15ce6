"""What models import of spconv's core."""

from enum import Enum

from torch_pointattn.compat._aliases import unserved

__getattr__ = unserved(__name__)


class ConvAlgo(Enum):
    """spconv's algorithms give the same results, and one of ours serves them all."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
